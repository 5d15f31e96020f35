"""The selection against float64 on hard rows, for k from 1 to V, at the widths of real models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode.bench import compiled
from jaxdecode.native import library
from tests.hard_rows import hard_rows
from tests.oracles import sampling, selection
from tests.ptx.launch import emulated
from tests.util import FULL, KERNEL, wide

F32, BF16, F16 = "float32", "bfloat16", "float16"
# GPT-2, Llama 3, Qwen, Gemma, and SmolLM2.
WIDTHS = (50257, 128256, 151936, 262144, 49152)
TINY = np.finfo(np.float32).tiny
TOLERANCE = 1e-5  # Of mass.


def shapes(*usual):
    every = [(width, dtype) for width in WIDTHS for dtype in (F32, BF16, F16)]
    return parameterized.named_parameters((f"{w}_{t}", w, t) for w, t in (every if FULL else usual))


def settings_for(rows, width, seed):
    """Each k lies at a limit of a race, of the finalists or of the list. Rows take them in turn."""
    ks = [1, 2, 50, 128, 129, 256, 257, 1024, 1025, 3000, 8192, 8193, 9000, 20000, width - 1, width]
    rng = np.random.default_rng([width, seed])
    return {
        "temperature": np.float32(rng.choice([0.7, 1, 4], rows)),
        "top_k": np.int32(np.resize(rng.permutation(ks), rows)),
        "top_p": np.float32(rng.choice([1, 0.95, 0.5], rows)),
        "min_p": np.float32(rng.choice([0, 0, 1e-6, 1e-3], rows)),
    }


def logits_for(width, dtype):
    rows = list(hard_rows(width).values())
    return np.stack([*rows, rows[0]]).astype(jnp.dtype(dtype))  # One for each k.


class Cases:
    peer = "native"  # Written apart from the others, it must draw the same tokens.
    seeds = 1

    def test_top_p_first(self):
        self.check_survivors(49152, BF16, top_p_first=True)

    def test_min_p_then_top_p_then_top_k(self):
        self.check_survivors(49152, F32, min_p_first=True, top_p_first=True)

    def test_the_most_top_logprobs(self):
        logits, settings = logits_for(49152, BF16)[:2], {"temperature": 4.0, "top_k": 1000}
        got = jaxdecode.top_logprobs(logits, 1024, **settings, implementation=self.implementation)
        best = selection.top_k(logits, 1024)[1]
        probs = np.stack([sampling.probabilities(row, **settings) for row in logits])
        expected = np.take_along_axis(probs, best, axis=1)
        np.testing.assert_array_equal(got.tokens, np.where(expected > 0, best, -1))
        np.testing.assert_allclose(np.exp(got.logprobs), expected, rtol=1e-5)

    def check_survivors(self, width, dtype, **order):
        logits, how = logits_for(width, dtype), {"implementation": self.implementation, **order}
        for seed in range(self.seeds):
            settings, key = settings_for(len(logits), width, seed), jax.random.key(seed)
            kept = np.asarray(jaxdecode.filter_logits(logits, **settings, **how)) > -np.inf
            tokens = np.asarray(jaxdecode.sample(key, logits, **settings, **how))
            for i, row in enumerate(wide(logits)):
                own = {name: values[i].item() for name, values in settings.items()} | order
                row = np.where(abs(row) < TINY, 0, row)
                least, most = (sampling.survivors(row, **own, slack=s * TOLERANCE) for s in (-1, 1))
                self.assertTrue((least <= kept[i]).all() and (kept[i] <= most).all(), (i, own))
                self.assertTrue(tokens[i] >= 0 and kept[i, tokens[i]], (i, own))
            if self.peer and not library.MISSING:
                with jax.default_device(jax.devices("cpu")[0]):
                    key, peer = jax.random.key(seed), how | {"implementation": self.peer}
                    expected = jaxdecode.sample(key, logits, **settings, **peer)
                np.testing.assert_array_equal(tokens, expected)

    def check_top_k(self, width, dtype, k):
        logits = logits_for(width, dtype)[:-1]
        got = jaxdecode.top_k(logits, k, implementation=self.implementation)
        values, indices = selection.top_k(logits, k)
        np.testing.assert_array_equal(got.indices, indices)
        np.testing.assert_array_equal(wide(got.values), wide(values))

    def check_beams(self, width, dtype, k):
        logits = logits_for(width, dtype)[:-1].reshape(-1, 3, width)
        scores = np.tile(np.float32([0, -2, 0]), (len(logits), 1))
        got = jaxdecode.beam_top_k(
            logits, scores, k, normalize=False, implementation=self.implementation
        )
        # Sums that differ in float64 can tie in float32, so these are rounded before they rank.
        totals = (np.float32(logits) + scores[..., None]).reshape(len(logits), -1)
        best, places = selection.top_k(np.where(abs(totals) < TINY, 0, totals), k)
        np.testing.assert_array_equal(got.scores, best)
        np.testing.assert_array_equal(got.parents * width + got.tokens, places)


@pytest.mark.native
class NativeTest(Cases, parameterized.TestCase):
    implementation, peer, seeds = "native", None, 3

    @shapes((50257, F32), (151936, BF16), (128256, F16))
    def test_survivors(self, width, dtype):
        self.check_survivors(width, dtype)

    @shapes((50257, BF16), (151936, F32))
    def test_longest_lists(self, width, dtype):
        self.check_top_k(width, dtype, 1024)
        self.check_top_k(width, dtype, width)
        self.check_beams(width, dtype, 1024)


@pytest.mark.ci
class XlaTest(Cases, parameterized.TestCase):
    implementation, seeds = "xla", 2

    @shapes((50257, F32), (151936, BF16), (128256, F16))
    @pytest.mark.full("128256_float16")
    @pytest.mark.full("50257_float32")
    def test_survivors(self, width, dtype):
        self.check_survivors(width, dtype)

    @shapes((50257, BF16))
    def test_longest_lists(self, width, dtype):
        self.check_top_k(width, dtype, 1024)
        self.check_beams(width, dtype, 1024)


@pytest.mark.kernel
@pytest.mark.ci
class KernelTest(Cases, parameterized.TestCase):
    implementation = KERNEL

    @pytest.mark.full
    def test_top_p_first(self):
        super().test_top_p_first()

    @pytest.mark.full
    def test_min_p_then_top_p_then_top_k(self):
        super().test_min_p_then_top_p_then_top_k()

    @shapes((50257, F32), (151936, BF16), (49152, F16))
    @pytest.mark.full("151936_bfloat16", "49152_float16")
    def test_survivors(self, width, dtype):
        self.check_survivors(width, dtype)

    @shapes((49152, BF16))
    def test_longest_lists(self, width, dtype):
        self.check_top_k(width, dtype, 1024)
        self.check_beams(width, dtype, 1024)


@pytest.mark.kernel
@pytest.mark.compiler
@pytest.mark.ci
class EmulatorTest(Cases, parameterized.TestCase):
    implementation = "interpret"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        if reason := compiled.unavailable():
            pytest.skip(reason)
        cls.log = cls.enterClassContext(emulated())

    def tearDown(self):
        self.assertNotEmpty(self.log)
        self.log.clear()
        super().tearDown()

    @shapes((50257, F16), (151936, BF16), (128256, F32))
    @pytest.mark.full("128256_float32")
    @pytest.mark.full("50257_float16")
    def test_survivors(self, width, dtype):
        self.check_survivors(width, dtype)

    @shapes((50257, F32))
    def test_longest_lists(self, width, dtype):
        self.check_top_k(width, dtype, 1024)
        self.check_beams(width, dtype, 1024)
