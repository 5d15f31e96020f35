import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import selection as oracle
from tests.util import awkward_logits, each_implementation, grid, wide


class TopKTest(parameterized.TestCase):
    def assert_matches(self, x, k, implementation):
        values, indices = jaxdecode.top_k(x, k, implementation=implementation)
        expected = oracle.top_k(x, k)
        self.assertEqual((values.dtype, indices.dtype), (x.dtype, jnp.int32))
        np.testing.assert_array_equal(indices, expected[1])
        np.testing.assert_array_equal(wide(values), wide(expected[0]))

    @grid(interpreted=(1, 129, 50257, 262144))
    @pytest.mark.ci("interpret")
    @pytest.mark.full("129_float16_interpret")
    def test_any_width(self, implementation, width, dtype):
        self.assert_matches(awkward_logits(0, 3, width, dtype), min(width, 9), implementation)

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_a_row_that_the_kernel_lists_in_parts(self, implementation):
        # Winners lie all along the row, so some are where its two parts overlap.
        x = np.zeros((1, 600_001), np.float32)
        x[0, ::4096] = np.random.default_rng(0).permutation(147) + 1
        x[0, -1] = 1000
        self.assert_matches(x, 148, implementation)

    @each_implementation
    @pytest.mark.quick
    def test_special_values(self, implementation):
        x = np.full((5, 1000), -np.inf, np.float32)
        x[0] = 2.5  # More ties than a shortlist holds.
        x[1, [3, 200, 999]] = np.array([0xFFC00000, 0x7F800000, 0x7FC00001], np.uint32).view("f4")
        x[2, [1, 5, 130, 131, 900]] = -0.0, 0.0, 1e-42, -1e-42, -0.0
        x[3] = np.arange(1000)
        self.assert_matches(x, 5, implementation)

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_longest_list(self, implementation):
        self.assert_matches(awkward_logits(1, 2, 40000, jnp.bfloat16)[1:], 1024, implementation)

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    @np.errstate(invalid="ignore")  # Signalling NaNs.
    def test_random_bit_patterns(self, implementation):
        bits = np.random.default_rng(2).integers(2**32, size=(40, 700), dtype=np.uint32)
        for k in (3, 700):
            self.assert_matches(bits.view(np.float32), k, implementation)

    def test_gradient_reaches_the_chosen_entries(self):
        x = jnp.array([1.0, 5.0, -jnp.inf, 5.0])
        gradient = jax.grad(lambda x: jaxdecode.top_k(x, 3).values @ jnp.array([1.0, 2.0, 3.0]))(x)
        np.testing.assert_array_equal(gradient, [3, 1, 0, 2])

    def test_nothing_to_select(self):
        self.assertEqual(jaxdecode.top_k(np.ones((2, 4)), 0).indices.shape, (2, 0))
        self.assertEqual(jaxdecode.top_k(np.ones((0, 4)), 2).indices.shape, (0, 2))


if __name__ == "__main__":
    absltest.main()
