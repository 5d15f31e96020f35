import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.util import each_implementation, grid, wide


def table(tokens, width, dtype=np.float32):
    return np.random.default_rng(0).normal(size=(tokens, width)).astype(dtype)


class RebuildPaddingTest(parameterized.TestCase):
    @grid()
    @pytest.mark.quick("xla")
    @pytest.mark.full("151936_float16_interpret", "1000_float32_interpret")
    @pytest.mark.usual("1000_float32_xla", "151936_float16_xla", "262144_float32_xla")
    def test_any_width(self, implementation, width, dtype):
        packed = table(6, width, dtype)
        got = jaxdecode.rebuild_padding(packed, [2, 0, 3], implementation=implementation)
        self.assertEqual(got.dtype, dtype)
        np.testing.assert_array_equal(wide(got), wide([packed[1], np.zeros(width), packed[4]]))

    @each_implementation
    @pytest.mark.quick("xla")
    def test_more_sequences_than_threads(self, implementation):
        lengths = np.random.default_rng(1).integers(3, size=150)
        packed = table(lengths.sum(), 128)
        got = jaxdecode.rebuild_padding(packed, lengths, implementation=implementation)
        expected = packed[lengths.cumsum() - 1] * (lengths > 0)[:, None]
        np.testing.assert_array_equal(got, expected)

    @each_implementation
    @pytest.mark.quick("xla")
    def test_idle_and_bad_slots(self, implementation):
        packed = np.arange(1.0, 5.0)[:, None]

        def rebuild(*lengths):
            lengths = jnp.array(lengths)
            return jaxdecode.rebuild_padding(packed, lengths, implementation=implementation)[:, 0]

        np.testing.assert_array_equal(rebuild(0, 0, 0, 0), [0, 0, 0, 0])
        np.testing.assert_array_equal(rebuild(1, -5, 2, 2), [1, np.nan, 3, np.nan])
        # These would add up to 1 if the sum wrapped.
        np.testing.assert_array_equal(
            rebuild(2**31 - 1, 2**31 - 1, 0, 3), [np.nan, np.nan, 0, np.nan]
        )

    def test_lengths_whose_sum_overflows(self):
        got = jaxdecode.rebuild_padding(np.ones((70000, 1)), jnp.full(70000, 70000))
        self.assertEqual(got[0, 0], 1)
        self.assertTrue(np.isnan(got[1:]).all())

    def test_empty_operands(self):
        np.testing.assert_array_equal(jaxdecode.rebuild_padding(np.ones((0, 2)), [0]), [[0, 0]])
        self.assertEqual(jaxdecode.rebuild_padding(np.ones((3, 2)), []).shape, (0, 2))

    def test_gradient(self):
        gradient = jax.grad(lambda x: jaxdecode.rebuild_padding(x, [2, 0, 1]).sum())
        np.testing.assert_array_equal(gradient(jnp.ones((4, 1)))[:, 0], [0, 1, 1, 0])


class PackingTest(parameterized.TestCase):
    @each_implementation
    @pytest.mark.quick("xla")
    def test_round_trip(self, implementation):
        lengths = np.array([3, 0, 4, 1])
        used = np.arange(4) < lengths[:, None]
        for padded in (
            table(16, 258, jnp.bfloat16).reshape(4, 4, 2, 129),
            np.arange(16).reshape(4, 4),
        ):
            got = jaxdecode.remove_padding(
                padded, lengths, capacity=9, implementation=implementation
            )
            np.testing.assert_array_equal(wide(got.values[:8]), wide(padded[used]))
            np.testing.assert_array_equal(wide(got.values[8]), 0)
            np.testing.assert_array_equal(got.cu_seqlens, [0, 3, 3, 7, 8])
            np.testing.assert_array_equal(got.slots, [0, 0, 0, 2, 2, 2, 2, 3, -1])
            np.testing.assert_array_equal(got.positions, [0, 1, 2, 0, 1, 2, 3, 0, 0])
            self.assertTrue(got.ok)
            back = jaxdecode.restore_padding(
                got.values, lengths, max_len=4, implementation=implementation
            )
            padded[~used] = 0
            np.testing.assert_array_equal(wide(back), wide(padded))

    def test_random_lengths(self):
        rng = np.random.default_rng(2)
        padded = rng.normal(size=(7, 5)).astype(np.float32)
        for lengths in rng.integers(6, size=(30, 7)):
            got = jaxdecode.remove_padding(padded, lengths, capacity=18)
            expected = padded[np.arange(5) < lengths[:, None]]
            self.assertEqual(got.ok, expected.size <= 18)
            np.testing.assert_array_equal(got.values, np.pad(expected, (0, 18))[:18])

    def test_bad_lengths_spoil_their_own_sequence(self):
        got = jaxdecode.remove_padding([[1, 2], [3, 4], [5, 6]], jnp.array([3, -1, 1]))
        self.assertEqual((got.values.tolist(), bool(got.ok)), ([5, 0, 0, 0, 0, 0], False))
        back = jaxdecode.restore_padding(np.arange(1.0, 6.0), jnp.array([3, -1, 1, 2]), max_len=2)
        np.testing.assert_array_equal(back, [[np.nan] * 2, [np.nan] * 2, [4, 0], [np.nan] * 2])

    def test_masks_and_gradients(self):
        mask = jaxdecode.remove_padding([[True, False], [True, True]], [2, 1]).values
        self.assertEqual(mask.tolist(), [True, False, True, False])
        gradient = jax.grad(lambda x: jaxdecode.remove_padding(x, [2, 1]).values.sum())
        np.testing.assert_array_equal(gradient(jnp.ones((2, 2))), [[1, 1], [1, 0]])


if __name__ == "__main__":
    absltest.main()
