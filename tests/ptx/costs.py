"""Counts what the selection kernel costs: `python -m tests.ptx.costs [LOGITS.npy]`.

The file holds rows of logits, at least two of 151,936. Without one, it uses the benchmark's.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.suites.sample import label, row_params
from tests.hard_rows import hard_rows
from tests.oracles.decoding import log_softmax
from tests.ptx.launch import emulated

WIDTH = 151936
SETTINGS = [
    ("sample", {"top_k": 1}),
    ("sample", {}),
    ("sample", {"min_p": 0.05}),
    ("sample", {"top_p": 0.9}),
    ("sample", {"top_k": 50, "top_p": 0.9}),
    ("sample", {"top_k": 512, "top_p": 0.95}),
    ("sample", {"top_k": 1000, "top_p": 0.9}),
    ("logprobs", {"top_p": 0.9}),
    ("logprobs", {"top_p": 0.95}),
]
# Two searches of the whole row; and rejection sampling that runs out of rounds, then one search.
DEAREST = [
    {"top_k": 20000, "top_p": 0.5},
    {"top_k": 6000, "top_p": 0.9},
    {"top_k": 100000, "top_p": 0.5},
    {"top_k": 150000, "top_p": 0.99},
    {"temperature": 50, "top_p": 0.02},
]


def costs(log, op, rows, **setting):
    """The `Cost` of each of `rows` after its summary, with its own key. `log` is `emulated()`'s."""
    logits = jnp.asarray(rows, jnp.bfloat16)
    options = row_params((len(logits),), **setting) | {"implementation": "interpret"}
    if op == "sample":
        result = jaxdecode.sample(jax.random.key(0), logits, **options)
    else:
        result = jaxdecode.logprobs(logits, np.zeros(len(logits), np.int32), **options)
    result.block_until_ready()
    name, blocks = log[-1]
    assert name == ("select_token" if op == "sample" else "select_cut")
    return sorted(blocks)


def main(path=None):
    if path:
        rows = np.load(path)
        logprobs = np.stack([log_softmax(row) for row in rows])
        rows = rows[np.argsort(-(np.exp(logprobs) * logprobs).sum(-1))]
    else:
        rows = np.stack([inputs.logits(kind, (WIDTH,), "float32") for kind in ("peaked", "flat")])
    median = rows[len(rows) // 2 if path else 0]

    def show(name, *found):
        cells = (f"{cost.instructions:,} ({cost.trips})" for cost in found)
        print(name, *cells, sep=" | ", flush=True)

    print("Instructions (trips) | median row | its worst key | flattest row | worst row")
    with emulated() as log:
        for op, setting in SETTINGS:
            by_key = costs(log, op, [median] * (31 if op == "sample" else 1), **setting)
            [flattest] = costs(log, op, rows[-1:], **setting)
            worst = max(flattest, costs(log, op, rows, **setting)[-1])
            show(f"{op} {label(**setting)}", by_key[len(by_key) // 2], by_key[-1], flattest, worst)
        for setting in DEAREST:
            hard = list(hard_rows(WIDTH).values())
            show(f"sample {setting}, on the hardest row", costs(log, "sample", hard, **setting)[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
