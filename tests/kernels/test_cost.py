"""No setting is slow in the kernel. Unlike times, instruction counts are exact enough to test."""

import pytest
from absl.testing import parameterized

from jaxdecode.bench import compiled, inputs
from tests.hard_rows import hard_rows
from tests.ptx.costs import DEAREST, WIDTH, costs
from tests.ptx.launch import emulated

pytestmark = [pytest.mark.kernel, pytest.mark.compiler]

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

    @parameterized.parameters([(setting,) for setting in DEAREST])
    def test_worst(self, setting):
        rows = [hard_rows(WIDTH)[name] for name in ("all ties", "dense ties", "late")]
        self.assertLessEqual(costs(self.log, "sample", rows, **setting)[-1].instructions, 70_000)
