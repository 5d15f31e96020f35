"""What a rule may know of one row: its prompt, and its output so far."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling import noise
from jaxdecode.sampling.ranking import cdiv
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla.edits import allows_only
from jaxdecode.xla.repeats import LONGEST_REPEAT, Repeats, newest_first, repeats

_CHUNK = 1024  # Of a prompt that beams share: the most that each holds at one time.
_SHORT_OUTPUT = 4096  # Room for more than this is searched only about as far as it is filled.
_STRIDE = 8  # Between the sizes at which that search may stop.


def _private(default: Any, *, static: bool = False) -> Any:
    return dataclasses.field(default=default, kw_only=True, repr=False, metadata={"static": static})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """All that a `Rule` knows of one row. The arrays' widths differ between loops.

    Attributes:
        prompt: int32[P], with -1 anywhere for padding.
        output: int32[N], the new tokens and then -1.
        length: int32, how many new tokens there are.
        eos_ids: int32[E], with -1 anywhere for padding.
        vocab_size: V, as a Python int.
        key: A PRNG key for this row, step and rule, independent of the draw. It is the same in
            every loop, but for `beam_search`, where it is None.

    Example:
        Make one to test a rule:

        >>> import jax.numpy as jnp, jaxdecode
        >>> prompt, output, eos_ids = jnp.array([5, 6, -1]), jnp.array([7, -1]), jnp.array([0])
        >>> jaxdecode.History(prompt, output, 1, eos_ids, vocab_size=8).newest(4).tolist()
        [7, 6, 5, -1]
    """

    prompt: jax.Array
    output: jax.Array
    length: jax.Array
    eos_ids: jax.Array
    vocab_size: int = dataclasses.field(metadata={"static": True})
    key: jax.Array | None = None
    _noise: noise.Key | None = _private(None)  # Of the row's draw.
    _allowed: jax.Array | None = _private(None)  # A grammar's bitmask, for this step.
    _wanted: jax.Array | None = _private(None)  # False if the row sits the step out.
    _prompt_len: jax.Array | None = _private(None)  # If all its padding is known to be at its end.
    # Whether it is a request's, with an output for each beam. Those must not each copy the prompt.
    _is_beam: bool = _private(False, static=True)

    def newest(self, count: int) -> jax.Array:
        """The last `count` tokens of the prompt and the output, newest first, padded with -1."""
        into_prompt = jnp.arange(count, dtype=jnp.int32) - self.length
        new = self.output.at[-1 - into_prompt].get(mode="clip", wrap_negative_indices=False)
        if self._prompt_len is None:
            old = newest_first(self.prompt).at[into_prompt].get(mode="clip")
        else:
            places = self.prompt.at[self._prompt_len - 1 - into_prompt]
            old = places.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        return jnp.where(into_prompt < 0, new, old)


def for_rule(history: History, place: jax.Array | int, on: jax.Array | None) -> History:
    """As the rule at a `place` sees it, which the row may not have `on`."""
    key, wanted = None, history._wanted
    if history._noise is not None:
        words = history._noise.derived(noise.RULES, place).words
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
    if on is not None:
        wanted = on if wanted is None else on & wanted
    return dataclasses.replace(history, key=key, _wanted=wanted)


# The keywords' rules know a little more.


def at_step(history: History, table: jax.Array) -> jax.Array:
    """The coming step's entry of `table[steps, ...]`, or -1 past its end."""
    return table.at[history.length].get(mode="fill", fill_value=-1)


def must_end(history: History) -> jax.Array:
    """Whether a grammar allows nothing but EOS ids on this step."""
    if history._allowed is None:
        return jnp.bool_(False)
    return allows_only(history._allowed, history.eos_ids)


def repeats_in(history: History, most: jax.Array) -> Repeats:
    """The tokens that once followed the newest ones, with how many of those, up to `most`.

    `most` is cut to `LONGEST_REPEAT`. The list holds at least the longest repeat of each id.
    """
    if history._wanted is not None:  # So that its search holds up no other row.
        most = jnp.where(history._wanted, most, 0)
    if history._is_beam and len(history.prompt) > max(_CHUNK, history.vocab_size // _STRIDE):
        return _repeats_by_id(history, most)
    return _repeats_within(history, len(history.output), most)


def _repeats_within(history: History, size: int, most: jax.Array) -> Repeats:
    """For an output no longer than `size`."""

    def search() -> Repeats:
        tokens = history.newest(len(history.prompt) + size)
        padding = 0, len(history.output) - size
        found = repeats(tokens, tokens, most)
        return jax.tree.map(lambda x: jnp.pad(x, padding, constant_values=-1), found)

    if size <= _SHORT_OUTPUT:
        return search()
    shorter = functools.partial(_repeats_within, history, size // _STRIDE, most)
    return lax.cond(any_row(history.length > size // _STRIDE), search, shorter)


def _repeats_by_id(history: History, most: jax.Array) -> Repeats:
    """Searches the prompt a chunk at a time, into a table as wide as the vocabulary."""
    chunks, reach = cdiv(len(history.prompt), _CHUNK), _CHUNK + LONGEST_REPEAT
    prompt = jnp.pad(newest_first(history.prompt), (0, reach), constant_values=-1)
    newest = history.newest(len(history.output) + LONGEST_REPEAT)

    def add(longest: jax.Array, part: jax.Array) -> jax.Array:
        ids, lengths = repeats(part, newest, most)
        return longest.at[ids].max(lengths, mode="drop", wrap_negative_indices=False)

    def add_chunk(chunk: jax.Array, longest: jax.Array) -> jax.Array:
        return add(longest, lax.dynamic_slice_in_dim(prompt, chunk * _CHUNK, reach))

    start = add(jnp.full(history.vocab_size, -1, jnp.int32), newest)
    longest = lax.fori_loop(0, chunks, add_chunk, start)
    ids = jnp.arange(history.vocab_size, dtype=jnp.int32)
    return Repeats(jnp.where(longest >= 0, ids, -1), longest)
