"""The filtered distribution of one row, in float64, by sorting."""

import numpy as np

from tests.oracles.selection import ranking


def survivors(
    logits,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    min_p_first=False,
    top_p_first=False,
    slack=0.0,
):
    """A mask. `slack` moves the top-p and min-p boundaries out, or in if it is negative."""
    logits = np.asarray(logits).astype(np.float64)
    order = ranking(logits)
    keep = logits[order] > -np.inf
    if temperature == 0:
        keep[1:] = False
    else:
        weights = np.exp((logits[order] - logits.max()) / temperature)
        likely = weights >= min(min_p * (1 - slack), 1)
        if min_p_first:
            keep &= likely
        measured = keep.copy()
        if top_k > 0:
            keep[top_k:] = False
        if top_p < 1:
            mass = np.cumsum(weights * (measured if top_p_first else keep))
            keep[1:] &= mass[:-1] / mass[-1] < top_p + slack
        keep &= likely
    keep[0] = True
    mask = np.zeros(logits.size, bool)
    mask[order] = keep
    return mask


def probabilities(logits, mask=None, **sampling):
    logits = np.asarray(logits).astype(np.float64)
    mask = survivors(logits, **sampling) if mask is None else mask
    weights = np.exp((logits - logits.max()) / (sampling.get("temperature", 1.0) or 1.0)) * mask
    return weights / weights.sum()


def chi_square_z(tokens, probs):
    """How many standard deviations a chi-square statistic is above its mean; inf if impossible.

    Neighbouring ranks share a bin until it expects 20 draws. The statistic is made normal by the
    Wilson-Hilferty cube root.
    """
    tokens = np.asarray(tokens).ravel()
    if (tokens < 0).any() or (probs[tokens] == 0).any():
        return np.inf
    order = np.argsort(-probs, kind="stable")[: np.count_nonzero(probs)]
    expected = probs[order] * tokens.size
    observed = np.bincount(tokens, minlength=probs.size)[order]
    bins = np.minimum(np.cumsum(expected) - expected, tokens.size - 20) // 20
    _, bins = np.unique(bins, return_inverse=True)
    expected, observed = np.bincount(bins, expected), np.bincount(bins, observed)
    freedom = expected.size - 1
    if freedom == 0:
        return 0.0
    statistic = ((observed - expected) ** 2 / expected).sum()
    variance = 2 / (9 * freedom)
    return (np.cbrt(statistic / freedom) - 1 + variance) / np.sqrt(variance)
