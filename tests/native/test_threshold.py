"""The native search, on rows that mislead the sample behind its threshold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import sampling
from tests.util import make_mesh, wide

WIDTH = 25_000
STRIDE = 127  # Of that sample.
TOLERANCE = 1e-5  # Of mass.
ROWS = 64


def random_case(seed, dtype):
    """Rows whose sampled tokens are the best, the worst or banned, with and without ties."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, WIDTH)) * rng.choice([0.01, 1, 4], (ROWS, 1))
    x = np.where(rng.random((ROWS, 1)) < 0.3, x.round(), x)
    x[:, STRIDE - 1 :: STRIDE] += rng.choice([0, 0, 20, -20, -np.inf], (ROWS, 1))
    x[:, 2:][rng.random((ROWS, WIDTH - 2)) < rng.choice([0, 0, 0.8, 0.999], (ROWS, 1))] = -np.inf
    ks = [0, 49, 50, 257, 1000, 5000, WIDTH - 1]
    settings = {
        "temperature": np.float32(rng.choice([0.5, 1, 10], ROWS)),
        "top_k": np.int32(rng.choice(ks, ROWS)),
        "top_p": np.float32(rng.choice([1, 0.99, 0.5, 0.05], ROWS)),
        "min_p": np.float32(rng.choice([0, 0, 1e-4, 0.1], ROWS)),
    }
    return x.astype(jnp.dtype(dtype)), settings


def step(x, settings, **order):
    key = jax.random.key(0)
    return jaxdecode.next_token(key, x, max_kept=1, **settings, **order, implementation="native")


@pytest.mark.native
class ThresholdTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("usual", "float32", {}),
        ("min_p_first", "bfloat16", {"min_p_first": True}),
        ("top_p_first", "float16", {"top_p_first": True}),
    )
    @pytest.mark.ci("min_p_first", "top_p_first")
    def test_survivors(self, dtype, order):
        for seed in range(4):
            x, settings = random_case(seed, dtype)
            filtered = jaxdecode.filter_logits(x, **settings, **order, implementation="native")
            kept, drawn = np.asarray(filtered) > -np.inf, step(x, settings, **order)
            np.testing.assert_array_equal(drawn.kept_count, kept.sum(1))
            for i, (row, token) in enumerate(zip(wide(x), drawn.token.tolist(), strict=True)):
                own = {name: values[i].item() for name, values in settings.items()} | order
                least, most = (sampling.survivors(row, **own, slack=s * TOLERANCE) for s in (-1, 1))
                self.assertTrue((least <= kept[i]).all() and (kept[i] <= most).all(), (seed, i))
                scaled = (row - row.max()) / own["temperature"]
                logprob = scaled[token] - np.log(np.exp(scaled[kept[i]]).sum())
                self.assertTrue(kept[i, token])
                self.assertAlmostEqual(float(drawn.logprob[i]), logprob, delta=1e-4)

    def test_x64_and_rows_split_over_devices(self):
        x, settings = random_case(0, "float32")
        expected = step(x, settings)
        with jax.enable_x64(True), jax.set_mesh(make_mesh((2,), ("rows",))):
            got = step(jax.device_put(x, jax.P("rows")), settings)
        np.testing.assert_array_equal(got.token, expected.token)
        np.testing.assert_array_equal(got.kept_count, expected.kept_count)


if __name__ == "__main__":
    absltest.main()
