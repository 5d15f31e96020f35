"""Runs each file in examples/, and checks its results."""

import contextlib
import io
import runpy
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest

from tests.oracles.constraints import unpadded
from tests.oracles.decoding import log_softmax
from tests.util import load_json

EXAMPLES = Path(__file__).parents[1] / "examples"


class ExamplesTest(absltest.TestCase):
    def check(self, name, logits_of):
        """`logits_of(model, tokens[L])` gives the logits after each token."""
        main = runpy.run_path(str(EXAMPLES / name))["main"]
        decode, seen = main.__globals__["decode"], []

        def spy(model, prompts):
            results = decode(model, prompts)
            logits = [
                jax.vmap(lambda tokens: logits_of(model, tokens.clip(0)))(
                    jax.numpy.concatenate([prompts, new_tokens], axis=1)
                )[:, prompts.shape[1] - 1 :]
                for new_tokens in (results[0].tokens, results[1].tokens[:, -1])
            ]
            jax.debug.callback(lambda *values: seen.extend(values), *results, *logits)
            return results

        printed = io.StringIO()
        with mock.patch.dict(main.__globals__, decode=spy), contextlib.redirect_stdout(printed):
            main()
        jax.effects_barrier()
        sampled, beams, sampled_logits, beam_logits = seen
        self.assertIn(str(sampled.tokens.tolist()), printed.getvalue())

        def logprobs(logits, tokens):
            return [log_softmax(x)[t] for x, t in zip(logits, tokens, strict=False) if t >= 0]

        for row, length in enumerate(sampled.lengths.tolist()):
            expected = logprobs(sampled_logits[row], sampled.tokens[row])
            np.testing.assert_allclose(sampled.logprobs[row, :length], expected, atol=1e-4)
            expected = np.mean(logprobs(beam_logits[row], beams.tokens[row, -1]))
            np.testing.assert_allclose(beams.scores[row, -1], expected, atol=1e-4)

    def test_flax_nnx(self):
        pytest.importorskip("flax")
        self.check("flax_nnx.py", lambda model, tokens: model(tokens[None], decode=False)[0])

    def test_grpo_raises_the_reward(self):
        pytest.importorskip("optax")
        self.enterContext(jax.numpy_dtype_promotion("standard"))  # Optax's Adam needs it.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLES / "grpo.py"), run_name="__main__")
        first, *_, last = (float(line.split()[-1]) for line in printed.getvalue().splitlines())
        self.assertLess(first, 0.2)
        self.assertGreater(last, 0.7)

    @pytest.mark.model
    def test_t5_gives_the_beams_of_transformers(self):
        hub = pytest.importorskip("huggingface_hub")
        cases = load_json("t5_small.json")["cases"]
        summarise = runpy.run_path(str(EXAMPLES / "t5.py"))["summarise"]
        try:
            summaries, beams = summarise([case["text"] for case in cases])
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))
        # transformers tidies away the space before a full stop.
        self.assertEqual([s.replace(" .", ".") for s in summaries], [c["summary"] for c in cases])
        for case, tokens, scores in zip(cases, beams.tokens.tolist(), beams.scores, strict=True):
            self.assertEqual(list(map(unpadded, tokens)), case["beams"])
            np.testing.assert_allclose(scores, case["scores"], rtol=1e-4)

    def test_equinox(self):
        pytest.importorskip("equinox")

        def logits_of(model, tokens):
            hidden = np.zeros(model.cell.hidden_size, np.float32)
            return jax.lax.scan(lambda h, token: model(h, token)[::-1], hidden, tokens)[1]

        self.check("equinox_gru.py", logits_of)
