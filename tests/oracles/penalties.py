"""Penalties, biases and masks on one row, in float64."""

import collections

import numpy as np


def apply_penalties(logits, prompt, output, repetition=1.0, frequency=0.0, presence=0.0):
    x = np.array(logits, np.float64)
    counts = collections.Counter(int(token) for token in output)
    for token in {int(token) for token in prompt} | set(counts):
        if 0 <= token < len(x):
            x[token] = x[token] / repetition if x[token] > 0 else x[token] * repetition
            x[token] -= frequency * counts[token] + presence * (counts[token] > 0)
    return x


def apply_logit_bias(logits, token_ids, bias):
    x = np.array(logits, np.float64)
    for token, amount in zip(token_ids, bias, strict=True):
        if 0 <= token < len(x):
            x[token] += amount
    return x


def apply_token_mask(logits, bitmask):
    words = [*map(int, bitmask), *[0] * len(logits)]
    allowed = [words[token // 32] >> (token % 32) & 1 for token in range(len(logits))]
    return np.where(allowed, np.array(logits, np.float64), -np.inf)
