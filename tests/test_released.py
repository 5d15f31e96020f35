"""All that a release has made public is still there. Never change or remove what is listed here."""

import functools
import re
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.cli import bench, check, run
from jaxdecode.demo import config, ops
from tests import api_reference
from tests.demo.util import DemoTestCase, main
from tests.util import DATA

pytestmark = pytest.mark.quick

SIGNATURES = [
    (f"{path.stem}_{line.partition('(')[0]}", line)
    for path in sorted(DATA.glob("released_*.txt"))
    for line in path.read_text().splitlines()
]
ATTRIBUTES = (
    "__version__ Batcher.pending Batcher.cache Batcher.params paddle.BeamStep paddle.ImageChunks"
    " Batcher.automaton Automaton.capacity Vocabulary.pieces Vocabulary.special"
)
CHECKED = "rebuild_padding remove_padding min_p_filter top_k beam_top_k sample filter_logits"
CHECKED += " long_top_k greedy next_token raw_report replay shard_summary"
CHECKED += " python_top_k split_fuse many_beams"
SUITES = """sample logprobs penalties generate verify_draft top_k beam_top_k beam_step min_p_filter
rebuild_padding split_fuse schedule_step growth next_token replay constraints reads score automata
sweep rules"""
REQUEST_FLAGS = """--prompt x --system x --chat --image x --max-new-tokens 1 --temperature 1
--top-k 1 --top-p 1 --min-p 1 --seed 1 --stop x --repetition-penalty 1 --frequency-penalty 1
--presence-penalty 1 --bias {} --min-new-tokens 1 --no-repeat-ngram 1 --bad-words []
--forced-tokens [] --banned-tokens [] --thinking-limit 1 --thinking-end 1 --num-beams 1
--length-penalty 1 --early-stopping never --prompt-ids [] --prompt-length 1 --no-chat --model x
--dtype bfloat16 --choice x --thinking-start 1 --dry-multiplier 1 --dry-base 2 --dry-allowed 1
--dry-breakers [] --renormalize --no-renormalize"""
COMMANDS = [
    "--version",
    "run --list",
    f"run {REQUEST_FLAGS}",
    "check --xla",
    "check --native --jobs 2 --timeout 9",
    *(
        f"run demo --json --trace --implementation {x}"
        for x in ("auto", "xla", "native", "pallas", "interpret")
    ),
    "check --full " + " ".join(f"--op {op}" for op in CHECKED.split()),
    "check " + " ".join(f"--width {n}" for n in (1, 129, 1000, 50257, 151936, 262144)),
    f"bench {SUITES} --batch 1 2 --vocab 9 --dtype float32 bfloat16 float16 --peers --quick --json",
    *(f"bench --implementation {x}" for x in ("auto", "xla", "native", "pallas")),
    "bench --plot a.png",
    "bench --vector-bits 128",
    "bench --compile-only",
    "bench --serving",
    "bench --serving serving --model a/b",
]
CONFIGS = "beams demo greedy image min_p ops sampling serving editing writing groups"
OPS = """apply_logit_bias apply_penalties apply_token_mask beam_top_k filter_logits locate_items
logprobs min_p_filter rebuild_padding remove_padding restore_padding sample split_fuse top_k
top_logprobs verify_draft apply_bad_words apply_no_repeat_ngram propose_draft"""
TOP = {"dtype": "bfloat16", "token_budget": 5, "max_slots": 6, "split_images": False}
TOP |= {"max_draft": 2}
MODEL = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 99,
    "rms_norm_eps": 0.5,
    "rope_theta": 7.0,
    "tie_word_embeddings": True,
}
SAMPLING = {"temperature": 0.5, "top_k": -1, "top_p": 0.9, "min_p": 0.1}
PENALTIES = {"repetition": 1.5, "frequency": -0.5, "presence": 0.25}
REQUEST = {"prompt": "x", "chat": True, "max_new_tokens": 3, "seed": 4, "stop": ("a",)}
BEAMS = {"num_beams": 2, "length_penalty": 0.5, "early_stopping": "never"}


def look_up(name):
    return functools.reduce(getattr, name.split("."), jaxdecode)


def parameters(signature):
    """Those that may go by position, and the rest, each as `name` or `name=default`."""
    positional, _, keywords = re.fullmatch(r"[\w.]+\((.*)\)", signature)[1].partition("*, ")
    return [[part for part in text.split(", ") if part] for text in (positional, keywords)]


class PythonTest(parameterized.TestCase):
    @parameterized.named_parameters(SIGNATURES)
    def test_calls_still_bind(self, released):
        name = released.partition("(")[0]
        old_positional, old_keywords = parameters(released)
        positional, keywords = parameters(api_reference.signature(name, look_up(name)))
        self.assertEqual(positional[: len(old_positional)], old_positional)
        self.assertContainsSubset(old_keywords, keywords)
        added = {*positional, *keywords} - {*old_positional, *old_keywords}
        self.assertEmpty([part for part in added if "=" not in part and "*" not in part])

    def test_attributes(self):
        self.assertNotIn(None, list(map(look_up, ATTRIBUTES.split())))


class CommandLineTest(DemoTestCase):
    @parameterized.parameters(COMMANDS)
    def test_flags(self, argv):
        for command in (run, check, bench):
            self.enterContext(mock.patch.object(command, "run", return_value=0))
        self.assertEqual(main(*argv.split()).status, 0)

    def test_names(self):
        self.assertContainsSubset(SUITES.split(), bench.SUITES)
        self.assertContainsSubset(CONFIGS.split(), config.shipped_configs())
        self.assertContainsSubset(OPS.split(), ops.names())

    def parse(self, requests, **top):
        return config.parse_config(config.read_toml(self.config(requests, **top)), DATA)

    def test_config_keys(self):
        penalties = {f"{name}_penalty": value for name, value in PENALTIES.items()}
        request = REQUEST | SAMPLING | penalties | {"images": ["red-circle.png"]}
        parsed = self.parse([request, {"prompt": "x"} | BEAMS], model="a/b", **TOP)
        sampled, searched = parsed.requests
        self.assertEqual(vars(parsed), vars(parsed) | TOP | {"model": "a/b"})
        self.assertEqual(vars(sampled), vars(sampled) | REQUEST)
        self.assertEqual(vars(sampled), vars(sampled) | SAMPLING | penalties)
        self.assertEqual(sampled.images, (str(DATA / "red-circle.png"),))
        self.assertEqual(vars(searched), vars(searched) | BEAMS)

    def test_config_keys_of_constraints(self):
        request = {
            "prompt": "x",
            "chat": True,
            "system": "y",
            "bias": {"5": 2.0},
            "min_new_tokens": 1,
        }
        request |= {"no_repeat_ngram": 2, "bad_words": [[1]], "banned_tokens": [[2]]}
        request |= {"forced_tokens": [3], "thinking_limit": 4, "thinking_end": 5}
        order = {"min_p_first": True, "top_p_first": True}
        parsed = self.parse([request], model="a/b", **order)
        self.assertEqual(vars(parsed), vars(parsed) | order)
        self.assertEqual((parsed.requests[0].system, parsed.requests[0].bias), ("y", {5: 2.0}))

    def test_config_keys_of_choices_samples_and_dry(self):
        request = {"prompt": "x", "choices": ("a", "b"), "thinking_start": 4, "thinking_end": 5}
        request |= {"dry_multiplier": 0.5, "dry_base": 2.0, "dry_allowed": 3, "dry_breakers": (6,)}
        beams = {"prompt": "x", "num_beams": 2, "renormalize": True}
        parsed = self.parse([request | {"samples": 2, "seed": 7}, beams], model="a/b")
        expected = request | {"seed": 7}, request | {"seed": 8}, beams
        for got, keys in zip(parsed.requests, expected, strict=True):
            self.assertEqual(vars(got), vars(got) | keys)

    def test_config_keys_of_random_weights(self):
        parsed = self.parse([{"prompt_ids": [1, 2]}, {"prompt_length": 7}], model=MODEL)
        self.assertEqual(vars(parsed.model), vars(parsed.model) | MODEL)
        self.assertEqual(
            (parsed.requests[0].prompt_ids, parsed.requests[1].prompt_length), ((1, 2), 7)
        )


if __name__ == "__main__":
    absltest.main()
