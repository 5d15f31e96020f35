"""The public signatures, which must spell the settings out, agree with their declaration."""

import inspect

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.core.settings import ORDER_FLAGS, PENALTIES, SAMPLING
from jaxdecode.sampling.settings import SamplingKeywords

pytestmark = pytest.mark.quick

FLAGS = dict.fromkeys(ORDER_FLAGS, False)


def off(ranges):
    return {name: limits.off for name, limits in ranges.items()}


class SettingsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("sample", jaxdecode.sample, off(SAMPLING) | FLAGS),
        ("apply_penalties", jaxdecode.apply_penalties, off(PENALTIES)),
        ("generate", jaxdecode.generate, dict.fromkeys(PENALTIES)),
        ("Request", jaxdecode.Request, off(SAMPLING | PENALTIES)),
        ("Batcher", jaxdecode.Batcher, FLAGS),
    )
    def test_every_setting_is_a_keyword_that_is_off_by_default(self, function, expected):
        parameters = inspect.signature(function).parameters
        self.assertEqual({name: parameters[name].default for name in expected}, expected)

    def test_type_checkers_know_every_setting(self):
        self.assertCountEqual(SamplingKeywords.__annotations__, [*SAMPLING, *ORDER_FLAGS])

    def test_a_penalty_that_is_off_adds_no_work(self):
        def scatters(width, **penalties):
            program = jax.jit(lambda *args: jaxdecode.apply_penalties(*args, **penalties))
            return program.lower(np.zeros(width), [1], [2]).as_text().count('"stablehlo.scatter"')

        penalties = {"repetition": 1, "presence": 0.0}, {"presence": 1}, {"repetition": 2}
        # Two ids are a short history in the wider row, and a long one in the other.
        self.assertEqual([scatters(99, **p) for p in penalties], [0, 3, 1])
        self.assertEqual([scatters(9, **p) for p in penalties], [0, 1, 2])


if __name__ == "__main__":
    absltest.main()
