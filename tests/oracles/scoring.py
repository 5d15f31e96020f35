"""Scores of hidden states and their gradients, a row at a time, in float64."""

import numpy as np

from tests.oracles import penalties, step
from tests.oracles.sampling import survivors
from tests.oracles.selection import ranking


def replayed(logits, kept, token=-1):
    """The mask that a row of `kept` stands for, if it lists no bans."""
    count = (int(kept[0]) + 2**31) // 2 + 1
    if (kept >= 0).any() or not 1 < count <= len(logits):
        return step.replayed(len(logits), kept, token)
    return np.isin(np.arange(len(logits)), [*ranking(logits)[:count], token])


def score(floats, tokens, weights, bitmask=None, kept=None, **filters):
    """`(logprob[rows, N], entropy[rows])`, and the gradient of their weighted sum in `floats`."""
    floats = {name: np.asarray(x).astype(np.float64) for name, x in floats.items()}
    slopes = {name: np.zeros_like(x) for name, x in floats.items()}
    logprob, entropy = np.zeros(tokens.shape), np.zeros(len(tokens))
    for i in np.flatnonzero((tokens != -1).any(1)):
        raw = floats["hidden"][i] @ floats["head"] + floats.get("head_bias", 0)
        cap = floats["soft_cap"][i] if "soft_cap" in floats else None
        banned, raw = raw == -np.inf, np.where(raw == -np.inf, 0, raw)
        x = np.where(banned, -np.inf, raw if cap is None else cap * np.tanh(raw / cap))
        x = x if bitmask is None else penalties.apply_token_mask(x, bitmask[i])
        temperature = floats["temperature"][i]
        if kept is None:
            scored = spread = survivors(x, temperature, **{k: v[i] for k, v in filters.items()})
        else:
            scored, spread = replayed(x, kept[i], tokens[i, 0]), replayed(x, kept[i])

        logp, entropy[i] = (
            step.logprobs(x, spread, temperature),
            step.entropy(x, spread, temperature),
        )
        slope = -weights[1][i] * np.exp(logp) * (np.where(logp > -np.inf, logp, 0) + entropy[i])
        logp = step.logprobs(x, scored, temperature)
        for n in np.flatnonzero(tokens[i] != -1):
            logprob[i, n] = logp[tokens[i, n]]
            if logprob[i, n] > -np.inf:
                slope += weights[0][i, n] * ((np.arange(len(x)) == tokens[i, n]) - np.exp(logp))

        slope /= temperature or np.inf
        slopes["temperature"][i] = -slope @ np.where(x > -np.inf, x, 0) / (temperature or np.inf)
        if cap is not None:
            slopes["soft_cap"][i] = slope @ (
                np.tanh(raw / cap) - raw / cap / np.cosh(raw / cap) ** 2
            )
            slope /= np.cosh(raw / cap) ** 2
        slopes["hidden"][i] = floats["head"] @ slope
        slopes["head"] += np.outer(floats["hidden"][i], slope)
        if "head_bias" in floats:
            slopes["head_bias"] += slope
    return (logprob, entropy), slopes
