"""The ready-made rules on one row, in float64, by sorting. `slack` moves a boundary out, or in."""

import numpy as np


def _entropy(probs):
    return -np.sum(probs[probs > 0] * np.log(probs[probs > 0]))


def typical_p(probs, mass, slack=0.0):
    with np.errstate(divide="ignore"):
        distances = np.abs(-np.log(probs) - _entropy(probs))
    order = np.argsort(distances)
    last = min(np.sum(np.cumsum(probs[order]) < mass + slack), np.count_nonzero(probs) - 1)
    return distances <= distances[order[last]] + slack


def epsilon(probs, cutoff, slack=0.0):
    return (probs > 0) & (probs >= min(cutoff * (1 - slack), probs.max()))


def eta(probs, cutoff, slack=0.0):
    return epsilon(probs, min(cutoff, np.sqrt(cutoff) * np.exp(-_entropy(probs))), slack)


def xtc(probs, threshold, slack=0.0):
    """On a step where it acts."""
    order = np.argsort(-probs, kind="stable")
    keep = probs > 0
    keep[order[: max(np.sum(probs >= threshold * (1 + slack)) - 1, 0)]] = False
    return keep


def top_n_sigma(logits, n, slack=0.0):
    logits = np.asarray(logits, np.float64)
    return logits >= logits.max() - n * logits[np.isfinite(logits)].std() * (1 + slack)


def sequence_bias(size, history, sequences, biases):
    added = np.zeros(size)
    for (*start, last), bias in zip(sequences, biases, strict=True):
        if len(start) <= len(history) and list(history[len(history) - len(start) :]) == start:
            added[last] += bias
    return added


def loops(output, max_period, repeats):
    periods = range(1, min(max_period, len(output) // repeats) + 1)
    return any(output[-p * repeats :] == output[-p:] * repeats for p in periods)
