"""Paddle's beam search step in plain Python."""

import itertools


def beam_search(pre_ids, pre_scores, ids, scores, lod, beam_size, end_id):
    """The selected `(parent, id, score)` triples, for accumulated scores."""
    selected = []
    for first, last in itertools.pairwise(lod):
        candidates = []
        for prefix in reversed(range(first, last)):
            if pre_ids[prefix] == end_id:
                candidates.append((prefix, end_id, pre_scores[prefix]))
            else:
                pairs = zip(ids[prefix], scores[prefix], strict=True)
                candidates += [(prefix, *pair) for pair in pairs]
        best = sorted(candidates, key=lambda candidate: -candidate[2])[:beam_size]
        if any(pre_ids[prefix] != end_id for prefix, _, _ in best):
            selected += sorted(best, key=lambda candidate: candidate[0])
    return selected
