"""Runs each file in examples/, and checks its results."""

import asyncio
import contextlib
import io
import json
import re
import runpy
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest

from jaxdecode import Finish
from tests.batcher.cached_model import compilations
from tests.oracles.constraints import unpadded
from tests.oracles.decoding import log_softmax
from tests.util import DATA, load_json, skip_without_flax

pytestmark = pytest.mark.ci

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
        skip_without_flax()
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
    @pytest.mark.full
    def test_distillation_lowers_the_true_kl(self):
        hub = pytest.importorskip("huggingface_hub")
        example = runpy.run_path(str(EXAMPLES / "distill.py"))
        try:
            models = [example["smollm2"].load_weights(example[x]) for x in ("TEACHER", "STUDENT")]
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))
        before, *_, after = example["distil"](*models, example["make_prompts"](), rounds=3)
        self.assertLess(after, 0.99 * before)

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

    @pytest.mark.model
    def test_whisper_gives_the_timestamps_of_transformers(self):
        hub = pytest.importorskip("huggingface_hub")
        transcribe = runpy.run_path(str(EXAMPLES / "whisper.py"))["transcribe"]
        try:
            [text], [tokens] = transcribe([str(DATA / "speech.wav")])
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))
        self.assertEqual(tokens, load_json("whisper_tiny.json")["tokens"])
        self.assertStartsWith(text, "[0.00] The")

    def run_example(self, name, function, inputs, *args):
        hub = pytest.importorskip("huggingface_hub")
        example = runpy.run_path(str(EXAMPLES / name))
        try:
            return example, example[function](example[inputs], *args)
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))

    @pytest.mark.model
    def test_tool_calls_stop_at_their_tag_and_replay(self):
        _, rollouts = self.run_example("tool_calls.py", "roll_out", "QUESTIONS")
        self.assertIn("<calc>37*19</calc>[703] It is 703.", "".join(rollouts.texts))
        self.assertGreater(np.count_nonzero(rollouts.drawn), 40)
        np.testing.assert_allclose(rollouts.replayed, rollouts.drawn, atol=1e-3)

    @pytest.mark.model
    def test_retrieval_finds_distinct_names_of_the_catalogue(self):
        example, answers = self.run_example("retrieval.py", "retrieve", "PROMPTS")
        for found in answers:
            self.assertLen({name for name, _ in found}, example["BEAMS"])
        self.assertEqual([found[0][0] for found in answers[:2]], ["Peru", "Nigeria"])

    @pytest.mark.model
    def test_json_schema_holds(self):
        pytest.importorskip("outlines_core")
        example, answers = self.run_example("json_schema.py", "answer", "QUESTIONS", 2)
        schemas = np.repeat(list(example["QUESTIONS"].values()), 2)
        for schema, (text, finish) in zip(schemas, answers, strict=True):
            self.assertEqual(finish, Finish.EOS)
            pytest.importorskip("jsonschema").validate(json.loads(text), schema)

    @pytest.mark.model
    def test_a_draft_model_changes_no_token(self):
        """The target is the first layers of SmolLM2, and the drafter is those with noise added."""
        hub = pytest.importorskip("huggingface_hub")
        example, rng = runpy.run_path(str(EXAMPLES / "draft_model.py")), np.random.default_rng(0)
        try:
            weights = example["smollm2"].load_weights()
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))
        target = {k: w for k, w in weights.items() if not re.match(r"layers\.([2-9]|\d\d)", k)}
        noise = np.float32(1 + 0.1 * rng.normal(size=target["norm.weight"].shape))
        drafter, prompts = (
            target | {"norm.weight": target["norm.weight"] * noise},
            [[9, 504], [7, 8, 30]],
        )
        for temperature in (0.0, 0.8):
            alone, noisy, same = (
                example["serve"](target, model, prompts, temperature)
                for model in (None, drafter, target)
            )
            self.assertEqual([noisy.outputs, same.outputs], [alone.outputs] * 2)
            self.assertEqual(same.accepted, same.drafted)
            self.assertBetween(noisy.accepted, noisy.drafted / 4, noisy.drafted)

    def test_equinox(self):
        pytest.importorskip("equinox")

        def logits_of(model, tokens):
            hidden = np.zeros(model.cell.hidden_size, np.float32)
            return jax.lax.scan(lambda h, token: model(h, token)[::-1], hidden, tokens)[1]

        self.check("equinox_gru.py", logits_of)


@pytest.mark.model
class JsonServerTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        hub = pytest.importorskip("huggingface_hub")
        pytest.importorskip("llguidance")
        cls.example = runpy.run_path(str(EXAMPLES / "json_server.py"))
        try:
            cls.loaded = cls.example["load"]()
        except hub.errors.LocalEntryNotFoundError as error:  # No network, and not in the cache.
            pytest.skip(str(error))

    def setUp(self):
        super().setUp()
        self.server = self.example["Server"](self.loaded.batcher, self.loaded.tokenizer)

    def serve(self, *clients):
        async def run():
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(self.server.run())
                results = await asyncio.gather(*clients, return_exceptions=True)
                serving.cancel()
            return results

        return asyncio.run(run())

    async def answer(self, prompt, schema=None, **settings):
        pieces = [piece async for piece in self.server.stream(prompt, schema, **settings)]
        return "".join(piece.text for piece in pieces), pieces[-1].finish

    def test_main(self):
        with contextlib.redirect_stdout(io.StringIO()) as printed, compilations() as compiled:
            asyncio.run(self.example["main"](self.server))
        self.assertEmpty(compiled)
        self.assertIn('{"city": "Paris", ', printed.getvalue())
        self.assertEqual(printed.getvalue().count("(hung up"), 1)
        self.assertEqual(self.server.batcher.pending, 0)

    def test_every_answer_that_ends_by_itself_fits_its_schema(self):
        validate = pytest.importorskip("jsonschema").validate
        questions = [question for question in self.example["QUESTIONS"].items() if question[1]] * 3
        answers = self.serve(
            *(
                self.answer(*question, max_new_tokens=48, temperature=1.5, seed=seed)
                for seed, question in enumerate(questions)
            )
        )
        self.assertGreater([finish for _, finish in answers].count(Finish.EOS), len(answers) / 2)
        for (_, schema), (text, finish) in zip(questions, answers, strict=True):
            self.assertIn(finish, (Finish.EOS, Finish.LENGTH))
            if finish == Finish.EOS:
                validate(json.loads(text), schema)

    def test_stopping_the_server_ends_its_streams(self):
        async def run():
            serving, finishes = asyncio.create_task(self.server.run()), []
            async for piece in self.server.stream("Count.", max_new_tokens=99, min_new_tokens=99):
                if not finishes:
                    serving.cancel()
                finishes.append(piece.finish)
            return finishes

        *others, last = asyncio.run(run())
        self.assertEqual((set(others), last), ({None}, Finish.ERROR))
        self.assertEqual(self.server.batcher.pending, 0)

    def test_bad_and_cancelled_requests_harm_no_other(self):
        async def cancelled():
            task = asyncio.create_task(self.answer("Count.", max_new_tokens=99, min_new_tokens=99))
            while not self.server.batcher.pending:
                await asyncio.sleep(0)
            task.cancel()

        case = load_json("smollm2.json")["cases"][0]
        self.enterContext(mock.patch.dict(self.example["load"].__globals__, CHAT="{}"))
        _, bad_schema, too_long, good = self.serve(
            cancelled(),
            self.answer("Hi.", {"type": "strnig"}, max_new_tokens=4),
            self.answer("Hi.", max_new_tokens=1000),
            self.answer(case["prompt"], max_new_tokens=24, temperature=0),
        )
        self.assertRegex(str(bad_schema), "schema: .*strnig")
        self.assertIn("max_len", str(too_long))
        self.assertEqual(good[0], case["greedy_text"].removesuffix("<|im_end|>"))
        self.assertEqual(self.server.batcher.pending, 0)
