import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_array_equal

from jaxdecode import paddle
from tests.util import each_implementation


class RebuildPaddingTest(parameterized.TestCase):
    packed = np.random.default_rng(0).normal(size=(13, 129)).astype(np.float16)

    @each_implementation
    @pytest.mark.full("interpret")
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

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_speculative_batches(self, implementation):
        """Built forwards, from each slot's tokens, where the op works back from the offsets."""
        rng, longest = np.random.default_rng(0), 5
        for _ in range(6):
            # Idle, a prefill, a later chunk of a prefill, and two decodes with drafts.
            kinds = rng.permutation(
                [(0, 0, 0), (3, 0, 3), (2, 9, 2), (2, 8, 0), (3, 1, 0)]
            ).tolist()
            counts, decoder, encoder = np.transpose(kinds)
            starts = np.cumsum(counts) - counts
            rows, positions = [], []
            for slot, (count, _, prefill) in enumerate(kinds):
                own = list(range(starts[slot], starts[slot] + count))
                own = own[-1:] if prefill else own
                rows += own
                positions += range(slot * longest, slot * longest + len(own))
            got = paddle.rebuild_padding_v2(
                self.packed,
                np.arange(len(kinds)) * longest - starts,
                decoder,
                encoder,
                (np.array(positions) - np.arange(len(rows)))[:, None],
                longest,
                implementation=implementation,
            )
            assert_array_equal(got, self.packed[rows])

    def test_every_way_to_pass_the_last_arguments(self):
        rebuild = functools.partial(
            paddle.rebuild_padding_v2, self.packed, [0, 2, 5], [0, 8, 3], [3, 0, 0]
        )
        shifts = [0, 4, 4, 7]
        for got in (
            rebuild(shifts, 5),
            rebuild(shifts, max_input_length=5),
            rebuild(5, output_padding_offset=shifts),
            rebuild(output_padding_offset=shifts, max_input_length=5),
            jax.jit(jax.vmap(rebuild))(np.array([shifts]), np.array([5]))[0],
        ):
            assert_array_equal(got, self.packed[2:6])
        for got in (rebuild(5), rebuild(max_input_length=5), rebuild(None, 5)):
            assert_array_equal(got, self.packed[[2, 3, 5]])
        with self.assertRaisesRegex(TypeError, "rebuild_padding_v2: output_padding_offset must be"):
            rebuild([0.5], 5)

    def test_a_bad_offset_spoils_only_its_own_row(self):
        # Good, in an idle slot, before the batch, past it, past the input, overflowing, and good.
        shifts = [1, 9, -3, 27, 25, 2**31 - 1, 14]
        got = paddle.rebuild_padding_v2(self.packed, [0, 6, 16], [1, 0, 1], [0, 0, 0], shifts, 10)
        nan = np.full(129, np.nan)
        assert_array_equal(got, [self.packed[1], np.zeros(129), *[nan] * 4, self.packed[4]])
        assert_array_equal(paddle.rebuild_padding_v2(self.packed, [], [], [], [0], 10), [nan])
        self.assertEqual(
            paddle.rebuild_padding_v2(self.packed, [0], [1], [0], [], 9).shape, (0, 129)
        )
