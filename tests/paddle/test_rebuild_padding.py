import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from numpy.testing import assert_array_equal

from jaxdecode import paddle
from tests.util import each_implementation


class RebuildPaddingTest(parameterized.TestCase):
    packed = np.random.default_rng(0).normal(size=(13, 129)).astype(np.float16)

    @each_implementation
    def test_example_and_every_kind_of_slot(self, implementation):
        rebuild = functools.partial(
            paddle.rebuild_padding_v2, self.packed, implementation=implementation
        )
        got = rebuild([0, 6, 13], [0, 0, 0], [4, 3, 6], 10)
        self.assertEqual(np.asarray(got).tobytes(), self.packed[[3, 6, 12]].tobytes())

        columns = np.array([[0, 6, 16], [5, 0, 0], [4, 0, 2]], np.int64)[..., None]
        assert_array_equal(rebuild(*columns, 10), [self.packed[0], np.zeros(129), self.packed[5]])
        assert_array_equal(rebuild([0, 10, 20], [0, 0, 0], [0, 0, 0], 10), np.zeros((3, 129)))

    def test_a_row_outside_the_input_is_nan(self):
        got = paddle.rebuild_padding_v2(self.packed, [0, 11, 13], [0, 0, 0], [4, 3, 7], 10)
        assert_array_equal(got, [self.packed[3], [np.nan] * 129, [np.nan] * 129])

    def test_jit_vmap_and_grad(self):
        def total(packed, encoder):
            return paddle.rebuild_padding_v2(packed, [0, 2], [0, 0], encoder, 4).sum()

        encoder = np.array([[2, 1], [1, 0]])
        grads = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(jnp.ones((3, 1)), encoder)
        assert_array_equal(grads[..., 0], [[0, 1, 1], [1, 0, 0]])
