"""`from_generation_config`, against what transformers 5.27.1 generated from table models."""

import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode import from_generation_config, rules
from tests.loops import table_model
from tests.oracles.constraints import unpadded
from tests.util import load_json

CASES = [*load_json("odd_configs.json")["cases"], *load_json("generation_configs.json")["cases"]]
PROMPT = [[5, 6, 7]]
# A value of each refused setting that would change the output.
REFUSED = [
    ("assistant_ensemble_weight", 0.5, {}),
    ("constraints", [object()], {}),
    ("diversity_penalty", 1.0, {"num_beams": 2}),
    ("do_sample", True, {"num_beams": 2}),
    ("dola_layers", "high", {}),
    ("encoder_no_repeat_ngram_size", 3, {}),
    ("encoder_repetition_penalty", 1.2, {}),
    ("exponential_decay_length_penalty", [5, 1.1], {}),
    ("force_words_ids", [[1]], {}),
    ("forced_eos_token_id", [1, 2], {}),
    ("guidance_scale", 1.5, {}),
    ("is_assistant", True, {}),
    ("max_time", 1.0, {}),
    ("num_beam_groups", 2, {"num_beams": 2}),
    ("num_return_sequences", 2, {"do_sample": True}),
    ("penalty_alpha", 0.6, {}),
    ("remove_invalid_values", True, {}),
    ("return_timestamps", True, {}),
    ("compression_ratio_threshold", 1.35, {}),
    ("condition_on_prev_tokens", True, {}),
    ("logprob_threshold", -1.0, {}),
    ("no_speech_threshold", 0.6, {}),
    ("temperature", [0.0, 0.2], {}),
    ("stop_strings", ["\n"], {}),
    ("token_healing", True, {}),
    ("top_h", 0.4, {"do_sample": True}),
    ("watermarking_config", {"bias": 2.0}, {}),
]
MALFORMED = [
    ("bad_words_ids", [1, 2], {}),
    ("begin_suppress_tokens", 3, {}),
    ("do_sample", "false", {}),
    ("early_stopping", "always", {"num_beams": 2}),
    ("eos_token_id", "</s>", {}),
    ("forced_bos_token_id", -1, {}),
    ("length_penalty", float("nan"), {"num_beams": 2}),
    ("max_length", 3, {}),
    ("max_new_tokens", 8.5, {}),
    ("max_new_tokens", 10**12, {"forced_eos_token_id": 1}),
    ("max_new_tokens", 10**9, {"forced_eos_token_id": 1}),
    ("max_length", float("inf"), {}),
    ("min_length", 10**12, {}),
    ("no_repeat_ngram_size", 4000, {}),
    ("eos_token_id", 10**30, {}),
    ("sequence_bias", [[[1], -(10**400)]], {}),
    ("temperature", 10**400, {"do_sample": True}),
    ("temperature", 1e300, {"do_sample": True}),
    ("min_length", True, {}),
    ("no_repeat_ngram_size", "3", {}),
    ("num_beams", 0, {}),
    ("repetition_penalty", 0, {}),
    ("sequence_bias", {"(1,)": 1.0}, {}),
    ("suppress_tokens", [[1]], {}),
    ("temperature", "0.7", {"do_sample": True}),
    ("top_p", 1.5, {"do_sample": True}),
]


def decode(case, prompts):
    tables = {name: np.float32([case[name]] * len(prompts)) for name in ("by_token", "by_step")} | {
        "start": np.int32(prompts)[:, -1]
    }
    arguments = table_model.step_fn, *table_model.prefill(tables)
    keywords = from_generation_config(case["config"], prompts)
    if "num_beams" in keywords:
        return jax.device_get(jaxdecode.beam_search(*arguments, **keywords))
    return jax.device_get(jaxdecode.generate(jax.random.key(0), *arguments, **keywords))


class TransformersTest(parameterized.TestCase):
    @parameterized.named_parameters((str(index), case) for index, case in enumerate(CASES))
    @pytest.mark.ci
    def test_alone_and_in_a_batch(self, case):
        others = np.random.default_rng(0).integers(3, 12, (2, len(case["prompt"]))).tolist()
        for row, prompts in enumerate(([case["prompt"]], [others[0], case["prompt"], others[1]])):
            result = decode(case, prompts)
            self.assertEqual(list(map(unpadded, np.atleast_2d(result.tokens[row]))), case["tokens"])
            if "scores" in case:
                np.testing.assert_allclose(result.scores[row], case["scores"], rtol=0, atol=1e-4)


class ReadingTest(parameterized.TestCase):
    def keywords(self, prompt=PROMPT, **config):
        keywords = from_generation_config(config, prompt)
        self.assertEqual(keywords.pop("prompt_tokens").tolist(), prompt)
        return keywords

    def test_defaults(self):
        lengths = {"max_new_tokens": 20, "min_new_tokens": 0, "eos_ids": []}
        self.assertEqual(self.keywords(), lengths | {"temperature": 0})
        sampling = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0}
        self.assertEqual(self.keywords(do_sample=True), lengths | sampling)
        beams = {"num_beams": 2, "length_penalty": 1, "early_stopping": False}
        self.assertEqual(self.keywords(num_beams=2), lengths | beams)

    def test_what_changes_nothing_is_ignored(self):
        config = {"pad_token_id": 0, "use_cache": True, "transformers_version": "4.31.0"}
        config |= {"lang_to_id": {"<|en|>": 50259}, "max_time": None, "guidance_scale": 1.0}
        config |= {
            "temperature": 0.6,
            "typical_p": 0.5,
            "length_penalty": 2.0,
        }  # Greedy reads none.
        self.assertEqual(self.keywords(**config), self.keywords())

    def test_new_tokens_override_lengths(self):
        got = self.keywords(max_length=2, max_new_tokens=9, min_length=8, min_new_tokens=0)
        self.assertEqual((got["max_new_tokens"], got["min_new_tokens"]), (9, 0))

    def test_a_forced_bos_needs_a_prompt_of_one_token(self):
        config = {"forced_bos_token_id": 4, "begin_suppress_tokens": [9]}
        short, long = self.keywords([[2]], **config), self.keywords(**config)
        self.assertEqual((short["forced_tokens"], short["banned_tokens"]), ([4], [[], [9]]))
        self.assertEqual((long.get("forced_tokens"), long["banned_tokens"]), (None, [[9]]))
        only = self.keywords([[2]], max_length=2, forced_eos_token_id=[1], **config)
        self.assertEqual(only["forced_tokens"], [1])
        old = {"_from_model_config": True, "force_bos_token_to_be_generated": True}
        self.assertEqual(self.keywords([[2]], bos_token_id=0, **old)["forced_tokens"], [0])

    def test_an_eos_is_no_bad_word_but_can_be_suppressed(self):
        got = self.keywords(eos_token_id=[1, 2], bad_words_ids=[[1], [3, 1]], suppress_tokens=[2])
        self.assertEqual(got["bad_words"], [[3, 1], [2]])

    def test_what_a_ready_made_rule_covers(self):
        config = {"typical_p": 0.9, "eta_cutoff": 0.2, "epsilon_cutoff": 0.1, "do_sample": True}
        got = self.keywords(sequence_bias=[[[1, 2], 1.0], [[3], 2.0]], **config)
        bias, filters = rules.SequenceBias([(1, 2)], [1.0]), [rules.Epsilon(0.1), rules.Eta(0.2)]
        self.assertEqual(got["rules"], [bias, rules.TypicalP(0.9), *filters])
        self.assertEqual((got["bias_ids"], got["bias"]), ([3], [2.0]))

    def test_an_object_and_a_traced_prompt(self):
        config = types.SimpleNamespace(to_dict=lambda: {"sequence_bias": {(3,): 1.5}})
        got = jax.eval_shape(
            lambda prompt: from_generation_config(config, prompt), np.int32(PROMPT)
        )
        self.assertEqual(got["prompt_tokens"].shape, (1, 3))
        self.assertEqual(from_generation_config(config, PROMPT)["bias"], [1.5])
        with self.assertRaisesRegex(TypeError, "config must be a mapping"):
            from_generation_config("generation_config.json", PROMPT)

    @parameterized.parameters(*REFUSED, *MALFORMED)
    def test_refusals_name_the_setting(self, name, value, others):
        with self.assertRaisesRegex(ValueError, f"from_generation_config: {name} must be"):
            from_generation_config({name: value, **others}, PROMPT)

    def test_the_manual_lists_every_field(self):
        manual = (Path(__file__).parents[2] / "docs/porting.md").read_text()
        section = manual.partition("### Generation configs")[2].partition("\n## ")[0]
        supported, _, refused = section.partition("#### Refused fields")
        fields = load_json("t5_small.json")["generation_config_fields"]
        self.assertContainsSubset(fields, re.findall(r"`(\w+)`", supported + refused))
        self.assertContainsSubset([name for name, *_ in REFUSED], re.findall(r"`(\w+)`", refused))
