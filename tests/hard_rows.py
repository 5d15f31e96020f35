"""Rows of logits that send a selection down each of its paths."""

import numpy as np

from jaxdecode.bench import inputs


def hard_rows(width):
    """By name, in float32."""
    rng, ids = np.random.default_rng(width), np.arange(width)

    def normal():
        return rng.normal(size=width)

    spread, faint = (ids % 4096 < 128) | (ids % 128 == 5) | (ids > width - 900), rng.random(width)
    rows = {
        **{kind: inputs.logits(kind, (width,), "float32") for kind in inputs.KINDS},
        "all ties": np.full(width, -1.5),
        "best in one group": normal() + 9 * (ids // 128 == width // 256),
        "one in each group": normal() + 9 * (ids % 128 == 5),
        "rising": np.linspace(-8, 8, width),  # Every token beats all that were listed before it.
        "around zero": normal(),  # Where floats are densest.
        "few values": np.round(normal()),
        "every scale": normal() * 10.0 ** rng.integers(-44, 1, width),
        "nearly equal": 5 + 1e-4 * normal(),
        "mostly banned": np.where(rng.random(width) < 0.99, -np.inf, normal()),
        # Its heavy groups come last, so that a list overflows only at the end of the sweep.
        "late": np.where(ids > width - 9000, 0.1, -1) * abs(normal()) + (ids % 128 == 5),
        # Top-k and then top-p each overflow the list, on ties that fill whole words of every slab.
        "dense ties": np.where(spread, -0.5, np.where(faint < 0.04, -3 - 20 * faint, -8)),
        "both zeros": np.where(rng.random(width) < 0.5, 0.0, -0.0),
        "falling": np.linspace(8, -8, width),
    }
    rows["dense ties"][0] = 1
    rows["mostly banned"][-1] = 0
    return {name: np.float32(row) for name, row in rows.items()}
