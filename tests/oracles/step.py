"""The whole step and its replay on one row, in float64."""

import numpy as np

from tests.oracles import penalties
from tests.oracles.sampling import survivors


def edited(
    logits,
    bitmask=None,
    bias_ids=(),
    bias=(),
    prompt_tokens=(),
    output_tokens=(),
    **amounts,
):
    x = penalties.apply_logit_bias(logits, bias_ids, bias)
    x = penalties.apply_penalties(x, prompt_tokens, output_tokens, **amounts)
    return x if bitmask is None else penalties.apply_token_mask(x, bitmask)


def replayed(size, kept, token=-1):
    """The mask that a list of kept ids stands for."""
    mask = np.isin(np.arange(size), kept)
    return mask | (np.arange(size) == token) if mask.any() else ~mask


def logprobs(logits, mask, temperature=1.0):
    """Of every token, renormalised over `mask`."""
    x = np.where(mask, np.asarray(logits).astype(np.float64), -np.inf)
    x = (x - x.max()) / temperature if temperature else np.where(survivors(x, 0), 0, -np.inf)
    return x - np.log(np.exp(x).sum())


def entropy(logits, mask, temperature=1.0):
    logp = logprobs(logits, mask, temperature)
    return -(np.exp(logp) * np.where(logp > -np.inf, logp, 0)).sum()


def slopes(function, x, step=1e-6):
    """The gradient at a vector, by central differences."""
    steps = step * np.eye(len(x))
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in steps])
