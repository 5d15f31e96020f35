"""The public face of an automaton."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.automata import build, grammar
from jaxdecode.automata.guide import Guide
from jaxdecode.automata.schema import pattern_of
from jaxdecode.automata.vocabulary import Vocabulary, check_vocabulary
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, OpChecks, check_eos_ids
from jaxdecode.sampling.automaton import MAX_VOCAB, SPARE, Tables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Automaton:
    """Constrains the output to a grammar, or to a catalogue of token sequences.

    Pass it to `generate`, `beam_search` or `Batcher`. It is a pytree of arrays that take 12 bytes
    for each transition of its `capacity`. Two of the same capacity have the same shapes, so a new
    one compiles nothing.

    Build it with one of the static methods: the layout of its arrays is private.

    A state allows the tokens of its transitions. The EOS ids are allowed in accepting states, and
    nowhere else. The state -1 allows every token. The state -2 allows none, and follows a token
    that was not allowed.

    Example:
        >>> import jaxdecode
        >>> names = jaxdecode.Automaton.from_sequences([[3, 1], [3, 2, 2]], vocab_size=8)
        >>> state = names.advance(names.start(), 3)
        >>> bin(names.bitmask(state)[0]), names.lookup([3, 2, 2, 7], eos_ids=7).item()
        ('0b110', 1)
    """

    offsets: jax.Array
    labels: jax.Array
    targets: jax.Array
    starts: jax.Array
    vocab_size: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def from_sequences(
        sequences: ArrayLike, *, vocab_size: int, capacity: int | None = None
    ) -> "Automaton":
        """A trie that accepts these sequences. A repeated one counts once.

        Args:
            sequences: Lists of ids, without an EOS. They may be ragged, or padded with -1.
            vocab_size: V, as in the logits.
            capacity: The most transitions that it can hold. The default is as many as it has, which
                is at most the number of ids in `sequences`.
        """
        check = Checks("Automaton.from_sequences")
        size = check.static_int("vocab_size", vocab_size, low=1, high=MAX_VOCAB)
        graph = build.trie(check, sequences, size)
        return _on_device(build.as_tables(check, graph, size, capacity), size)

    @staticmethod
    def from_transitions(
        transitions: Mapping[Any, Mapping[int, Any]],
        *,
        start: Hashable,
        accepting: Iterable[Hashable],
        vocab_size: int,
        capacity: int | None = None,
    ) -> "Automaton":
        """Any deterministic automaton, such as a grammar compiler makes. States are renumbered.

        Args:
            transitions: `{state: {token: state}}`. States that `start` cannot reach are dropped.
                Every other state must accept, or have a path to one that does.
            start: The first state.
            accepting: The states in which the output may end.
            vocab_size: V, as in the logits.
            capacity: As in `from_sequences`.
        """
        check = Checks("Automaton.from_transitions")
        size = check.static_int("vocab_size", vocab_size, low=1, high=MAX_VOCAB)
        graph = build.reachable(check, transitions, start, accepting, size)
        return _on_device(build.as_tables(check, graph, size, capacity), size)

    @staticmethod
    def from_regex(
        pattern: str,
        vocabulary: Vocabulary,
        *,
        vocab_size: int | None = None,
        capacity: int | None = None,
    ) -> "Automaton":
        """Accepts the texts that `pattern` matches whole, however tokens spell them.

        It needs the `grammar` extra.

        Args:
            pattern: In the syntax of Rust's regex crate, which has no lookaround or backreference.
                `^` and `$` match at the ends of a line.
            vocabulary: The tokens' bytes. Its special tokens are never allowed.
            vocab_size: V, if the logits are wider than the vocabulary.
            capacity: As in `from_sequences`.
        """
        check = Checks("Automaton.from_regex")
        if not isinstance(pattern, str):
            raise check.type_error("pattern", type(pattern).__name__, "a str")
        return _from_pattern(check, "pattern", pattern, vocabulary, vocab_size, capacity)

    @staticmethod
    def from_json_schema(
        schema: Mapping[str, Any] | str,
        vocabulary: Vocabulary,
        *,
        vocab_size: int | None = None,
        capacity: int | None = None,
    ) -> "Automaton":
        """Accepts JSON that is valid under `schema`, on one line and with its properties in order.

        It needs the `grammar` extra. A schema that nests without limit is refused, and so is one
        with a keyword that the automaton would not enforce, such as `minimum`.

        Args:
            schema: A dict, or its JSON text.
            vocabulary: As in `from_regex`.
            vocab_size: As in `from_regex`.
            capacity: As in `from_sequences`.
        """
        check = Checks("Automaton.from_json_schema")
        pattern = pattern_of(check, schema)
        return _from_pattern(check, "schema", pattern, vocabulary, vocab_size, capacity)

    @staticmethod
    def stack(automata: Sequence["Automaton"], *, capacity: int | None = None) -> "Automaton":
        """Several in one, of which each row picks its own by index.

        Args:
            automata: With one `vocab_size`. A stack among them takes an index for each of its own.
            capacity: The default is the sum of theirs, and 2 for each but the first. Stacks have
                the same shapes if they have the same capacity and number of automata.
        """
        check = Checks("Automaton.stack")
        parts = list(automata) if isinstance(automata, Iterable) else []
        if not parts:
            raise check.error("automata", f"{automata!r:.40}", "a list of at least one Automaton")
        size = getattr(parts[0], "vocab_size", 0)
        for i, part in enumerate(parts):
            check_automaton(check, part, size, f"automata[{i}]")
        return _on_device(build.stacked(check, list(map(_tables_of, parts)), capacity), size)

    @property
    def capacity(self) -> int:
        """The most transitions that it can hold. By default, that is the number that it has."""
        return self.labels.shape[-1] - SPARE

    def start(self, index: ArrayLike = 0) -> jax.Array:
        """The first state, int32 `[...]`.

        Args:
            index: int `[...]`, into a stack. -1 is no automaton.
        """
        check = OpChecks("Automaton.start")
        return self._guide(check).start(check_index(check, self, index, "index"))

    def bitmask(
        self, states: ArrayLike, *, eos_ids: ArrayLike = (), implementation: Implementation = "auto"
    ) -> jax.Array:
        """The tokens that each state allows, as uint32 `[..., ceil(V / 32)]` for `next_token`.

        Args:
            states: int `[...]`, from `start` or `advance`.
            eos_ids: An id, int `[E]` or int `[..., E]`, padded with -1.
            implementation: As in `sample`. It has no kernel, so on a GPU it runs XLA.
        """
        check = OpChecks("Automaton.bitmask")
        states = check.ints("states", states)
        return self._guide(check, implementation).allowed(states, self._eos_ids(check, eos_ids))

    def advance(
        self, states: ArrayLike, tokens: ArrayLike, *, implementation: Implementation = "auto"
    ) -> jax.Array:
        """The states after one more token each, int32 `[...]`.

        Args:
            states: int `[...]`, from `start` or `advance`.
            tokens: int `[...]`. The padding -1 leaves a state as it is.
            implementation: As in `bitmask`.
        """
        check = OpChecks("Automaton.advance")
        arrays = [
            OpChecks(check.op).ints(*pair) for pair in (("states", states), ("tokens", tokens))
        ]
        try:
            jnp.broadcast_shapes(*(x.shape for x in arrays))
        except ValueError:
            need = f"of a shape that broadcasts with that of states, {arrays[0].shape}"
            raise check.error("tokens", f"shape {arrays[1].shape}", need) from None
        return self._guide(check, implementation).follow(*arrays).state

    def lookup(
        self, tokens: ArrayLike, *, eos_ids: ArrayLike = (), index: ArrayLike = 0
    ) -> jax.Array:
        """The place in `sequences` of each whole output, or -1 if it is not accepted.

        An automaton that was made from transitions gives 0 for any output that it accepts.

        Args:
            tokens: int `[..., N]`, padded with -1. They are read up to the first EOS.
            eos_ids: An id, int `[E]` or int `[..., E]`, padded with -1.
            index: int `[...]`, into a stack. For beams `[B, K, N]`, one for each request has the
                shape `[B, 1]`, and its EOS ids `[B, 1, E]`.
        """
        check = OpChecks("Automaton.lookup")
        tokens = check.sequences("tokens", tokens, "... N", low=np.iinfo(np.int32).min)
        index = check_index(check, self, index, "index")
        return self._guide(check).look_up(tokens, index, self._eos_ids(check, eos_ids))

    def _guide(self, check: Checks, implementation: Implementation = "xla") -> Guide:
        return guide_of(self, Backend.resolve(check, implementation, self.labels))

    def _eos_ids(self, check: Checks, eos_ids: ArrayLike) -> jax.Array:
        check.sizes["V"] = self.vocab_size
        ids = check_eos_ids(check, eos_ids)
        return ids if ids.size else check.ints("eos_ids", [-1], "1")


def _from_pattern(
    check: Checks,
    name: str,
    pattern: str,
    vocabulary: Vocabulary,
    vocab_size: int | None,
    capacity: int | None,
) -> Automaton:
    least = len(check_vocabulary(check, vocabulary))
    size = least if vocab_size is None else vocab_size
    size = check.static_int("vocab_size", size, low=least, high=MAX_VOCAB)
    graph = build.reachable(check, *grammar.language(check, name, pattern, vocabulary), size)
    return _on_device(build.as_tables(check, graph, size, capacity), size)


def guide_of(automaton: Automaton, backend: Backend) -> Guide:
    return Guide(_tables_of(automaton), automaton.vocab_size, backend)


def check_guide(
    check: Checks, automaton: Automaton | None, index: ArrayLike, backend: Backend
) -> tuple[Guide, jax.Array] | tuple[None, None]:
    """The `automaton` of a loop, and its `automaton_index`."""
    if automaton is None:
        if not (type(index) is int and index in (0, -1)):
            raise check.error("automaton", "None", "given, since automaton_index is")
        return None, None
    automaton = check_automaton(check, automaton, check.sizes["V"])
    return guide_of(automaton, backend), check_index(check, automaton, index, "automaton_index")


def _tables_of(automaton: Automaton) -> Tables:
    return Tables(automaton.offsets, automaton.labels, automaton.targets, automaton.starts)


def check_automaton(check: Checks, value: object, size: int, name: str = "automaton") -> Automaton:
    if not isinstance(value, Automaton):
        need = "a jaxdecode.Automaton. To join several, use Automaton.stack"
        raise check.type_error(name, type(value).__name__, need)
    if value.vocab_size != size:
        raise check.error(name, f"one for {value.vocab_size}", f"built with vocab_size={size}")
    return value


def check_index(check: Checks, automaton: Automaton, index: ArrayLike, name: str) -> jax.Array:
    return check.ints(name, index, low=-1, high=automaton.starts.shape[-1] - 1)


def _on_device(tables: Tables, vocab_size: int) -> Automaton:
    return Automaton(**jax.device_put(tables._asdict()), vocab_size=vocab_size)
