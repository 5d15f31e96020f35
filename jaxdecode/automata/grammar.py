"""Turns a regular expression into transitions over tokens, with outlines-core."""

import collections
import re
from types import ModuleType
from typing import NamedTuple

from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.core.checks import Checks


class Language(NamedTuple):
    transitions: dict[int, dict[int, int]]
    start: int
    accepting: set[int]


def outlines() -> ModuleType:
    try:
        import outlines_core
    except ModuleNotFoundError as error:
        error.add_note("Grammars need it: pip install 'jaxdecode[grammar]'.")
        raise
    return outlines_core


def language(check: Checks, name: str, pattern: str, vocabulary: Vocabulary) -> Language:
    """Every spelling of every text that `pattern` matches whole. `name` is for errors."""
    unescaped, depth = re.sub(r"\\.|\[(?:\\.|[^]])*\]", "", pattern), 0
    if any((depth := depth + (c == "(") - (c == ")")) < 0 for c in unescaped):
        raise check.error(name, f"{pattern!r:.60}", "free of a ) that closes nothing")
    pattern = pattern.removeprefix(r"\A")
    ids, special = collections.defaultdict(list), set(vocabulary.special)
    for token, piece in enumerate(vocabulary.pieces):
        if piece and token not in special:
            ids[piece].append(token)
    # outlines-core drops `ab` from `a|ab`, unless the pattern has an anchor at its end. It refuses
    # an anchor that no byte need come before, so the pattern follows a newline with its own id.
    end, opening = len(vocabulary), len(vocabulary) + 1
    ids[b"\n"].append(opening)
    try:
        index = outlines().Index(rf"\n(?m:{pattern})\z", outlines().Vocabulary(end, dict(ids)))
    except ValueError as error:
        need = "well formed, regular (no lookaround or backreference), and spelt by the vocabulary"
        why = str(error).rpartition(r"\z'. ")[
            2
        ]  # Without our anchors, and a schema's long pattern.
        raise check.error(name, f"one that outlines-core refuses ({why:.200})", need) from None
    transitions = index.get_transitions()
    start = transitions[index.get_initial_state()][opening]
    for edges in transitions.values():
        edges.pop(end, None)
        edges.pop(opening, None)
    if not transitions.get(start):
        raise check.error(name, "one that allows no token", "one that matches some text")
    return Language(transitions, start, index.get_final_states())
