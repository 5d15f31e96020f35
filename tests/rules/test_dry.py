"""DRY's long repeats. `test_keywords.py` has it in every loop, beside the other constraints."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxdecode
from tests.oracles import decoding
from tests.oracles.constraints import constrained

VOCAB = 5
LOGITS = jnp.zeros((1, VOCAB))


def step_fn(state, tokens):
    return LOGITS, state


def first_step(prompt, **dry):
    options = {"max_new_tokens": 1, "prompt_tokens": prompt, "top_n": VOCAB, **dry}
    return jaxdecode.generate(jax.random.key(0), step_fn, None, LOGITS, **options)


class DryTest(parameterized.TestCase):
    @parameterized.parameters(range(6))
    def test_long_repeats_match_the_oracle(self, seed):
        rng = np.random.default_rng(seed)
        prompt = np.resize(rng.integers(VOCAB, size=rng.integers(1, 60)), 300)
        prompt[rng.integers(300, size=seed)] = rng.choice([-1, 0, 1], seed)
        dry = {"dry_multiplier": 0.3, "dry_base": 1.02, "dry_breakers": [-1 if seed % 3 else 4]}
        got = first_step(prompt, **dry)
        expected = decoding.log_softmax(
            constrained(np.zeros(VOCAB), [], prompt_tokens=prompt, **dry)
        )
        np.testing.assert_allclose(got.top_logprobs[0, 0], expected[got.top_tokens[0, 0]], 1e-4)

    @parameterized.parameters(
        {"dry_multiplier": 1.0, "dry_base": 2.0}, {"bias_ids": [1], "bias": -3e38}
    )
    def test_huge_penalties_leave_a_beam_alive(self, **penalty):
        options = {"max_new_tokens": 6, "prompt_tokens": [1] * 200, **penalty}
        options["automaton"] = jaxdecode.Automaton.from_sequences([[1] * 5], vocab_size=VOCAB)
        beams = jaxdecode.beam_search(step_fn, None, LOGITS, num_beams=1, **options)
        self.assertEqual((beams.ok[0], beams.tokens[0, 0].tolist()), (True, [1] * 5 + [-1]))

    def test_no_repeat_overflows(self):
        dry = {"dry_multiplier": 1e30, "dry_base": 1e30, "dry_breakers": [-1]}
        got = first_step(np.zeros(300, int), **dry)
        self.assertGreater(got.tokens[0, 0], 0)
        np.testing.assert_allclose(got.logprobs, -np.log(VOCAB - 1), 1e-6)
