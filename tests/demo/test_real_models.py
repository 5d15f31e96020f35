"""The real checkpoints, against transformers' float32 outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode.demo import sampled
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.models import attention
from tests.demo.util import DemoTestCase, main
from tests.util import DATA, KERNEL, load_json

checkpoint = pytest.importorskip("jaxdecode.demo.models.checkpoint")
pytest.importorskip("jaxdecode.demo.models.pretrained")
pytestmark = [pytest.mark.model, pytest.mark.ci]

TEXT, VISION = load_json("smollm2.json"), load_json("smolvlm.json")


class RealModelTestCase(DemoTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        try:
            checkpoint.Checkpoint(cls.MODEL)
        except InputError as error:  # No network, and not in the cache.
            pytest.skip(str(error))


class SmolLM2Test(RealModelTestCase):
    MODEL = TEXT["model"]

    def check_greedy(self, cases, count, *flags, **top):
        requests = [
            {"prompt": c["prompt"], "temperature": 0, "max_new_tokens": count} for c in cases
        ]
        outcome = self.generate(requests, *flags, model=TEXT["model"], **top)
        self.assertEqual(outcome.tokens, [case["greedy_ids"][:count] for case in cases])
        return outcome

    @parameterized.named_parameters(("small_budget", 7), ("large_budget", 64))
    @pytest.mark.ci
    @pytest.mark.full("large_budget")
    def test_greedy(self, budget):
        outcome = self.check_greedy(TEXT["cases"], 24, token_budget=budget, max_slots=6)
        texts = [case["greedy_text"].removesuffix("<|im_end|>") for case in TEXT["cases"]]
        self.assertEqual([result["text"] for result in outcome.results], texts)

    def test_greedy_with_drafts(self):
        outcome = self.check_greedy(TEXT["cases"], 24, "--trace", max_slots=2, max_draft=4)
        self.assertRegex(outcome.stderr, r"\n[1-9]\d* of \d+ drafted tokens accepted")

    def test_first_tokens_interpret(self):
        self.check_greedy(TEXT["cases"][:1], 3, "--implementation", KERNEL)

    @pytest.mark.full
    def test_all_tokens_interpret(self):
        self.check_greedy(TEXT["cases"], 24, "--implementation", KERNEL)

    def test_beams(self):
        requests, references = [], []
        for name, settings in TEXT["settings"]["beam"].items():
            keys = ("num_beams", "max_new_tokens", "length_penalty", "early_stopping")
            requests += [
                {"prompt": c["prompt"], **{k: settings[k] for k in keys}} for c in TEXT["cases"]
            ]
            references += [case["beam"][name] for case in TEXT["cases"]]
        outcome = self.generate(requests, model=TEXT["model"], max_slots=6)
        for result, reference in zip(outcome.results, references, strict=True):
            self.assertEqual([beam["tokens"] for beam in result["beams"]], reference["new_ids"])
            scores = [beam["score"] for beam in result["beams"]]
            np.testing.assert_allclose(scores, reference["sequences_scores"], rtol=2e-5, atol=1e-4)

    def test_scoring_a_rollouts_hidden_states_gives_its_logprobs(self):
        source = checkpoint.Checkpoint(self.MODEL)
        llama, prompt, steps = source.llama, TEXT["cases"][0]["prompt_ids"], 24
        params = llama.params(source.language_weights(), "float32")

        def run(params, cache, tokens, first):
            positions, slots = first + jnp.arange(len(tokens)), jnp.zeros_like(tokens)
            layout = attention.packed_layout(slots, positions, jnp.array([len(tokens)]))
            return llama.forward(params, cache, llama.embed(params, tokens), layout)

        @jax.jit
        def roll_out_and_score(params):
            def step(state, tokens):
                hidden, cache = run(params, state[0], tokens, state[1])
                return llama.logits(params, hidden[-1:]), (cache, state[1] + len(tokens))

            empty = llama.new_cache(1, len(prompt) + steps, "float32")
            logits, state = step((empty, jnp.int32(0)), jnp.array(prompt))
            settings = {"temperature": 1.3, "top_p": 0.9, "max_kept": 16, "max_new_tokens": steps}
            rollout = jaxdecode.generate(jax.random.key(0), step, state, logits, **settings)
            hidden, _ = run(params, empty, jnp.append(jnp.array(prompt), rollout.tokens), 0)
            hidden = llama.last_norm(params, hidden[len(prompt) - 1 : -1])[None]
            replay = {"kept": rollout.kept, "temperature": 1.3}
            return rollout, jaxdecode.score(hidden, params["head"].T, rollout.tokens, **replay)

        rollout, scored = roll_out_and_score(params)
        self.assertBetween(int((rollout.kept_count > 16).sum()), 1, steps - 1)
        np.testing.assert_allclose(scored.logprob, rollout.logprobs, atol=2e-4)

    def batcher(self, dtype, budget, **keywords):
        files = checkpoint.Checkpoint(self.MODEL)
        return jaxdecode.Batcher(
            *sampled.model_functions(files.llama, budget),
            files.llama.params(files.language_weights(), dtype),
            files.llama.new_cache(2, 48, dtype),
            max_slots=2,
            max_len=48,
            token_budget=budget,
            vocab_size=files.llama.vocab_size,
            decode_shape=False,
            **keywords,
        )

    @parameterized.named_parameters(("in_chunks", 5), ("whole", 32))
    @pytest.mark.full("whole")
    def test_a_prompts_logprobs(self, budget):
        recorded = load_json("prompt_logprobs.json")
        request = jaxdecode.Request(recorded["ids"], 0, prompt_logprobs=True)
        [logprobs] = self.batcher("float32", budget).run([request]).prompt.logprob
        np.testing.assert_allclose(logprobs, [0, *recorded["logprobs"]], atol=2e-4)

    @parameterized.named_parameters((dtype, dtype) for dtype in ("float32", "bfloat16"))
    @pytest.mark.full
    def test_it_keeps_the_rules_of_the_cache(self, dtype):
        self.batcher(dtype, 16, copy_fn=attention.copy_slot, max_draft=2).check()

    def test_prompt(self):
        outcome = main("run", "--prompt", "What is the capital of France?")
        self.assertEqual((outcome.status, outcome.stdout[-1]), (0, "\n"))
        self.assertIn("Paris", outcome.stdout)
        self.assertIn("finish: eos", outcome.stderr)

    @pytest.mark.usual
    def test_demo_config(self):
        outcome = main("run", "demo")
        self.assertEqual(outcome.status, 0)
        self.assertIn("Paris", outcome.stdout)


class SmolVLMTest(RealModelTestCase):
    MODEL = VISION["model"]

    def test_greedy(self):
        self.check_greedy(100)

    @parameterized.parameters(64, 512)
    @pytest.mark.full
    def test_greedy_at_other_budgets(self, budget):
        self.check_greedy(budget)

    def check_greedy(self, budget):
        settings = {"chat": True, "temperature": 0, "max_new_tokens": 12}
        requests = [
            {
                "prompt": case["prompt"],
                "images": [DATA / name for name in case["images"]],
                **settings,
            }
            for case in VISION["cases"]
        ]
        top = {"model": VISION["model"], "token_budget": budget, "split_images": False}
        outcome = self.generate(requests, **top)
        self.assertEqual(outcome.tokens, [case["greedy_ids"] for case in VISION["cases"]])

    def test_image_config(self):
        self.assertIn("house", main("run", "image", "--json").results[1]["text"])
