"""XLA ranks floats, and must still order the values that floats do not."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import selection
from tests.util import wide

WIDTH = 4100  # With 17 groups or more, the candidates are too many to sort.


class SelectorTest(parameterized.TestCase):
    @parameterized.parameters(17, 300, WIDTH)
    @np.errstate(invalid="ignore")  # Signalling NaNs.
    def test_values_that_floats_do_not_order(self, k):
        """Each row mixes a few kinds, so that the k-th entry falls among each kind in turn."""
        rng = np.random.default_rng(k)
        fraction = rng.integers(1, 2**23, (48, WIDTH), dtype=np.uint32)
        sign = rng.integers(2, size=fraction.shape, dtype=np.uint32) << 31
        inf, one = np.uint32(0x7F800000), np.uint32(0x3F800000)
        kinds = [sign | inf | fraction, sign | inf, sign | fraction, sign, sign | one | fraction]
        shares = rng.dirichlet([0.15] * len(kinds), len(fraction))
        which = np.stack([rng.choice(len(kinds), WIDTH, p=row) for row in shares])
        x = np.choose(which, kinds).view(np.float32)
        got = jaxdecode.top_k(x, k, implementation="xla")
        values, indices = selection.top_k(x, k)
        np.testing.assert_array_equal(got.indices, indices)
        np.testing.assert_array_equal(wide(got.values), wide(values))

    def test_top_k_is_given_no_nan_and_no_negative_zero(self):
        seen = []

        def spy(x, k, real=jax.lax.top_k):
            if jnp.issubdtype(x.dtype, jnp.floating):
                jax.debug.callback(lambda x: seen.append(np.asarray(x).ravel()), x)
            return real(x, k)

        x = np.full((4, WIDTH + 1), -0.0, np.float32)  # A shape of its own, to be traced afresh.
        x[1, 7], x[2, 9], x[3, 1:] = np.nan, -np.nan, -np.inf
        with mock.patch.object(jax.lax, "top_k", spy):
            jaxdecode.top_k(x, 20, implementation="xla")
            jaxdecode.beam_top_k(x[None], np.zeros(4), 3, normalize=False, implementation="xla")
            jaxdecode.sample(jax.random.key(0), x, top_k=5, implementation="xla")
            jax.effects_barrier()
        values = np.concatenate(seen)
        self.assertFalse((np.isnan(values) | ((values == 0) & np.signbit(values))).any())


if __name__ == "__main__":
    absltest.main()
