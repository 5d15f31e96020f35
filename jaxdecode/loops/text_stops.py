"""Stops on text, matched on the device against the last bytes of each row.

A row keeps its `tail`, the last `LONGEST` bytes that it has spelt. A text is stored in as many
bytes, at their end. So it matches where a window over the tail and the new token equals it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdecode.automata.vocabulary import Vocabulary, byte_counts, bytes_at
from jaxdecode.core.checks import INT32_MAX, Checks
from jaxdecode.core.op import Op

LONGEST = 128  # Bytes in a text.
NO_BYTE = 0xFF  # Pads a text or a tail. UTF-8 never has it.
NO_END = INT32_MAX
_ROOM = 8  # `generate` has room for a multiple of this many stops, so one more compiles nothing.
_TURN = 16  # Bytes of a token that are searched at a time. Few tokens have more.
_WORD = 4  # Bytes that are compared at once.


def blank(*shape: int) -> np.ndarray:
    """So many empty texts, or tails."""
    return np.full((*shape, LONGEST), NO_BYTE, np.uint8)


def split_stops(check: Checks, stop: Any, has_vocabulary: bool) -> tuple[Any, np.ndarray | None]:
    """`stop` with no ids in place of each text, and the texts as `[..., S, LONGEST]`, if any."""
    texts: dict[tuple[int, ...], bytes] = {}

    def without_texts(part: Any, place: tuple[int, ...]) -> Any:
        if isinstance(part, str | bytes):
            texts[place] = _encoded(check, part, has_vocabulary)
            return []
        if isinstance(part, list | tuple):
            return [without_texts(item, (*place, index)) for index, item in enumerate(part)]
        return part

    ids = without_texts([stop] if isinstance(stop, str | bytes) else stop, ())
    if not texts:
        return stop, None
    if {len(place) for place in texts} not in ({1}, {2}):
        need = "a list of texts and sequences of ids, or one such list for each row"
        raise check.error("stop", f"{stop!r:.60}", need)
    table = blank(*np.max(list(texts), axis=0) + 1)
    for place, text in texts.items():
        table[place][-len(text) :] = list(text)
    return ids, table


def with_room(check: Checks, ids: jax.Array, texts: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The two tables of one `stop`, padded to the same number of stops."""
    if ids.ndim != texts.ndim:
        raise check.error("stop", "both kinds", "one list for all rows, or one for each")
    shape = *ids.shape[:-2], -(-ids.shape[-2] // _ROOM) * _ROOM
    padded = np.full((*shape, ids.shape[-1]), -1, np.int32), blank(*shape)
    if isinstance(ids, jax.core.Tracer):
        return lax.dynamic_update_slice(padded[0], ids, [0] * ids.ndim), _put(padded[1], texts)
    return _put(padded[0], jax.device_get(ids)), _put(padded[1], texts)


def _put(table: np.ndarray, corner: np.ndarray) -> jax.Array:
    table[tuple(map(slice, corner.shape))] = corner
    return jax.device_put(table)


def _encoded(check: Checks, text: str | bytes, has_vocabulary: bool) -> bytes:
    if not isinstance(text, str):
        raise check.type_error("a text in stop", f"{text!r:.40}", "a str, so decode it")
    if not has_vocabulary:
        owner = check.op.partition(".")[0]  # For a request, that is the `Batcher`.
        need = f"ids, unless {owner} has vocabulary=jaxdecode.Vocabulary.from_tokenizer(tokenizer)"
        raise check.error("stop", f"the text {text!r:.40}", need)
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        raise check.error("a text in stop", f"{text!r:.40}", "valid Unicode") from None
    if not 0 < len(encoded) <= LONGEST:
        need = f"from 1 to {LONGEST} bytes in UTF-8, so leave it out or keep only its end"
        raise check.error("a text in stop", f"{len(encoded)} bytes", need)
    return encoded


def _window(
    tails: jax.Array, tokens: jax.Array, vocabulary: Vocabulary, offsets: jax.Array
) -> jax.Array:
    """The bytes at `offsets[rows, n]` from each token's start. Those before it are the tail's."""
    old = jnp.take_along_axis(tails, offsets + LONGEST, axis=1, mode="clip")
    return jnp.where(offsets < 0, old, bytes_at(vocabulary, tokens[:, None], offsets))


def _spell(tails: jax.Array, tokens: jax.Array, vocabulary: Vocabulary) -> jax.Array:
    offsets = (
        byte_counts(vocabulary, tokens)[:, None] + np.arange(-LONGEST, 0, dtype=np.int32)[None]
    )
    return _window(tails, tokens, vocabulary, offsets)


def _match_ends(
    tails: jax.Array, tokens: jax.Array, texts: jax.Array, vocabulary: Vocabulary
) -> jax.Array:
    counts = byte_counts(vocabulary, tokens)[:, None, None]

    def search(done: jax.Array, size: int) -> jax.Array:
        """In the `_TURN` bytes after those that are `done`, for the last `size` of each text."""
        last = texts[..., -size:]
        wanted, mask = _words(last), _words(jnp.where(last == NO_BYTE, 0, np.uint8(0xFF)))
        offsets = done + np.arange(1 - size, _TURN, dtype=np.int32)
        window = _window(tails, tokens, vocabulary, offsets[None])
        seen = _words(jnp.stack([window[:, i : i + size] for i in range(_TURN)], axis=1))
        differs = ((seen[:, None] ^ wanted[:, :, None]) & mask[:, :, None]).max(-1)
        ends = done + np.arange(1, _TURN + 1, dtype=np.int32)[None, None] - counts
        is_text = mask[..., -1:] != 0
        return jnp.where((differs == 0) & is_text & (ends <= 0), ends, NO_END).min(-1)

    # On most steps, the last word of each text shows that none can match.
    hint = search(jnp.int32(0), _WORD)
    turns = jnp.where(
        (hint < NO_END).any() | (counts.max() > _TURN), (counts.max() + _TURN - 1) // _TURN, 0
    )

    def turn(index: jax.Array, found: jax.Array) -> jax.Array:
        return jnp.minimum(found, search(index * _TURN, LONGEST))

    return lax.fori_loop(jnp.int32(0), turns, turn, jnp.maximum(hint, NO_END))


def _words(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, _WORD), jnp.uint32)


def _each_row(name: str, operands: str, function: Any) -> Op:
    def run(tails: jax.Array, tokens: jax.Array, *others: Any) -> jax.Array:
        *others, vocabulary = others  # type: ignore[assignment]
        whole = jax.tree.map(lambda x: x[0], vocabulary)
        return function(tails, jnp.broadcast_to(tokens, len(tails)), *others, whole)

    return Op(name, f"tails[L] tokens[] {operands} vocabulary[n]", run, shares=True)


# (tails, tokens, vocabulary) -> the tails after those tokens.
spell = _each_row("spell", "", _spell)
# (tails, tokens, texts, vocabulary) -> int32[rows, S]: where each text's first match inside the
# token ends, in bytes from the token's end and so at most 0, or `NO_END`.
match_ends = _each_row("match_stops", "texts[S L]", _match_ends)
