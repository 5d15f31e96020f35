"""Sampling a batch of sequences in one `lax.while_loop`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Required, TypeVar, Unpack

import jax

from jaxdecode.automata.automaton import Automaton, check_guide
from jaxdecode.automata.vocabulary import Vocabulary, check_vocabulary
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, check_eos_ids, check_prefill, never_empty
from jaxdecode.core.rule import Rule
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.loops.callbacks import Callback, Processor, StepFn
from jaxdecode.loops.eager.program import jit_when_eager, on_device
from jaxdecode.loops.loop import Generation, Loop, States
from jaxdecode.loops.step import DrawOptions, Texts
from jaxdecode.loops.stopping import Stops
from jaxdecode.loops.text_stops import split_stops, with_room
from jaxdecode.ops.step.fused import Reported, check_report
from jaxdecode.rules.keywords.registry import LoopKeywords
from jaxdecode.rules.keywords.signatures import takes_constraints
from jaxdecode.rules.ruleset import RuleSet
from jaxdecode.sampling.settings import SamplingKeywords

F = TypeVar("F", bound=Callable[..., Any])


class GenerateKeywords(SamplingKeywords, LoopKeywords, total=False):
    """Those of `check_loop`, for type checkers."""

    max_new_tokens: Required[int]
    eos_ids: ArrayLike
    stop: ArrayLike | str | None
    vocabulary: Vocabulary | None
    token_limits: ArrayLike | None
    prompt_tokens: ArrayLike | None
    repetition: ArrayLike | None
    frequency: ArrayLike | None
    presence: ArrayLike | None
    rules: Sequence[Rule | None] | None
    automaton: Automaton | None
    automaton_index: ArrayLike
    processor: Processor | None
    processor_state: Any
    report: Reported
    top_n: int
    max_kept: int
    pad_id: ArrayLike
    finished_token: ArrayLike
    implementation: Implementation


def check_loop(
    check: Checks,
    key: jax.Array,
    step_fn: StepFn,
    logits: ArrayLike,
    *,
    max_new_tokens: int,
    eos_ids: ArrayLike = (),
    stop: ArrayLike | str | None = None,
    vocabulary: Vocabulary | None = None,
    token_limits: ArrayLike | None = None,
    prompt_tokens: ArrayLike | None = None,
    repetition: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    presence: ArrayLike | None = None,
    rules: Sequence[Rule | None] | None = (),
    automaton: Automaton | None = None,
    automaton_index: ArrayLike = 0,
    processor: Processor | None = None,
    processor_state: Any = None,
    report: Reported = "filtered",
    top_n: int = 0,
    max_kept: int = 0,
    pad_id: ArrayLike = -1,
    finished_token: ArrayLike = 0,
    implementation: Implementation = "auto",
    **sampling: Any,
) -> tuple[Loop, jax.Array, Any]:
    """The loop, its first logits and its processor's state. These keywords are the public ones."""
    logits = check_prefill(check, on_device(logits))
    if isinstance(max_new_tokens, list | tuple):
        need = "one int. For a limit on each row, pass token_limits too"
        raise check.type_error("max_new_tokens", f"{max_new_tokens!r:.40}", need)
    size = check.static_int("max_new_tokens", max_new_tokens, low=1)
    stop, table = split_stops(check, () if stop is None else stop, vocabulary is not None)
    ids, texts = never_empty(check.sequences("stop", stop, "... S L")), None
    if vocabulary is not None:
        check_vocabulary(check, vocabulary)
        if table is not None:
            ids, padded = with_room(check, ids, table)
            texts = Texts(padded, vocabulary)
    stops = Stops(
        never_empty(check_eos_ids(check, eos_ids)),
        ids,
        check.ints("token_limits", size if token_limits is None else token_limits, low=0),
    )
    penalties = {"repetition": repetition, "frequency": frequency, "presence": presence}
    ruleset = RuleSet.checked(check, sampling, rules, prompt_tokens, penalties)
    backend = Backend.resolve(check, implementation, logits)
    guide, index = check_guide(check, automaton, automaton_index, backend)
    options = DrawOptions(
        check_sampling(check, logits.shape[-1], sampling),
        ruleset,
        guide,
        None if processor is None else Callback.of(check, "processor", processor),
        check_report(check, logits.shape[-1], report, top_n, max_kept),
        backend,
    )
    loop = Loop(
        check.keys("key", key),
        Callback.of(check, "step_fn", step_fn),
        options,
        stops,
        texts,
        index,
        check.ints("pad_id", pad_id),
        check.ints("finished_token", finished_token),
        size,
        tells_stop=vocabulary is not None,
    )
    return loop, logits, processor_state


def takes_loop_keywords(function: F) -> F:
    """Shows the keywords of `check_loop` and of the constraints, in place of `**keywords`."""
    signature, shared = inspect.signature(function), inspect.signature(check_loop).parameters
    *own, _ = signature.parameters.values()
    added = [p for p in shared.values() if p.kind is not p.POSITIONAL_OR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
    return takes_constraints(function)


@suggests_keywords
@takes_loop_keywords
def generate(
    key: jax.Array,
    step_fn: StepFn,
    state: Any,
    logits: ArrayLike,
    **keywords: Unpack[GenerateKeywords],
) -> Generation:
    """Samples from a model until every row has finished, in one compiled loop.

    Each step applies the bias, the penalties, DRY, the bans, the rules, a forced token and the
    processor, and then draws as `next_token` does. The model is not called after the end. Every
    array below is traced, and may be one value for all rows. So a new value of the same shape never
    recompiles, except for the Python numbers that `sample` lists.

    Args:
        key: One PRNG key, or one per row. Step n uses `fold_in(key, n)`. With a key per row, a
            row's tokens do not depend on its place in the batch, or on the other rows.
        step_fn: `(state, tokens[B]) -> (logits[B, V], state)`. An eager call traces it again,
            to see the arrays that it now closes over, unless it is jitted or is a pytree of its
            arrays, like `jax.tree_util.Partial(fn, weights)`.
        state: Any pytree of arrays, as the prefill left it. It must keep its shapes and dtypes.
        logits: float[B, V], from the prefill.
        max_new_tokens: The static length N of the output.
        eos_ids: An id, int[E] or int[B, E], padded with -1.
        stop: A text, or a list of texts and sequences of ids, or one such list for each row. As an
            array it is int[B, S, L], padded with -1. They match new tokens only. A text has up to
            128 bytes. The row stops at the token that completes it, however it is split into
            tokens.
        vocabulary: A `Vocabulary`, which a stop on text needs. With it the result has `stop_index`.
        token_limits: int[B], a lower limit than N for some rows.
        prompt_tokens: int[B, P], padded with -1, for `repetition`, the constraints and the rules.
        repetition: As in `apply_penalties`.
        frequency: As in `apply_penalties`.
        presence: As in `apply_penalties`.
        **constraints
        rules: `Rule`s, which act in their order, after the keywords. Each is shared by all rows,
            unless it comes from `Rule.stack`.
        automaton: An `Automaton`, which each row's output must follow. A row with no EOS ids ends
            with `Finish.STOP` once its output is accepted and no token can follow.
        automaton_index: int[B], each row's automaton in a stack, or -1 for none.
        processor: `(own_state, logits[B, V], tokens[B, N], lengths[B]) -> (logits, own_state)`,
            called before each draw with the output so far.
        processor_state: The processor's first state.
        report: As in `next_token`. `"filtered"` comes after the constraints, the processor and
            the filters, and `"raw"` before them all.
        top_n: As in `next_token`.
        max_kept: As in `next_token`.
        pad_id: Fills `tokens` after a row has ended. A processor still sees -1.
        finished_token: What a row is fed once it has finished. With -1, a model can leave that
            row's state as it is, ready for another turn.
        implementation: As in `sample`.
        **sampling: The settings of `sample`.

    Returns:
        A `Generation`. A row with bad logits, bad traced parameters or every token banned
        finishes with `Finish.ERROR` and keeps the tokens that it had. The others go on.

    Example:
        A model that counts, with 3 as its EOS:

        >>> import jax, jaxdecode
        >>> def step_fn(state, tokens):
        ...     return jax.nn.one_hot(tokens + 1, 8), state
        >>> logits = jax.nn.one_hot(jax.numpy.array([2, 4]), 8)
        >>> result = jaxdecode.generate(
        ...     jax.random.key(0), step_fn, None, logits, max_new_tokens=3, eos_ids=3, temperature=0
        ... )
        >>> result.tokens.tolist(), [jaxdecode.Finish(f).name for f in result.finish.tolist()]
        ([[2, 3, -1], [4, 5, 6]], ['EOS', 'LENGTH'])
    """
    loop, logits, processor_state = check_loop(Checks("generate"), key, step_fn, logits, **keywords)
    return _generate(loop, States(state, processor_state), logits)


@jit_when_eager
def _generate(loop: Loop, states: States, logits: jax.Array) -> Generation:
    return loop.result(*loop.run(*loop.start(states, logits)))
