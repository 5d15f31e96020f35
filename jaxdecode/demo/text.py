"""Follows a request's text as its tokens come: where it stops, and how much of it is final."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

_UNFINISHED = "\ufffd"  # What a tokenizer gives for the first bytes of a character.


class Thinking(NamedTuple):
    """The ids that start and end a model's thinking, and whether its prompt has started it."""

    start: int
    end: int
    at_first: bool

    @classmethod
    def of(cls, prompt: Sequence[int], start: int, end: int) -> "Thinking | None":
        if start < 0 or end < 0:
            return None
        return cls(start, end, [token for token in prompt if token in (start, end)][-1:] == [start])

    def answer_from(self, tokens: Sequence[int]) -> int | None:
        """Where the last end of thinking is, or 0 if there was none. None while it goes on."""
        marks = [i for i, token in enumerate(tokens) if token in (self.start, self.end)]
        if not marks:
            return None if self.at_first else 0
        return marks[-1] if tokens[marks[-1]] == self.end else None


class Text:
    """A stop may start or end inside a token, so it is sought in the text and not in the ids.

    `decode(tokens, keep)` leaves out the special tokens that are not in `keep`.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int], Sequence[str]], str],
        special_tokens: Iterable[str],
        stops: Sequence[str],
        min_new_tokens: int,
        thinking: Thinking | None = None,
    ) -> None:
        self._decode, self._stops, self._min_new_tokens = decode, stops, min_new_tokens
        self._thinking = thinking
        self._in_stops = [token for token in special_tokens if any(token in s for s in stops)]

    def read(self, tokens: Sequence[int], *, ended: bool) -> tuple[str, bool]:
        """The text that no later token can change, and whether it has reached a stop."""
        text = self._decode(tokens, self._in_stops)
        answer = self._thinking.answer_from(tokens) if self._thinking else 0
        early = tokens if answer is None else tokens[: max(self._min_new_tokens, answer)]
        too_early = len(self._decode(early, self._in_stops))
        found = (text.find(stop, max(too_early - len(stop) + 1, 0)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            text = text[: min(starts)]
        elif not ended:
            text = self._before_any_stop(text.rstrip(_UNFINISHED))
        for token in self._in_stops:
            text = text.replace(token, "")
        return text, bool(starts)

    def _before_any_stop(self, text: str) -> str:
        """`text` without the longest ending that more tokens could make into a stop."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text
