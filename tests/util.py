"""What every test file shares."""

import json
from pathlib import Path

import jax
from absl.testing import parameterized

DATA = Path(__file__).parent / "data"
IMPLEMENTATIONS = ("xla", "pallas" if jax.default_backend() == "gpu" else "interpret")

# Runs `test(self, implementation)` once on XLA and once on the kernels.
each_implementation = parameterized.named_parameters([(name, name) for name in IMPLEMENTATIONS])


def load_json(name):
    return json.loads((DATA / name).read_text())
