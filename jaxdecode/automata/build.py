"""Makes an automaton's tables in NumPy, from sequences, from transitions, or from other tables."""

import collections
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.sampling.automaton import (
    FLAG_BITS,
    MAX_CAPACITY,
    SPARE,
    Edges,
    Tables,
    dense_from,
    mask_words,
)
from jaxdecode.sampling.edits import WORD


class Graph(NamedTuple):
    """State 0 is the start. The edges are in order of source, then of token."""

    degrees: np.ndarray  # [states]
    accepting: np.ndarray  # [states]
    tokens: np.ndarray  # [edges]
    targets: np.ndarray  # [edges]
    places: np.ndarray | None = None  # [states], in a trie: of the sequence that ends there.


def trie(check: Checks, sequences: Any, vocab_size: int) -> Graph:
    """Builds a level at a time: its edges are the distinct pairs of a state and a next token."""
    ids, lengths = _flattened(check, sequences, vocab_size)
    firsts, rows = lengths.cumsum() - lengths, np.arange(len(lengths))
    reached, levels, states = np.zeros_like(rows), [], 1
    for depth in range(lengths.max()):
        rows = rows[lengths[rows] > depth]
        pairs = reached[rows] * vocab_size + ids[firsts[rows] + depth]
        level, which = np.unique(pairs, return_inverse=True)
        reached[rows], states = states + which, states + len(level)
        levels.append(level)
    sources, tokens = np.divmod(np.concatenate(levels), vocab_size)
    places = np.full(states, len(lengths))
    np.minimum.at(places, reached, np.arange(len(lengths)))
    accepting = places < len(lengths)
    degrees = np.bincount(sources, minlength=states)
    return Graph(degrees, accepting, tokens, np.arange(1, states), places)


def reachable(
    check: Checks, transitions: Any, start: Hashable, accepting: Any, vocab_size: int
) -> Graph:
    """The part of `{state: {token: state}}` that `start` leads to."""
    if not isinstance(transitions, Mapping):
        need = "a mapping like {state: {token: state}}"
        raise check.type_error("transitions", type(transitions).__name__, need)
    accepting = accepting.tolist() if hasattr(accepting, "tolist") else accepting
    if isinstance(accepting, str) or not isinstance(accepting, Iterable):
        raise check.type_error("accepting", type(accepting).__name__, "a collection of states")
    accepting = _states(check, "accepting", accepting)
    _states(check, "start", [start])
    if not transitions.get(start):
        raise check.error("start", repr(start), "a state that is a key of transitions")

    states, numbers, tokens, targets = [start], {start: 0}, [], []
    sources = collections.defaultdict(list)
    for state in states:  # It grows as they are found.
        name, edges = f"transitions[{state!r}]", transitions.get(state, {})
        if not isinstance(edges, Mapping):
            raise check.type_error(name, type(edges).__name__, "a mapping like {token: state}")
        for target in _states(check, name, edges.values()):
            sources[target].append(state)
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        ids = _as_ids(check, f"the tokens of {name}", edges, len(edges))
        _require_known(check, f"the tokens of {name}", ids, vocab_size)
        order = np.argsort(ids)
        tokens.append(ids[order])
        targets.append(np.fromiter(map(numbers.get, edges.values()), int, len(edges))[order])
    accepts = np.array([state in accepting for state in states])
    if not accepts.any():
        raise check.error("accepting", "none", "a collection with a state that start leads to")
    can_end = _leading_to(accepting, sources)
    if traps := [state for state in states if state not in can_end]:
        need = "free of any state from which no accepting state can be reached"
        raise check.error("transitions", f"a transition to state {traps[0]!r}", need)
    return Graph(np.array(list(map(len, tokens))), accepts, *map(np.concatenate, (tokens, targets)))


def _leading_to(ends: Collection[Hashable], sources: Mapping[Any, list[Hashable]]) -> set[Hashable]:
    """Those states, and all that have a path to one of them."""
    found, waiting = set(ends), list(ends)
    while waiting:
        new = set(sources.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found


def as_tables(check: Checks, graph: Graph, vocab_size: int, capacity: int | None) -> Tables:
    degrees, accepting, tokens, targets, places = graph
    size = _checked_capacity(check, capacity, len(tokens), "the number of transitions") + SPARE
    offsets = 2 * np.append(0, degrees.cumsum()) + np.append(accepting, False)
    flags = accepting * Edges.TO_ACCEPTING + (degrees > 0) * Edges.TO_MORE
    labels = (tokens << FLAG_BITS | flags[targets]).astype(np.int32)
    for state in np.flatnonzero(degrees >= dense_from(vocab_size)):
        own = labels[offsets[state] // 2 :][: degrees[state]]
        own[: dense_from(vocab_size)] = _dense(own, vocab_size)
    targets = targets if places is None else -1 - places[1:]
    return _padded(Tables(offsets, labels, targets, np.zeros(1, np.int32)), size)


def stacked(check: Checks, parts: Sequence[Tables], capacity: int | None) -> Tables:
    """One after another. A part's last entry stands for a state that nothing leads to."""
    _require_concrete(check, "automata", parts)
    moved, base = [], 0
    for offsets, labels, targets, starts in jax.device_get(parts):
        targets = np.where(targets < 0, targets, targets + base)
        moved.append((offsets + 2 * base, labels, targets, starts + base))
        base += len(offsets)
    size = _checked_capacity(check, capacity, base - SPARE, "the default") + SPARE
    return _padded(Tables._make(map(np.concatenate, zip(*moved, strict=True))), size)


def _states(check: Checks, name: str, states: Iterable[Any]) -> dict[Hashable, None]:
    """Each once, in order."""
    try:
        return dict.fromkeys(states)
    except TypeError as error:
        raise check.type_error(f"the states in {name}", str(error), "hashable") from None


def _dense(labels: np.ndarray, vocab_size: int) -> np.ndarray:
    """The four runs that stand for a dense state's labels."""
    bits = np.zeros((len(Edges), mask_words(vocab_size) * WORD), bool)
    for kind in Edges:
        bits[kind, labels >> FLAG_BITS] = labels & kind == kind
    masks = np.packbits(bits, axis=1, bitorder="little").view(np.uint32)
    counts = np.bitwise_count(masks[Edges.ALL]).astype(np.int32)
    return np.append(masks.view(np.int32), counts.cumsum() - counts)


def _padded(tables: Tables, size: int) -> Tables:
    padded = [np.pad(x.astype(np.int32), (0, size - len(x)), mode="edge") for x in tables[:-1]]
    return Tables._make([*padded, tables.starts])


def _checked_capacity(check: Checks, capacity: int | None, edges: int, least: str) -> int:
    room = check.static_int("capacity", edges if capacity is None else capacity, high=MAX_CAPACITY)
    if room < edges:
        raise check.error("capacity", str(room), f"at least {least}, {edges}")
    return room


def _flattened(check: Checks, sequences: Any, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """All the ids without their padding, and how many each sequence has."""
    need = "a list of sequences of ids, or an array [items, length] that is padded with -1"
    if isinstance(sequences, Set):
        raise check.type_error("sequences", "a set, which has no order for lookup to give", need)
    if isinstance(sequences, jax.Array):
        _require_concrete(check, "sequences", sequences)
    if isinstance(sequences, np.ndarray | jax.Array) and sequences.dtype != object:
        table = np.asarray(sequences)
        if table.size and (table.ndim != 2 or table.dtype.kind not in "iu"):
            raise check.type_error("sequences", f"{table.dtype}{list(table.shape)}", need)
        ids, widths = table.ravel(), np.full(len(table), table.shape[-1])
    else:
        try:
            sequences = list(sequences)
            widths = np.fromiter(map(len, sequences), int, len(sequences))
        except TypeError:
            raise check.type_error("sequences", f"{sequences!r:.40}", need) from None
        ids = _as_ids(check, "sequences", itertools.chain.from_iterable(sequences), widths.sum())
    if not len(widths):
        raise check.error("sequences", "none", "a catalogue of at least one sequence")
    is_id = ids != -1
    lengths = np.diff(np.append(0, is_id.cumsum())[widths.cumsum()], prepend=0)
    if not lengths.all():
        raise check.error(f"sequences[{lengths.argmin()}]", "an empty one", "at least one id long")
    rows, places = np.repeat(np.arange(len(widths)), lengths), np.flatnonzero(is_id)
    if (gaps := rows[1:][(np.diff(places) > 1) & (np.diff(rows) == 0)]).size:
        raise check.error(f"sequences[{gaps[0]}]", "-1 between two ids", "padded only at its ends")
    _require_known(check, "sequences", ids[is_id], vocab_size)
    return ids[is_id].astype(np.int64), lengths


def _require_concrete(check: Checks, name: str, tree: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise check.type_error(name, "a traced value", "concrete, so build it outside jit")


def _as_ids(check: Checks, name: str, values: Iterable[Any], n: int) -> np.ndarray:
    try:
        return np.fromiter(map(operator.index, values), np.int64, n)
    except (TypeError, OverflowError) as error:
        raise check.type_error(name, f"another value ({error})", "integer token ids") from None


def _require_known(check: Checks, name: str, ids: np.ndarray, vocab_size: int) -> None:
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise check.error(name, str(unknown[0]), f"ids from 0 to vocab_size - 1 = {vocab_size - 1}")
