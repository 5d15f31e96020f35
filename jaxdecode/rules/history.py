"""What a constraint may know of one row: its prompt, and its output so far."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import cdiv
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla.repeats import LONGEST_REPEAT, Repeats, newest_first, repeats

_CHUNK = 1024  # Of a prompt that beams share: the most that each holds at one time.
_SHORT_OUTPUT = 4096  # Room for more than this is searched only about as far as it is filled.
_STRIDE = 8  # Between the sizes at which that search may stop.


@dataclasses.dataclass(frozen=True)
class History:
    """One row's.

    Attributes:
        prompt: int32[P], with -1 anywhere for padding.
        output: int32[N], the new tokens and then -1.
        length: How many new tokens there are, which is the number of the coming step.
        eos_ids: int32[E], padded with -1.
        must_end: Whether a grammar allows nothing but EOS ids on this step.
        vocab_size: V. Static.
        shares_prompt: Whether it is one of a request's beams, which must not each copy the prompt.
        wanted: False for a row that sits the step out. Its searches then hold up no other row.
    """

    prompt: jax.Array
    output: jax.Array
    length: jax.Array
    eos_ids: jax.Array
    must_end: jax.Array
    vocab_size: int
    shares_prompt: bool = False
    wanted: jax.Array | bool = True

    def at_step(self, table: jax.Array) -> jax.Array:
        """The coming step's entry of `table[steps, ...]`, or -1 past its end."""
        return table.at[self.length].get(mode="fill", fill_value=-1)

    def newest(self, count: int) -> jax.Array:
        """The last `count` tokens of the prompt and the output, newest first, padded with -1."""
        into_prompt = jnp.arange(count, dtype=jnp.int32) - self.length
        new = self.output.at[-1 - into_prompt].get(mode="clip", wrap_negative_indices=False)
        old = newest_first(self.prompt).at[into_prompt].get(mode="clip")
        return jnp.where(into_prompt < 0, new, old)

    def repeats(self, most: jax.Array) -> Repeats:
        """The tokens that once followed the newest ones, with how many of those, up to `most`.

        `most` is cut to `LONGEST_REPEAT`. The list holds at least the longest repeat of each id.
        """
        most = jnp.where(self.wanted, most, 0)
        if self.shares_prompt and len(self.prompt) > max(_CHUNK, self.vocab_size // _STRIDE):
            return self._repeats_by_id(most)
        return self._repeats_within(len(self.output), most)

    def _repeats_within(self, size: int, most: jax.Array) -> Repeats:
        """For an output no longer than `size`."""

        def search() -> Repeats:
            tokens = self.newest(len(self.prompt) + size)
            padding = 0, len(self.output) - size
            found = repeats(tokens, tokens, most)
            return jax.tree.map(lambda x: jnp.pad(x, padding, constant_values=-1), found)

        if size <= _SHORT_OUTPUT:
            return search()
        shorter = functools.partial(self._repeats_within, size // _STRIDE, most)
        return lax.cond(any_row(self.length > size // _STRIDE), search, shorter)

    def _repeats_by_id(self, most: jax.Array) -> Repeats:
        """Searches the prompt a chunk at a time, into a table as wide as the vocabulary."""
        chunks, reach = cdiv(len(self.prompt), _CHUNK), _CHUNK + LONGEST_REPEAT
        prompt = jnp.pad(newest_first(self.prompt), (0, reach), constant_values=-1)
        newest = self.newest(len(self.output) + LONGEST_REPEAT)

        def add(longest: jax.Array, part: jax.Array) -> jax.Array:
            ids, lengths = repeats(part, newest, most)
            return longest.at[ids].max(lengths, mode="drop", wrap_negative_indices=False)

        def add_chunk(chunk: jax.Array, longest: jax.Array) -> jax.Array:
            return add(longest, lax.dynamic_slice_in_dim(prompt, chunk * _CHUNK, reach))

        start = add(jnp.full(self.vocab_size, -1, jnp.int32), newest)
        longest = lax.fori_loop(0, chunks, add_chunk, start)
        ids = jnp.arange(self.vocab_size, dtype=jnp.int32)
        return Repeats(jnp.where(longest >= 0, ids, -1), longest)
