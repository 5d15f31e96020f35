import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import selection as oracle
from tests.util import awkward_logits, each_implementation, grid, wide


class MinPTest(parameterized.TestCase):
    @grid()
    @pytest.mark.full("interpret")
    @pytest.mark.ci("1_bfloat16_interpret", "129_float16_interpret", "262144_float32_interpret")
    def test_any_width(self, implementation, width, dtype):
        logits = awkward_logits(0, 3, width)
        probs = np.exp(logits - logits.max(-1, keepdims=True)).astype(dtype)
        min_p = np.array([0.01, 1.0, 0.0])
        got = jaxdecode.min_p_filter(probs, min_p, implementation=implementation)
        self.assertEqual(got.dtype, dtype)
        np.testing.assert_array_equal(wide(got), oracle.min_p_filter(probs, min_p))

    @each_implementation
    @pytest.mark.quick
    def test_is_inclusive_and_spoils_only_bad_rows(self, implementation):
        probs = np.tile(np.float32([0.5, 0.25, 0.125]), (6, 1))
        probs[1, 2], probs[2, 0], probs[5] = np.nan, np.inf, 0
        min_p = jnp.array([0.5, 0.5, 0.5, 1.5, jnp.nan, 0.5])
        got = jaxdecode.min_p_filter(probs, min_p, implementation=implementation)
        np.testing.assert_array_equal(got, [[0.5, 0.25, 0]] + [[np.nan] * 3] * 4 + [[0, 0, 0]])

    def test_gradient_passes_through_what_is_kept(self):
        probs = jnp.array([[0.6, 0.4, 0.1, 0.0]] * 2)
        gradient = jax.grad(lambda p: jaxdecode.min_p_filter(p, [0.5, 0.0]).sum())(probs)
        np.testing.assert_array_equal(gradient, [[1, 1, 0, 0], [1, 1, 1, 1]])


if __name__ == "__main__":
    absltest.main()
