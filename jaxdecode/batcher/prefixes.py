"""The tokens that each slot's cache holds, so that a new request can start from them.

Each whole block of a slot's tokens has a hash of all the tokens through it. One comparison of those
finds the slots that share the most blocks with a prompt, and their next block settles the rest.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import numpy as np

_BLOCK = 32
# A free slot is taken as it is, unless that would throw away more of it than it saves, and at least
# this many tokens. Two conversations often share no more than a chat template.
_WORTH_KEEPING = 64


class Prompt(NamedTuple):
    """The tokens of a request that it may share."""

    tokens: np.ndarray  # Up to its first item, since placeholders do not tell pictures apart.
    salt: Hashable
    has_items: bool


class Match(NamedTuple):
    """What the slots have for a prompt."""

    length: int  # The longest prefix that any holds now.
    holders: np.ndarray  # The slots that hold it.
    awaited: int  # The longest that any will hold once its prefill has run.
    runner: int  # The slot that is nearest to holding that.


class Placement(NamedTuple):
    slot: int
    source: int  # The slot that has its prefix. Unless it is the same one, that takes a copy.
    length: int


class Prefixes:
    def __init__(self, slots: int, max_len: int) -> None:
        self._blocks = np.zeros((slots, max_len // _BLOCK + 1, _BLOCK), np.int32)
        self._tokens = self._blocks.reshape(slots, -1)
        self._hashes = np.zeros((max_len // _BLOCK, slots), np.int64)
        self._salts: list[tuple[int, Hashable]] = [_comparable(None)] * slots
        self._held = np.zeros(slots, int)
        self._due = np.zeros(slots, int)  # What it will hold once its prefill has run.
        self._known = np.zeros(slots, int)  # Those and its newest token, which has yet to run.
        self._grows = np.zeros(slots, bool)  # Whether its new tokens may be shared too.
        self._used = np.zeros(slots, int)  # When it last served a request.
        self._clock = 0

    def held(self, slot: int) -> int:
        return int(self._held[slot])

    def is_coming(self, slot: int, length: int) -> bool:
        """Whether the slot has yet to prefill so many tokens, and will."""
        return bool(self._held[slot] < length <= self._due[slot])

    def find(self, tokens: np.ndarray, salt: Hashable) -> Match:
        wanted = _comparable(salt)
        slots = np.flatnonzero([own == wanted for own in self._salts])
        hashes = np.array(_hashes(tokens, 0), np.int64)
        blocks = (self._hashes[: len(hashes)] == hashes[:, None]).sum(0)[slots]
        own = np.full((len(hashes) + 1, _BLOCK), -1, np.int32)
        own.flat[: len(tokens)] = tokens
        agree = self._blocks[slots, blocks] == own[blocks]
        common = np.zeros_like(self._known)
        common[slots] = blocks * _BLOCK + np.where(agree.all(1), _BLOCK, agree.argmin(1))

        held, due = np.minimum(common, self._held), np.minimum(common, self._due)
        runner = np.where(due == due.max(), held, -1).argmax()
        return Match(
            int(held.max()), np.flatnonzero(held == held.max()), int(due.max()), int(runner)
        )

    def place(self, tokens: np.ndarray, match: Match, free: Collection[int]) -> Placement:
        spare = np.sort(np.fromiter(free, int, len(free)))
        # An empty slot comes first.
        stalest = int(spare[np.lexsort((self._used[spare], self._held[spare] > 0))[0]])
        if not match.length:
            return Placement(stalest, stalest, 0)
        slot, source = stalest, stalest if stalest in match.holders else int(match.holders[0])
        if (free_holders := np.intersect1d(match.holders, spare, assume_unique=True)).size:
            shortest = int(free_holders[self._held[free_holders].argmin()])
            if self.held(shortest) - match.length < max(_WORTH_KEEPING, match.length):
                slot = source = shortest
        # So that a collision of hashes can cost time, but never a token.
        agree = self._tokens[source, : match.length] == tokens[: match.length]
        return Placement(slot, source, int(agree.cumprod().sum()))

    def start(self, slot: int, prompt: Prompt, reused: int, source: int) -> None:
        self._clock += 1
        self._used[slot] = self._clock
        if 2 * reused >= self._held[source]:  # Lending a template does not keep a slot fresh.
            self._used[source] = self._clock
        self._salts[slot], self._grows[slot] = _comparable(prompt.salt), not prompt.has_items
        self._unhash(slot)
        self._held[slot], self._due[slot] = reused, len(prompt.tokens)
        self._tokens[slot, : len(prompt.tokens)] = prompt.tokens
        self._known[slot] = len(prompt.tokens)
        self._hash(slot, 0, len(prompt.tokens) // _BLOCK)

    def drew(self, slots: np.ndarray, depths: np.ndarray | int, tokens: np.ndarray) -> None:
        """After a step: each new token, its slot, and how many of that slot's come before it."""
        wanted = self._grows[slots] & (tokens >= 0)
        slots, places = slots[wanted], (self._known[slots] + depths)[wanted]
        self._tokens[slots, places] = tokens[wanted]
        self._known += np.bincount(slots, minlength=len(self._known))
        ends = places % _BLOCK == _BLOCK - 1
        for slot, block in zip(
            slots[ends].tolist(), (places[ends] // _BLOCK).tolist(), strict=True
        ):
            self._hash(slot, block, block + 1)

    def ran(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """After `drew`: the cache of each slot has so many `positions` that count."""
        self._held[slots] = np.minimum(positions, self._known[slots])
        np.maximum(self._due, self._held, out=self._due)

    def stop(self, slot: int) -> None:
        """Its request has ended, so it will run no more."""
        self._clock += 1
        self._due[slot], self._used[slot] = self._held[slot], self._clock

    def forget(self, slots: int | slice = slice(None)) -> None:
        """Nothing that their requests go on to run is shared either."""
        self._unhash(slots)
        self._held[slots] = self._due[slots] = self._known[slots] = 0
        self._grows[slots] = False

    def _hash(self, slot: int, first: int, last: int) -> None:
        if first < last:
            before = int(self._hashes[first - 1, slot]) if first else 0
            tokens = self._tokens[slot, first * _BLOCK : last * _BLOCK]
            self._hashes[first:last, slot] = _hashes(tokens, before)

    def _unhash(self, slots: int | slice) -> None:
        self._hashes[: self._known[slots].max() // _BLOCK, slots] = 0


def _comparable(salt: Hashable) -> tuple[int, Hashable]:
    """With the hash first, as in a dict. NumPy would compare a scalar with each item of a tuple."""
    return hash(salt), salt


def _hashes(tokens: np.ndarray, before: int) -> list[int]:
    blocks = tokens[: len(tokens) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    return [before := hash((before, block.tobytes())) for block in blocks]
