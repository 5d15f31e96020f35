"""Reading configs: every mistake is one line, before any download."""

import dataclasses
from pathlib import Path
from unittest import mock

from absl.testing import parameterized

import jaxdecode
from jaxdecode.demo import config, request
from tests.demo.util import SIZES, DemoTestCase, main

CLEAN = 'model = "a/b"\n\n[[request]]\nprompt = """two\nlines é"""\nstop = ["\\n"]\n'


class ConfigTest(DemoTestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("jaxdecode.cli.run.Model", side_effect=AssertionError))

    def parse(self, data):
        path = self.folder / "config.toml"
        path.write_bytes(data)
        return config.parse_config(config.read_toml(path), self.folder)

    def test_defaults(self):
        parsed = self.parse(b'model = "a/b"\n' + b'[[request]]\nprompt = "x"\n' * 2)
        self.assertEqual(
            (parsed.model, parsed.dtype, parsed.token_budget, parsed.max_slots),
            ("a/b", "float32", 64, 4),
        )
        first, second = parsed.requests
        self.assertEqual((first.temperature, first.chat, first.seed), (1, False, 0))
        self.assertEqual(second, dataclasses.replace(first, position=1, seed=1))

    def test_a_default_is_the_librarys(self):
        """Only keys that differ from their defaults are passed on."""
        ours, theirs = request.RequestConfig(0), jaxdecode.Request([1], max_new_tokens=1)
        for key in ("temperature", *request.FILTERS, "bias", *request.CONSTRAINTS):
            is_id = key in ("thinking_start", "thinking_end")
            self.assertEqual(getattr(ours, key), -1 if is_id else getattr(theirs, key), key)

    def test_byte_order_mark_and_crlf(self):
        parsed = self.parse(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"))
        self.assertEqual(parsed, self.parse(CLEAN.encode()))
        self.assertEqual(parsed.requests[0].prompt, "two\nlines é")

    def test_a_bias_may_ban(self):
        parsed = self.parse(CLEAN.encode() + b'bias = { 5 = 2, "7" = -inf }')
        self.assertEqual(parsed.requests[0].bias, {5: 2, 7: float("-inf")})

    def test_paths_are_relative_to_the_config(self):
        (self.folder / "local").mkdir()
        (self.folder / "a.png").touch()
        parsed = self.parse(b'model = "local"\n[[request]]\nprompt = "x"\nimages = ["a.png"]')
        self.assertEqual(parsed.model, self.folder / "local")
        self.assertEqual(parsed.requests[0].images, (str(self.folder / "a.png"),))

    @parameterized.parameters(
        ({"temprature": 1}, "unknown key 'temprature'. Did you mean 'temperature'?"),
        ({"zzz": 1}, "The keys are bad_words, "),
        ({"bias": [1]}, "bias must be a table"),
        ({"bias": {"cat": 1}}, 'by token id, like { 5 = 2.0, 7 = -inf }; got {"cat": 1}'),
        ({"bias": {5: "a"}}, "bias must be a table of numbers"),
        ({"bias": {-1: 1}}, "bias must be a table of numbers"),
        ({"bias": {5: True}}, "bias must be a table of numbers"),
        ({"bad_words": [1, 2]}, "bad_words must be a list of lists of token ids"),
        ({"forced_tokens": [-2]}, "forced_tokens must be a list of token ids"),
        ({"dry_base": 0.5}, "dry_base must be"),
        ({"temperature": "hot"}, 'temperature must be a finite number, at least 0; got "hot"'),
        ({"temperature": -1}, "temperature must be a finite number, at least 0"),
        ({"temperature": True}, "temperature must be a finite number, at least 0; got true"),
        ({"temperature": 1e39}, "temperature must be a finite number"),
        ({"top_p": 90}, "top_p must be a finite number from 0 to 1"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"max_new_tokens": 0}, "max_new_tokens must be an integer from 1"),
        ({"seed": 2**32}, "seed must be an integer"),
        ({"chat": "yes"}, "chat must be true or false"),
        ({"stop": "."}, "stop must be a list"),
        ({"stop": [""]}, "non-empty"),
        ({"images": ["absent.png"]}, "absent.png"),
        ({"repetition_penalty": 0}, "repetition_penalty must be a finite number, at least 1e-06"),
        ({"system": "x"}, "system applies only to a prompt with chat"),
        ({"images": ["~\0"]}, "there is no image file"),
        ({"prompt_ids": [1]}, "prompt or prompt_ids, not both"),
        ({"max_slots": 2}, "max_slots must come before the first [[request]]"),
        ({"length_penalty": 1}, "only with num_beams"),
        ({"num_beams": 2, "top_p": 0.5}, "top_p does not apply to a beam search"),
        ({"num_beams": 2, "temperature": 0.5}, "temperature does not apply"),
        ({"num_beams": 2, "early_stopping": 1}, 'true, false or "never"'),
    )
    def test_bad_request(self, entries, message):
        path = self.config([{"prompt": "x"}, {"prompt": "x", **entries}], model="a/b")
        self.assert_one_line(main("run", path), f"{path}: request 2: ", message)

    @parameterized.parameters(
        ({"max_slot": 2}, "Did you mean 'max_slots'?"),
        ({"dtype": "fp32"}, 'dtype must be "float32"'),
        ({"token_budget": 0}, "token_budget must be an integer from 1"),
        ({"max_draft": -1}, "max_draft must be an integer from 0"),
        ({"max_draft": True}, "max_draft must be an integer from 0"),
        ({"model": 3}, "model must be a string"),
        ({"model": ""}, "neither a folder nor a hub name"),
        ({"model": "./absent"}, "neither a folder nor a hub name"),
        ({"model": "a\0b"}, "neither a folder nor a hub name"),
        ({"model": "~\0"}, "neither a folder nor a hub name"),
        ({"model": {**SIZES, "num_hidden_layers": 10**9}}, "an integer from 1 to 1024"),
        ({"model": {**SIZES, "hidden_size": 2 * 10**9}}, "an integer from 1 to 4194304"),
        ({"model": SIZES}, "prompt needs a tokenizer"),
        ({"model": {**SIZES, "hiden_size": 1}}, "Did you mean 'hidden_size'?"),
        ({"model": {"hidden_size": 8}}, "num_attention_heads is missing"),
        ({"model": {**SIZES, "num_key_value_heads": 3}}, "a divisor of num_attention_heads"),
        ({"model": {**SIZES, "head_dim": 3}}, "must be even"),
    )
    def test_bad_top_level(self, entries, message):
        path = self.config([{"prompt": "x"}], **{"model": "a/b", **entries})
        self.assert_one_line(main("run", path), message)

    @parameterized.parameters(
        (b"", "model is missing"),
        (b'model = "a/b"', "no [[request]]"),
        (b'model = "a/b"\n[request]\nprompt = "x"', "double brackets"),
        (b'model = "a/b"\n[[request]]', "prompt is missing"),
        (b'model = "a/b"\n[[request]]\nprompt = "x"\nmin_p = nan', "a finite number"),
        (b'model = "a/b"\n[[request]]\nprompt = "x"\nbias = { 1 = nan }', "a table of numbers"),
        (b'model = "a/b"\n[[request]]\nprompt = 2027-01-01', "prompt must be a string"),
        (b"model = a/b", "line 1"),
        ('\nmodel =\xa0"a/b"'.encode(), r"model =\xa0"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    )
    def test_bad_file(self, data, message):
        (self.folder / "bad.toml").write_bytes(data)
        self.assert_one_line(main("run", self.folder / "bad.toml"), "bad.toml", message)

    @parameterized.named_parameters(
        ("brackets", "model = " + "[" * 2000 + "]" * 2000),
        ("fewer_brackets", "model = " + "[" * 65 + "]" * 65),
        ("dotted_key", "model" + ".a" * 900 + " = 1"),
        ("digits", "max_slots = " + "9" * 5000),
        ("hexadecimal_digits", "max_slots = 0x" + "9" * 5000),
    )
    def test_past_the_limits(self, text):
        (self.folder / "bad.toml").write_text(text)
        self.assert_one_line(main("run", self.folder / "bad.toml"), "nest 64 deep", "100 digits")

    def test_endless_file(self):
        self.assert_one_line(main("run", "/dev/zero"), "over 64 MiB")

    def test_missing_config(self):
        self.assert_one_line(main("run", "gredy"), "Did you mean 'greedy'?")
        self.assert_one_line(main("run", self.folder / "zzz.toml"), "zzz.toml", "beams, demo")
        self.assert_one_line(main("run", self.folder), "is a folder")

    @parameterized.parameters(
        ("run", "Why is the sky blue?"), ("run", "Why", "not?"), ("Why?",), ("run", "Why? " * 999)
    )
    def test_a_prompt_without_its_flag(self, *argv):
        self.assert_one_line(main(*argv), "To give a prompt", "--prompt")

    def test_shipped_configs_are_valid(self):
        shipped = config.shipped_configs()
        self.assertContainsSubset(["demo", "greedy", "min_p", "beams", "image", "ops"], shipped)
        for name, path in shipped.items():
            self.assertEqual(config.find_config(f"{name}.toml"), path)
            if name != "ops":
                self.assertNotEmpty(
                    config.parse_config(config.read_toml(path), path.parent).requests
                )

    def test_every_key_and_config_is_documented(self):
        manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
        names = (*config.TOP_KEYS, *request.KEYS, *config.MODEL_KEYS)
        self.assertEmpty([n for n in (*names, *config.shipped_configs()) if f"`{n}`" not in manual])
