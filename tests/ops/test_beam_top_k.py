from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.ops.beam_top_k import best_continuations
from tests.oracles import selection as oracle
from tests.util import awkward_logits, each_implementation, grid


def random_masks(rng, shape):
    """Each beam allows none, a few, half or all of its tokens. Returns them, and their words."""
    allowed = rng.random(shape) < rng.choice([0, 0.01, 0.01, 0.5, 1], (*shape[:-1], 1))
    padded = np.pad(allowed, ((0, 0), (0, 0), (0, -shape[-1] % 32)))
    return allowed, np.packbits(padded, axis=-1, bitorder="little").view(np.uint32)


def masked_beams(logits, scores, words, k, implementation):
    backend = Backend.resolve(Checks("test"), implementation)
    return best_continuations(logits, scores, words, k=k, normalize=True, backend=backend)


class BeamTopKTest(parameterized.TestCase):
    def assert_matches(self, logits, scores, k, implementation, normalize=True):
        got = jaxdecode.beam_top_k(
            logits, scores, k, normalize=normalize, implementation=implementation
        )
        for i in range(len(logits)):
            expected = oracle.beam_top_k(logits[i], scores[i], k, normalize)
            np.testing.assert_allclose(got.scores[i], expected[0], atol=2e-5)
            np.testing.assert_array_equal((got.parents[i], got.tokens[i]), expected[1:])

    @grid(interpreted=(1, 151936))
    @pytest.mark.ci("interpret", "262144_float32_xla")
    @pytest.mark.full("1000_float32_xla", "50257_bfloat16_xla")
    def test_any_width(self, implementation, width, dtype):
        logits = awkward_logits(3, 3, width, dtype)[None]
        self.assert_matches(logits, [[-3.5, 0.25, -1.0]], 12, implementation)

    @each_implementation
    @pytest.mark.quick("native", "xla")
    def test_dead_bad_and_tied_beams(self, implementation):
        logits = awkward_logits(4, 16, 300).reshape(8, 2, 300)
        scores = np.zeros((8, 2), np.float32)
        logits[0, 0], scores[0, 0] = np.nan, -np.inf  # A dead beam's logits do not matter.
        logits[1, 1] = -np.inf
        logits[2, 1, 299] = np.nan
        logits[3, 0, 7] = np.inf
        scores[4, 1] = np.nan
        logits[5] = 1.0
        logits[6, :, 2:] = -np.inf  # Four candidates for six places.
        scores[7] = -np.inf
        self.assert_matches(logits, scores, 6, implementation)

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_a_bitmask_bans_after_the_log_softmax(self, implementation):
        for beams in (1, 5):
            rng = np.random.default_rng(beams)
            logits = awkward_logits(8, 4 * beams, 1001).reshape(4, beams, 1001)
            allowed, words = random_masks(rng, logits.shape)
            logits[3, 0, 7], scores = np.nan, -rng.random((4, beams), np.float32)
            got = masked_beams(logits, scores, words, 20, implementation)
            for i in range(len(logits)):
                expected = oracle.beam_top_k(logits[i], scores[i], 20, allowed=allowed[i])
                np.testing.assert_allclose(got.scores[i], expected[0], atol=2e-5)
                np.testing.assert_array_equal((got.parents[i], got.tokens[i]), expected[1:])

    @each_implementation
    @pytest.mark.ci("interpret")
    def test_without_normalizing(self, implementation):
        logits = awkward_logits(5, 6, 257).reshape(2, 3, 257)
        logits[1, 2, 256] = np.nan
        self.assert_matches(logits, [[-20.0, 9.0, 0.0]] * 2, 7, implementation, normalize=False)

    @each_implementation
    @pytest.mark.ci("interpret", "xla")
    def test_enough_short_beams_for_the_kernels_to_store_their_scores(self, implementation):
        rng, logits = np.random.default_rng(9), awkward_logits(9, 4 * 32, 40).reshape(4, 32, 40)
        (allowed, words), scores = random_masks(rng, logits.shape), -rng.random((4, 32), np.float32)
        logits[0, 0], scores[0, 0], logits[0, 1] = np.nan, -np.inf, -np.inf
        logits[1, 31, 39], scores[2, 1:], logits[3], scores[3] = np.nan, -np.inf, 1.0, 0.0
        self.assert_matches(logits, scores, 50, implementation, normalize=False)
        got = masked_beams(logits, scores, words, 50, implementation)
        for i in range(len(logits)):
            expected = oracle.beam_top_k(logits[i], scores[i], 50, allowed=allowed[i])
            np.testing.assert_allclose(got.scores[i], expected[0], atol=2e-5)
            np.testing.assert_array_equal((got.parents[i], got.tokens[i]), expected[1:])

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    def test_many_beams_of_few_tokens(self, implementation):
        rng = np.random.default_rng(7)
        logits = np.float32(rng.integers(-9, 9, (3, 512, 256)))
        falling = -np.float32(np.arange(512) // 8)
        scores = np.stack([falling, falling[::-1], rng.permutation(falling)])
        self.assert_matches(logits, scores, 1024, implementation, normalize=False)

    @parameterized.named_parameters(("xla", "xla"), ("native", "native"))
    def test_large_logits_lose_no_precision(self, implementation):
        logits = np.array([[[1e5, 1e5 - 1], [-1e5, -1e5 - 2]]], np.float32)
        self.assert_matches(logits, [[0.0, -0.1]], 4, implementation)

    @pytest.mark.native
    def test_a_request_that_is_split_among_threads(self):
        logits = awkward_logits(10, 12, 90_000).reshape(2, 6, -1)
        scores = np.float32([[-1, 0, -np.inf, -1, 0, -3]] * 2)
        logits[:, 3:5] = logits[:, :2]  # Ties across the parts.
        with mock.patch("os.cpu_count", return_value=4):
            self.assert_matches(logits, scores, 9, "native")
            logits[0, 5, 7], logits[1, :, 1:] = np.nan, -np.inf  # Bad, and too few candidates.
            self.assert_matches(logits, scores, 9, "native")

    def test_gradient_is_that_of_log_softmax(self):
        logits, scores = jnp.asarray(awkward_logits(6, 3, 50)), jnp.array([-9.0, 0.0, -1.0])
        weights = jnp.arange(1.0, 9.0)

        def stock(logits, scores):
            table = jax.nn.log_softmax(logits) + scores[:, None]
            return jax.lax.top_k(table.ravel(), 8)[0] @ weights

        got = jax.grad(lambda *a: jaxdecode.beam_top_k(*a, 8).scores @ weights, (0, 1))
        for a, b in zip(got(logits, scores), jax.grad(stock, (0, 1))(logits, scores), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4)


if __name__ == "__main__":
    absltest.main()
