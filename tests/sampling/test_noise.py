"""The random numbers that every implementation shares."""

from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.sampling import noise


class NoiseTest(parameterized.TestCase):
    def test_threefry_is_jaxs(self):
        key, x, y = jax.random.bits(jax.random.key(0), (3, 2))
        expected = jax.extend.random.threefry2x32_p.bind(*key, x, y)
        np.testing.assert_array_equal(noise.threefry(tuple(key), x, y), expected)

    def test_exponential_is_accurate_down_to_64_bits(self):
        bits = np.unique(np.geomspace(1, 2.0**63.9, 2000).astype(np.uint64))
        got = noise.exponential(
            *(jnp.asarray(part.astype(np.uint32)) for part in (bits >> 32, bits))
        )
        np.testing.assert_allclose(got, -np.log1p(-(bits + 0.5) / 2.0**64), rtol=3e-6)

    @parameterized.parameters(0, 2**32 - 1)
    def test_extreme_bits_never_pick_a_banned_token(self, word):
        def constant(key, x, y):
            return (jnp.full_like(x, word),) * 2

        self.addCleanup(jax.clear_caches)
        jax.clear_caches()
        with mock.patch.object(noise, "threefry", constant):
            got = jaxdecode.sample(jax.random.key(0), [[0, -np.inf, -100]] * 2, top_k=[0, 2])
        np.testing.assert_array_equal(got, 0)


if __name__ == "__main__":
    absltest.main()
