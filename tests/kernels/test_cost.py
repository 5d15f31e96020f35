"""No setting is slow in the kernel. Unlike times, instruction counts are exact enough to test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode.bench import compiled, inputs
from tests.hard_rows import hard_rows
from tests.ptx.costs import DEAREST, WIDTH, costs
from tests.ptx.launch import emulated

pytestmark = [pytest.mark.kernel, pytest.mark.compiler, pytest.mark.ci]

ROWS = 3  # One shape, so that the kernels compile once.


class CostTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        if reason := compiled.unavailable():
            pytest.skip(reason)
        cls.log = cls.enterClassContext(emulated())

    @parameterized.parameters(
        ("sample", "peaked", {"temperature": 0}, 1000, 3),
        ("sample", "peaked", {}, 2300, 4),
        ("sample", "peaked", {"min_p": 0.05}, 2300, 5),
        ("sample", "peaked", {"top_p": 0.9}, 2300, 6),
        ("sample", "peaked", {"top_k": 50, "top_p": 0.9}, 3000, 8),
        ("sample", "peaked", {"top_k": 512, "top_p": 0.95}, 8000, 18),
        ("sample", "peaked", {"top_k": 1000, "top_p": 0.9}, 10000, 24),
        ("logprobs", "peaked", {"top_p": 0.9}, 3000, 8),
        ("logprobs", "flat", {"top_p": 0.95}, 18000, 55),
    )
    def test_median(self, op, kind, setting, instructions, trips):
        median = costs(self.log, op, inputs.logits(kind, (ROWS, WIDTH), "float32"), **setting)[1]
        self.assertLessEqual(median.instructions, instructions)
        self.assertBetween(median.trips, 1, trips)

    def test_a_row_of_padding_is_not_swept_to_its_end(self):
        zeros = np.zeros((ROWS, WIDTH))
        self.assertLess(
            costs(self.log, "sample", zeros, top_k=50, top_p=0.9)[-1].instructions, 4000
        )

    def test_a_python_top_k_keeps_greedy_rows_cheap(self):
        logits, temperature = jnp.zeros((2, 8192)), np.float32([0, 1])
        options = {"temperature": temperature, "top_k": 50, "implementation": "interpret"}
        jaxdecode.sample(jax.random.key(0), logits, **options).block_until_ready()
        greedy, sampled = self.log[-1][1]
        self.assertLess(4 * greedy.instructions, sampled.instructions)

    @parameterized.parameters([(setting,) for setting in DEAREST])
    def test_worst(self, setting):
        rows = [hard_rows(WIDTH)[name] for name in ("all ties", "dense ties", "late")]
        self.assertLessEqual(costs(self.log, "sample", rows, **setting)[-1].instructions, 70_000)
