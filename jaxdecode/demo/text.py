"""How much of a request's text is shown. The batcher ends it at a stop, but with a whole token."""

from collections.abc import Sequence

_UNFINISHED = "\ufffd"  # What a tokenizer gives for the first bytes of a character.


def before_stop(text: str, earlier: str, stops: Sequence[str]) -> str:
    """`text` up to the first stop that its last token, which follows `earlier`, completed."""
    passed = len(earlier.rstrip(_UNFINISHED))
    starts = (text.find(stop, max(passed - len(stop) + 1, 0)) for stop in stops)
    # None is there if it began with the first space of a text, which some tokenizers drop.
    return text[: min((start for start in starts if start >= 0), default=0)]


def settled(text: str, stops: Sequence[str]) -> str:
    """`text` without the longest ending that more tokens could make into a character or a stop."""
    text = text.rstrip(_UNFINISHED)
    for start in range(max(len(text) - max(map(len, stops), default=0), 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text
