"""The native paths for short rows, on both sides of each width at which the path changes."""

import functools

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from tests.oracles import sampling, selection
from tests.util import DTYPES, awkward_logits, wide

pytestmark = pytest.mark.native

ROWS = 37  # Two blocks, and part of a third.
TOLERANCE = 1e-5  # Of mass.
each_width = parameterized.named_parameters(
    (f"width_{width}_", width, DTYPES[index % len(DTYPES)])
    for index, width in enumerate((2, 15, 16, 17, 64, 65, 128, 129, 2048, 2049))
)
some_in_ci = pytest.mark.ci("width_2_", "width_16_", "width_128_", "width_2048_", "width_2049_")


def random_settings(width):
    rng = np.random.default_rng(width)
    return {
        "temperature": np.float32(rng.choice([0, 0.5, 1, 10], ROWS)),
        "top_k": np.int32(rng.choice([0, 0, 0, 1, 2, width // 2, width - 1], ROWS)),
        "top_p": np.float32(rng.choice([1, 0.99, 0.55, 0.05], ROWS)),
        "min_p": np.float32(rng.choice([0, 0, 1e-4, 0.1], ROWS)),
    }


@jax.jit
def steps(keys, x, settings):
    return {
        "filtered": jaxdecode.next_token(keys, x, top_n=2, max_kept=x.shape[1], **settings),
        "tempered": jaxdecode.next_token(keys, x, temperature=settings["temperature"]),
        "entropy": jaxdecode.entropy(x, temperature=settings["temperature"]),
    }


@functools.partial(jax.jit, static_argnums=1)
def selections(x, ks, probs, min_p):
    return {
        "top_k": [jaxdecode.top_k(x, k) for k in ks],
        "greedy": jaxdecode.sample(jax.random.key(0), x, temperature=0),
        "min_p": jaxdecode.min_p_filter(probs, min_p),
        "beams": jaxdecode.beam_top_k(x[1:].reshape(-1, 3, x.shape[1]), [-2.5, 0.0, -1.0], 5),
    }


class ShortRowsTest(parameterized.TestCase):
    @each_width
    @some_in_ci
    def test_draws(self, width, dtype):
        x, settings = awkward_logits(width, ROWS, width, dtype), random_settings(width)
        keys = jax.random.split(jax.random.key(width), ROWS)
        got = jax.device_get(steps(keys, x, settings))
        for i, row in enumerate(wide(x)):
            own = {name: values[i].item() for name, values in settings.items()}
            step = jax.tree.map(lambda field, i=i: field[i], got["filtered"])
            kept = np.isin(np.arange(width), step.kept)
            least, most = (sampling.survivors(row, **own, slack=s * TOLERANCE) for s in (-1, 1))
            self.assertTrue((least <= kept).all() and (kept <= most).all() and kept[step.token], i)
            p = sampling.probabilities(np.where(kept, row, -np.inf), temperature=own["temperature"])
            self.assertAlmostEqual(step.logprob, np.log(p[step.token]), delta=1e-4)
            np.testing.assert_array_equal(step.top_tokens, step.kept[:2])
            p = sampling.probabilities(row, temperature=own["temperature"])
            token = got["tempered"].token[i]
            self.assertAlmostEqual(got["tempered"].logprob[i], np.log(p[token]), delta=1e-4)
            self.assertAlmostEqual(got["entropy"][i], -p[p > 0] @ np.log(p[p > 0]), delta=1e-4)

        for i in range(ROWS):  # Alone, a row has the bits that it has among others.
            alone, among = jax.tree.map(lambda a, i=i: a[i : i + 1], ((keys, x, settings), got))
            jax.tree.map(np.testing.assert_array_equal, steps(*alone), among)

    @each_width
    @some_in_ci
    def test_selections(self, width, dtype):
        x, min_p = awkward_logits(width, ROWS, width, dtype), random_settings(width)["min_p"]
        probs = np.exp(wide(x) - wide(x).max(1, keepdims=True)).astype(dtype)
        x[4, -1], x[8, 0], x[12], x[13] = np.nan, np.inf, -np.inf, 0
        # The search for a threshold changes after 10 and 85 tokens.
        ks = tuple(sorted({min(k, width) for k in (1, 10, 11, 85, 86, width)}))
        got = jax.device_get(selections(x, ks, probs, min_p))
        for k, (values, indices) in zip(ks, got["top_k"], strict=True):
            expected = selection.top_k(x, k)
            np.testing.assert_array_equal(wide(values), wide(expected[0]))
            np.testing.assert_array_equal(indices, expected[1])
        best = np.where(np.isfinite(wide(x).max(1)), wide(x).argmax(1), -1)
        np.testing.assert_array_equal(got["greedy"], best)
        np.testing.assert_array_equal(wide(got["min_p"]), selection.min_p_filter(probs, min_p))
        for i, beams in enumerate(x[1:].reshape(-1, 3, width)):
            scores, *places = selection.beam_top_k(beams, [-2.5, 0.0, -1.0], 5)
            np.testing.assert_allclose(got["beams"].scores[i], scores, atol=2e-5)
            np.testing.assert_array_equal([part[i] for part in got["beams"][1:]], places)


if __name__ == "__main__":
    absltest.main()
