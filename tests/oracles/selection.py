"""Ranking, top-k, beam top-k and min-p, by sorting."""

import numpy as np


def ranking(row):
    """Ids by value, descending, then by id, with every NaN first."""
    row = np.asarray(row).astype(np.float64)
    nan = np.isnan(row)
    return np.lexsort((np.arange(row.size), -np.where(nan, 0, row), ~nan))


def top_k(x, k):
    x = np.asarray(x)
    indices = np.stack([ranking(row)[:k] for row in x])
    return np.take_along_axis(x, indices, -1), indices


def beam_top_k(logits, beam_scores, k, normalize=True, allowed=True):
    """For one request. What is not `allowed` is banned after the log-softmax."""
    logits = np.asarray(logits).astype(np.float64)
    table = np.full(logits.shape, -np.inf)
    for beam, (row, score) in enumerate(zip(logits, beam_scores, strict=True)):
        if score == -np.inf:
            continue
        if not (score < np.inf and (row < np.inf).all()):
            return np.full(k, np.nan), np.full(k, -1), np.full(k, -1)
        if row.max() > -np.inf:
            table[beam] = score + row - (np.logaddexp.reduce(row) if normalize else 0)
    table = np.where(allowed, table, -np.inf)
    order = ranking(table.ravel())[:k]
    order = order[table.ravel()[order] > -np.inf]
    parts = table.ravel()[order], *np.divmod(order, logits.shape[1])
    fills = -np.inf, -1, -1
    return tuple(
        np.pad(part, (0, k - order.size), constant_values=fill)
        for part, fill in zip(parts, fills, strict=True)
    )


def min_p_filter(probs, min_p):
    wide = np.asarray(probs).astype(np.float32)
    least = np.asarray(min_p, np.float32)[..., None] * wide.max(-1, keepdims=True)
    return np.where(wide >= least, wide, 0)
