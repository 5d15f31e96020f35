"""The benchmark's inputs look real, and its baselines are right."""

import jax
import numpy as np
from absl.testing import absltest

import jaxdecode
from jaxdecode.bench import baselines, inputs
from jaxdecode.bench.case import USUAL_VOCAB
from jaxdecode.bench.suites.sample import row_params
from tests.oracles.decoding import log_softmax


class WorkloadTest(absltest.TestCase):
    def test_logits_are_as_peaked_and_as_flat_as_a_real_model(self):
        for kind, nats in (("peaked", 1.5), ("flat", 7.4)):
            logprobs = log_softmax(inputs.logits(kind, (49152,), "float32"))
            self.assertAlmostEqual(-np.exp(logprobs) @ logprobs, nats, delta=0.2)

    def test_the_best_logits_cluster_as_a_real_models_do(self):
        """The groups that hold the 50 and the 1,000 best tokens, in two rows of SmolLM2."""
        for kind, real in (("peaked", (37, 361)), ("flat", (13, 154))):
            best_first = np.argsort(-inputs.logits(kind, (32, USUAL_VOCAB), "float32"))
            groups = [
                np.median([len(set(row[:k] // 128)) for row in best_first]) for k in (50, 1000)
            ]
            np.testing.assert_allclose(groups, real, rtol=0.25)

    def test_baselines_do_the_same_job(self):
        logits, params = inputs.logits("flat", (2, 300), "float32"), row_params((2,), top_p=0.7)
        params["top_k"][0] = 50
        kept = np.isfinite(jaxdecode.filter_logits(logits, **params))
        sorted_ = jax.jit(baselines.filter_by_sorting)(logits, params)
        np.testing.assert_array_equal(np.isfinite(sorted_), kept)

        draw = jax.vmap(lambda key: baselines.sample_static_top_k(key, logits, params, 50)[0])
        drawn = jax.jit(draw)(jax.random.split(jax.random.key(0), 1000))
        np.testing.assert_array_equal(np.unique(drawn), np.flatnonzero(kept[0]))

        args = logits[None], np.float32([[0, -0.3]])
        stock = jax.jit(baselines.beam_top_k, static_argnums=2)(*args, 4)
        np.testing.assert_allclose(stock, jaxdecode.beam_top_k(*args, 4), atol=1e-5)
