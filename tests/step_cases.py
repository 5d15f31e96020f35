"""Seeded mixes of edits and settings for `next_token`, and the separate ops that it stands for."""

import jax
import numpy as np

import jaxdecode
from tests.util import awkward_logits

# Temperature, top-k, top-p and min-p: each takes its own way through the sampler.
SETTINGS = [
    (0.8, 12, 0.9, 0.0),
    (1.0, 0, 0.7, 0.0),
    (2.0, 300, 0.8, 0.0),
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 0, 1.0, 0.1),
    (3.0, 100, 1.0, 0.001),
    (1.5, 0, 0.02, 0.0),
]
BIAS = ("bias_ids", "bias")
PENALTIES = ("prompt_tokens", "output_tokens", "repetition", "frequency", "presence")
EVERY_EDIT = ("bitmask", *BIAS, *PENALTIES)


def random_case(seed, rows, width, dtype=np.float32, names=EVERY_EDIT, history=(150, 40)):
    """Keys, logits, the edits in `names`, and settings. Every row has its own of each."""
    rng = np.random.default_rng(seed)
    logits = awkward_logits(seed, rows, width, dtype)
    best = np.argsort(-logits.astype(np.float32), kind="stable")[:, :8]

    def ids(count):
        """Likely tokens, with repeats, among others and some outside the vocabulary."""
        likely = np.take_along_axis(best, rng.integers(best.shape[1], size=(rows, count)), 1)
        others = rng.integers(-2, width + 2, (rows, count))
        return np.where(rng.random((rows, count)) < 0.2, likely, others).astype(np.int32)

    def uniform(low, high, *shape):
        return rng.uniform(low, high, (rows, *shape)).astype(np.float32)

    words = rng.integers(-(2**31), 2**31, (2, rows, -(-width // 32)), np.int32)
    edits = {
        "bitmask": words[0] | words[1],
        "bias_ids": ids(7),
        "bias": np.where(uniform(0, 1, 7) < 0.1, -np.inf, uniform(-8, 8, 7)),
        "prompt_tokens": ids(history[0]),
        "output_tokens": ids(history[1]),
        "repetition": uniform(0.8, 1.5),
        "frequency": uniform(-0.2, 1),
        "presence": uniform(-0.5, 1),
    }
    columns = zip(*(SETTINGS[(seed * rows + i) % len(SETTINGS)] for i in range(rows)), strict=True)
    temperature, top_k, top_p, min_p = columns
    settings = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    settings = {name: np.float32(x) for name, x in settings.items()} | {"top_k": np.int32(top_k)}
    keys = jax.random.split(jax.random.key(seed), rows)
    return keys, logits, {name: edits[name] for name in names}, settings


def separately_edited(logits, edits):
    if "bias" in edits:
        logits = jaxdecode.apply_logit_bias(logits, edits["bias_ids"], edits["bias"])
    if amounts := {name: edits[name] for name in PENALTIES[2:] if name in edits}:
        history = (edits.get(name, []) for name in PENALTIES[:2])
        logits = jaxdecode.apply_penalties(logits, *history, **amounts)
    return jaxdecode.apply_token_mask(logits, edits["bitmask"]) if "bitmask" in edits else logits


def assert_same_step(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype, path
        near = 0 if a.dtype.kind == "i" else 2e-5
        np.testing.assert_allclose(a, b, rtol=near, atol=near, err_msg=str(path))
