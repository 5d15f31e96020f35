"""The bytes that each token id spells, and how to read them from a tokenizer."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import Checks

# A byte-level tokenizer writes a printable byte as itself, and numbers the others from 256.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), 256))
_SPACE = "\u2581"  # As SentencePiece writes it.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@jax.tree_util.register_pytree_node_class
class Vocabulary:
    """The bytes of each token, for grammars and stops on text. It is a pytree of private arrays.

    Args:
        pieces: The bytes of each id, in order. A piece may be empty, or part of a character.
        special: The ids of special tokens, such as an EOS. A grammar never allows them, and a stop
            matches their text like any other.

    Example:
        >>> import jaxdecode
        >>> vocabulary = jaxdecode.Vocabulary([b"<eos>", b"ca", b"t"], special=[0])
        >>> len(vocabulary), vocabulary.pieces[1]
        (3, b'ca')
    """

    _text: jax.Array  # uint8. All the pieces, one after another, and a spare byte.
    _starts: jax.Array  # int32[ids + 1], into the text.
    _special: jax.Array  # bool[ids]

    def __init__(self, pieces: Iterable[bytes], *, special: Iterable[int] = ()) -> None:
        check, need = Checks("Vocabulary"), "a list of bytes, such as text.encode() gives"
        if not isinstance(pieces, Iterable) or not (pieces := list(pieces)):
            raise check.error("pieces", f"{pieces!r:.40}", f"{need}, with at least one")
        for index, piece in enumerate(pieces):
            if not isinstance(piece, bytes):
                raise check.type_error("pieces", f"{piece!r:.40} for the id {index}", need)
        special = list(special) if isinstance(special, Iterable) else [special]
        is_special = np.zeros(len(pieces), bool)
        is_special[np.asarray(check.ints("special", special, "N", low=0, high=len(pieces) - 1))] = 1
        text = np.frombuffer(b"".join([*pieces, b"\0"]), np.uint8)
        starts = np.cumsum([0, *map(len, pieces)], dtype=np.int32)
        self._text, self._starts, self._special = jax.device_put((text, starts, is_special))

    @staticmethod
    def from_tokenizer(tokenizer: Any) -> "Vocabulary":
        """The pieces and special tokens of a byte-level or a SentencePiece tokenizer.

        Args:
            tokenizer: A `tokenizers.Tokenizer`, or a tokenizer of transformers.
        """
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if (spelling := _spelling_of(backend)) is None:
            need = (
                "a byte-level or SentencePiece tokenizer of tokenizers or transformers (for any "
                "other, give the bytes of each id to Vocabulary(pieces))"
            )
            got = f"a {type(tokenizer).__name__} whose bytes cannot be known"
            raise Checks("Vocabulary.from_tokenizer").error("tokenizer", got, need)
        names, added = (
            backend.get_vocab(with_added_tokens=False),
            backend.get_added_tokens_decoder(),
        )
        pieces = {token: spelling(name) for name, token in names.items() if token not in added}
        # An added token is plain text, even where the others are written in stand-ins.
        spelling = str.encode if spelling is _byte_level else spelling
        pieces |= {token: spelling(entry.content) for token, entry in added.items()}
        return Vocabulary(
            [pieces.get(token, b"") for token in range(max(pieces, default=-1) + 1)],
            special=[token for token, entry in added.items() if entry.special],
        )

    @property
    def pieces(self) -> list[bytes]:
        """The bytes of each id. It reads the arrays back, so keep the list."""
        text, starts = np.asarray(self._text).tobytes(), np.asarray(self._starts).tolist()
        return [text[start:end] for start, end in itertools.pairwise(starts)]

    @property
    def special(self) -> list[int]:
        """The ids of the special tokens, in order."""
        return np.flatnonzero(np.asarray(self._special)).tolist()

    def __len__(self) -> int:
        return len(self._special)

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], tuple[()]]:
        return (self._text, self._starts, self._special), ()

    @classmethod
    def tree_unflatten(cls, _: tuple[()], arrays: Sequence[jax.Array]) -> Self:
        vocabulary = object.__new__(cls)
        vocabulary._text, vocabulary._starts, vocabulary._special = arrays
        return vocabulary


def byte_counts(vocabulary: Vocabulary, tokens: jax.Array) -> jax.Array:
    """It is 0 for an id that the vocabulary lacks, such as -1."""
    starts = vocabulary._starts.at[jnp.stack([tokens, tokens + 1])]
    first, end = starts.get(mode="clip", wrap_negative_indices=False)
    return end - first


def bytes_at(vocabulary: Vocabulary, tokens: jax.Array, offsets: jax.Array) -> jax.Array:
    """An offset outside its token's piece gives some other byte."""
    first = jnp.take(vocabulary._starts, tokens, mode="clip")
    return jnp.take(vocabulary._text, first + offsets, mode="clip")


def check_vocabulary(check: Checks, value: object) -> Vocabulary:
    if not isinstance(value, Vocabulary):
        need = "a jaxdecode.Vocabulary, such as Vocabulary.from_tokenizer(tokenizer)"
        raise check.type_error("vocabulary", type(value).__name__, need)
    return value


def _spelling_of(tokenizer: Any) -> Callable[[str], bytes] | None:
    """From a token's name to its bytes. The decoder shows which, by what it makes of an example."""
    if not hasattr(tokenizer, "get_added_tokens_decoder") or tokenizer.decoder is None:
        return None
    for spelling, example in (
        (_byte_level, ["a", "\u0120b", "\u00c3", "\u00a9"]),
        (_with_byte_fallback, ["a", f"{_SPACE}b", "<0xC3>", "<0xA9>"]),
        (_sentencepiece, ["a", f"{_SPACE}b", "\u00e9"]),
    ):
        if tokenizer.decoder.decode(example) == "a b\u00e9":
            return spelling
    return None


def _byte_level(name: str) -> bytes:
    try:
        return name.translate(_STAND_INS).encode("latin-1")
    except UnicodeEncodeError:  # The decoder leaves such a name as it is.
        return name.encode()


def _sentencepiece(name: str) -> bytes:
    return name.replace(_SPACE, " ").encode()


def _with_byte_fallback(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else _sentencepiece(name)
