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


def capped(raw, cap):
    return raw if cap is None else np.where(raw == -np.inf, raw, cap * np.tanh(raw / cap))


def log_softmax(x, temperature=1.0):
    """Over the last axis."""
    if not temperature:
        return np.where(np.arange(x.shape[-1]) == x.argmax(-1)[..., None], 0, -np.inf)
    x = (x - x.max(-1, keepdims=True)) / temperature
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def divergence(p, q, beta):
    def kl(a, b):
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(a > 0, a * np.log(a / b), 0).sum(-1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = beta * p + (1 - beta) * q
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def from_teacher(teacher, row, allowed, beta):
    """The divergence of a row, as a function of the student's logits and the temperature."""

    def of_top(x, temperature):
        tokens, first = np.unique(teacher["tokens"][row], return_index=True)
        p = np.exp(teacher["logprobs"][row][first[tokens >= 0]])
        p, tokens = np.append(p, max(1 - p.sum(), 1e-7)), tokens[tokens >= 0].astype(int)
        q = np.exp(log_softmax(x, temperature))
        rest = np.delete(q, tokens, axis=-1).sum(-1, keepdims=True)
        return divergence(p / p.sum(), np.concatenate([q[..., tokens], rest], axis=-1), beta)

    def of_logits(x, temperature):
        p, q = (np.exp(log_softmax(np.where(allowed, y, -np.inf), temperature)) for y in (own, x))
        return divergence(p, q, beta)

    if "tokens" in teacher:
        return of_top
    if "logits" in teacher:
        own = teacher["logits"][row]
    else:
        own = teacher["hidden"][row] @ teacher["head"] + teacher.get("head_bias", 0)
        own = capped(own, teacher["soft_cap"][row] if "soft_cap" in teacher else None)
    return of_logits


def score(floats, tokens, weights, bitmask=None, kept=None, teacher=None, beta=0, **filters):
    """Some fields of a `Score`, and the gradient of their weighted sum in `floats`.

    They are the logprob, the entropy, the divergence if there is a teacher, and then the raw and
    the top logprobs if there are `weights` for those.
    """
    floats, teacher = (
        {name: np.asarray(x).astype(np.float64) for name, x in arrays.items()}
        for arrays in (floats, teacher or {})
    )
    slopes = {name: np.zeros_like(x) for name, x in floats.items()}
    values = [np.zeros(x.shape) for x in weights]
    if has_raw := len(weights) > 3:
        values[-1][:] = -np.inf
    for i in np.flatnonzero((tokens != -1).any(1)):
        raw = floats["hidden"][i] @ floats["head"] + floats.get("head_bias", 0)
        cap = floats["soft_cap"][i] if "soft_cap" in floats else None
        unmasked, ids = capped(raw, cap), np.arange(len(raw))
        x = unmasked if bitmask is None else penalties.apply_token_mask(unmasked, bitmask[i])
        temperature = floats["temperature"][i]
        if kept is None:
            spread = survivors(x, temperature, **{k: v[i] for k, v in filters.items()})
        else:
            spread = replayed(x, kept[i])

        logp, entropy = step.logprobs(x, spread, temperature), step.entropy(x, spread, temperature)
        slope = -weights[1][i] * np.exp(logp) * (np.where(logp > -np.inf, logp, 0) + entropy)
        values[1][i] = entropy
        for n in np.flatnonzero(tokens[i] != -1):
            scored = spread if kept is None else replayed(x, kept[i], tokens[i, n])
            logp = step.logprobs(x, scored, temperature)
            values[0][i, n] = logp[tokens[i, n]]
            if logp[tokens[i, n]] > -np.inf:
                slope += weights[0][i, n] * ((ids == tokens[i, n]) - np.exp(logp))
        slope /= temperature or np.inf
        slopes["temperature"][i] = -slope @ np.where(x > -np.inf, x, 0) / (temperature or np.inf)

        if teacher:  # By central differences, so as to share no formula with what is tested.
            allowed = bitmask is None or penalties.apply_token_mask(0.0 * ids, bitmask[i]) == 0
            function, h = from_teacher(teacher, i, allowed, beta), 1e-5
            values[2][i] = function(x, temperature)
            if temperature and np.isfinite(values[2][i]):
                up, down = (function(x + d * np.eye(len(x)), temperature) for d in (h, -h))
                slope += weights[2][i] * (up - down) / (2 * h)
                up, down = (function(x, temperature + d) for d in (h, -h))
                slopes["temperature"][i] += weights[2][i] * (up - down) / (2 * h)
        if has_raw:
            logp = log_softmax(unmasked)
            for field, listed in ((-2, tokens[i]), (-1, ranking(unmasked)[: weights[-1].shape[1]])):
                for n in np.flatnonzero(listed != -1):
                    values[field][i, n] = logp[listed[n]]
                    slope += weights[field][i, n] * ((ids == listed[n]) - np.exp(logp))

        if cap is not None:
            unit = np.where(raw == -np.inf, 0, raw) / cap
            slopes["soft_cap"][i] = slope @ (np.tanh(unit) - unit / np.cosh(unit) ** 2)
            slope /= np.cosh(unit) ** 2
        slopes["hidden"][i] = floats["head"] @ slope
        slopes["head"] += np.outer(floats["hidden"][i], slope)
        if "head_bias" in floats:
            slopes["head_bias"] += slope
    return values, slopes
