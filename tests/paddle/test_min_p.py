import jax
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_array_equal

from jaxdecode import paddle
from tests.util import each_implementation


class MinPSamplingTest(parameterized.TestCase):
    @each_implementation
    @pytest.mark.ci("interpret")
    def test_example(self, implementation):
        weights = np.exp([10, 8, *np.linspace(2, 0, 998)])
        probs = np.tile(weights / weights.sum(), (3, 1)).astype(np.float32)
        kept = {0.0: 1000, 0.1: 2, 0.3: 1, 0.5: 1, 0.9: 1}
        for min_p in ([0.1, 0.0, 0.9], [[0.1], [0.0], [0.3]], [0.5]):
            got = paddle.min_p_sampling(probs, min_p, implementation=implementation)
            counts = np.array([kept[p] for p in np.ravel(min_p)])
            assert_array_equal(got, np.where(np.arange(1000) < counts[:, None], probs, 0))

    def test_jit_and_vmap(self):
        probs, min_p = np.array([[[0.5, 0.25]], [[0.25, 0.5]]]), np.array([[0.6], [0.5]])
        got = jax.jit(jax.vmap(paddle.min_p_sampling))(probs, min_p)
        assert_array_equal(got, [[[0.5, 0]], [[0.25, 0.5]]])

    def test_min_p_out_of_range(self):
        with self.assertRaisesRegex(ValueError, "min_p_sampling: min_p must be from 0 to 1"):
            paddle.min_p_sampling([[0.5, 0.5]], [1.5])
