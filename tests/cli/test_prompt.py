"""`jaxdecode run --prompt`: its flags, the checkpoint's settings beneath them, and streaming."""

import contextlib
import dataclasses
import io
from unittest import mock

import pytest
from absl.testing import parameterized

from jaxdecode import cli
from jaxdecode.cli import prompt
from jaxdecode.cli.trace import LEGEND
from jaxdecode.demo import config, memory
from jaxdecode.demo.errors import InputError
from tests.demo.util import BOS, EOS, DemoTestCase, main, weights_that_say
from tests.util import DATA

RED = str(DATA / "red-circle.png")
SAMPLES = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


def stdin(data):
    return mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))


class JobTest(DemoTestCase):
    def job(self, *argv, generation=None, **options):
        files = {} if generation is None else {"generation_config.json": generation}
        folder = self.checkpoint(**{"files": files, "max_position_embeddings": 512} | options)
        with mock.patch("jaxdecode.cli.run._serve", return_value=0) as serve:
            outcome = main("run", "--model", folder, *argv)
        self.assertEqual(outcome.status, 0, outcome.stderr)
        return serve.call_args.args[2][0]

    def test_flags_mean_what_keys_do(self):
        sampled = {"temperature": 0.5, "top_k": -1, "top_p": 0.5, "min_p": 0.1, "seed": 7}
        common = {
            "prompt": "x",
            "system": "y",
            "max_new_tokens": 9,
            "repetition_penalty": 1.1,
            "frequency_penalty": -0.2,
            "presence_penalty": 0.3,
            "min_new_tokens": 2,
            "no_repeat_ngram": 3,
            "bad_words": [[1, 2]],
            "forced_tokens": [-1, 4],
            "banned_tokens": [[], [5]],
            "thinking_limit": 6,
            "thinking_end": 7,
            "thinking_start": 8,
            "dry_multiplier": 0.8,
            "dry_base": 1.5,
            "dry_allowed": 3,
            "dry_breakers": [9],
        }
        searched = {"num_beams": 2, "length_penalty": 0.5, "early_stopping": "never"}
        lists = {"stop": ["a", "b"], "bias": {5: 2.0}, "images": [RED]}
        list_flags = "--stop", "a", "--stop", "b", "--bias", "{5 = 2.0}", "--image", RED
        for keys, more, flags in ((sampled, lists, list_flags), (searched, {}, ())):
            argv = [f"--{key.replace('_', '-')}={value}" for key, value in (common | keys).items()]
            path = self.config([common | keys | more | {"chat": True}], model="a/b")
            (wanted,) = config.parse_config(config.read_toml(path), self.folder).requests
            vision = {"vision": True, "files": {"chat_template.json": {"chat_template": "<image>"}}}
            job = self.job(*argv, *flags, **(vision if more else {}))
            self.assertEqual(dataclasses.asdict(job.request), dataclasses.asdict(wanted))

    def test_the_template_is_used_if_there_is_one(self):
        self.assertEqual(self.job("--prompt", "x").ids, [BOS, *b"x>"])
        self.assertEqual(self.job("--prompt", "x", "--no-chat").ids, list(b"x"))
        self.assertEqual(self.job("--prompt-ids", "[1, 2]").ids, [1, 2])
        self.assertEqual(self.job("--prompt", "x", files={"tokenizer_config.json": {}}).ids, [120])

    @parameterized.parameters("é\nb", "é\nb\n", "\ufeffé\r\nb\r\n")
    def test_standard_input(self, text):
        with stdin(text.encode()):
            self.assertEqual(self.job("--prompt", "-", "--no-chat").ids, list("é\nb".encode()))

    @parameterized.parameters(
        (None, "", (0, 0, 1)),
        ({"temperature": 0.6}, "", (0, 0, 1)),
        (SAMPLES, "", (0.6, 50, 0.9)),
        (SAMPLES, "--top-p 0.5 --top-k 0", (0.6, 0, 0.5)),
        (SAMPLES, "--temperature 0", (0, 0, 1)),
        (SAMPLES | {"typical_p": 0.5}, "--temperature 0", (0, 0, 1)),
        (None, "--top-p 0.5", (1, 0, 0.5)),
        ({"num_beams": 4, "length_penalty": 2.0}, "--temperature 0.5", (0.5, 0, 1)),
        ({"num_beams": 4}, "--stop x", (0, 0, 1)),
    )
    def test_sampling(self, generation, argv, wanted):
        request = self.job("--prompt", "x", *argv.split(), generation=generation).request
        self.assertEqual((request.temperature, request.top_k, request.top_p), wanted)
        self.assertEqual(request.num_beams, 0)

    @parameterized.parameters(
        ({"num_beams": 4, "length_penalty": 2.0}, "", (4, 2.0, False)),
        ({"num_beams": 4, "length_penalty": 2.0}, "--num-beams 1", (1, 2.0, False)),
        (None, "--num-beams 4 --length-penalty 0.5", (4, 0.5, False)),
        (None, "--num-beams 4 --early-stopping true", (4, 1.0, True)),
        (SAMPLES, "--num-beams 3", (3, 1.0, False)),
    )
    def test_beams(self, generation, argv, wanted):
        request = self.job("--prompt", "x", *argv.split(), generation=generation).request
        self.assertEqual(
            (request.num_beams, request.length_penalty, request.early_stopping), wanted
        )
        self.assertFalse(request.renormalize)

    @parameterized.parameters(
        (None, "--prompt-length 3", 256),
        (None, "--prompt-length 500", 12),
        ({"max_length": 20}, "--prompt-length 3", 17),
        ({"max_length": 20}, "--prompt-length 30 --max-new-tokens 5", 5),
        ({"max_new_tokens": 300}, "--prompt-length 3", 300),
        ({"max_new_tokens": 2048}, "--prompt-length 3", 509),
    )
    def test_length(self, generation, argv, wanted):
        job = self.job(*argv.split(), generation=generation)
        self.assertEqual(job.request.max_new_tokens, wanted)

    @parameterized.parameters(("--max-new-tokens 5", 5), ("--max-new-tokens 300", 300), ("", 509))
    def test_a_forced_eos_comes_last(self, argv, length):
        generation = {"forced_eos_token_id": EOS, "max_new_tokens": 2 * 10**9}
        request = self.job("--prompt-length", "3", *argv.split(), generation=generation).request
        self.assertEqual(request.forced_tokens, (-1,) * (length - 1) + (EOS,))

    def test_a_huge_length_is_cut_to_the_memory(self):
        folder = self.checkpoint(max_position_embeddings=2**17, max_length=2**17)
        with (
            mock.patch("jaxdecode.cli.run._serve", return_value=0) as serve,
            mock.patch.object(memory, "of_device", return_value=10**7),
        ):
            outcome = main("run", "--model", folder, "--prompt", "hi")
            refused = main("run", "--model", folder, "--prompt", "hi", "--max-new-tokens", 99999)
        self.assertBetween(serve.call_args.args[2][0].request.max_new_tokens, 4000, 20000)
        self.assertRegex(outcome.stderr, "max_new_tokens is cut from 131,068 to .* memory")
        self.assert_one_line(refused, "with its cache needs")

    def test_with_no_generation_config_the_settings_are_in_config_json(self):
        request = self.job("--prompt", "x", repetition_penalty=1.3, max_length=12.0).request
        self.assertEqual((request.repetition_penalty, request.max_new_tokens), (1.3, 9))
        request = self.job("--prompt", "x", repetition_penalty=1.3, generation={}).request
        self.assertEqual(request.repetition_penalty, 1)

    def test_marians_settings(self):
        request = self.job(
            "--prompt", "x", generation={"num_beams": 4, "renormalize_logits": True}
        ).request
        self.assertTrue(request.renormalize)

    def test_penalties_and_constraints_of_the_checkpoint(self):
        generation = {"repetition_penalty": 1.1, "suppress_tokens": [3], "no_repeat_ngram_size": 2}
        generation |= {"sequence_bias": [[[4], 1.5]], "stop_strings": ["a"]}
        request = self.job("--prompt", "x", generation=generation).request
        self.assertEqual((request.repetition_penalty, request.stop), (1.1, ("a",)))
        self.assertEqual((request.bad_words, request.no_repeat_ngram), (((3,),), 2))
        self.assertEqual(request.bias, {4: 1.5})

    @parameterized.parameters(
        (["--prompt", "x"], prompt.TEXT_MODEL), (["--image", RED], prompt.VISION_MODEL)
    )
    def test_default_model(self, argv, name):
        with mock.patch("jaxdecode.cli.prompt.Model", side_effect=InputError) as model:
            main("run", *argv)
        self.assertEqual(model.call_args.args[0].model, name)


class BadInputTest(DemoTestCase):
    @parameterized.parameters(
        ("--prompt=", "the prompt is empty"),
        ("--prompt=\udcff", "not UTF-8"),
        ("--prompt x --system=\udcff", "--system: it is not UTF-8"),
        ("--temperature 1", "give --prompt, or a config"),
        ("demo --prompt x", "--prompt does not go with the config 'demo'"),
        ("demo --model a/b", "--model does not go with"),
        ("--list --prompt x", "does not go with --list"),
        ("--prompt x --prompt-ids [1]", "give --prompt or --prompt-ids, not both"),
        ("--prompt x --system y --no-chat", "--system applies only to a --prompt with --chat"),
        ("--prompt x --num-beams 2 --top-k 3", "--top-k does not apply to a beam search"),
        ("--prompt x --length-penalty 2", "--length-penalty applies only with --num-beams"),
        ("--prompt x --top-p 90", "--top-p must be a finite number from 0 to 1"),
        ("--prompt x --temperature nan", "--temperature must be a finite number"),
        ("--prompt x --top-k many", "invalid int value"),
        ("--prompt x --bad-words 1,2", "--bad-words must be a list of lists"),
        ("--prompt x --bias " + "[" * 2000, "nest 64 deep"),
        ("--prompt x --image absent.png", "there is no image file absent.png"),
        (f"--image {DATA / 'smollm2.json'}", "cannot read the image"),
        ("--prompt x --model ./absent", "neither a folder nor a hub name"),
    )
    def test_before_any_download(self, argv, message):
        with mock.patch("jaxdecode.cli.prompt.Model", side_effect=AssertionError):
            self.assert_one_line(main("run", *argv.split()), message)

    @parameterized.named_parameters(
        ("blank", b" \n", "the prompt is empty"),
        ("utf_16", "x".encode("utf-16"), "save it as UTF-8"),
        ("long", b"x" * (2**22 + 1), "4,194,304 characters"),
    )
    def test_standard_input(self, data, message):
        with stdin(data), mock.patch("jaxdecode.cli.prompt.Model", side_effect=AssertionError):
            self.assert_one_line(main("run", "--prompt", "-"), message)

    @parameterized.parameters(
        ({}, ["--prompt", "x" * 200], "too long for the model"),
        ({}, ["--prompt", "x", "--max-new-tokens", "200"], "at most 128"),
        ({}, ["--image", RED], "reads only text"),
        ({"tokenizer_config.json": {}}, ["--prompt", "x", "--system", "y"], "no chat template"),
        *(
            ({"generation_config.json": {key: value}}, ["--prompt", "x"], f"config.json: {key}")
            for key, value in [
                ("stop_strings", [""]),
                ("min_length", 10**12),
                ("suppress_tokens", [99999]),
                ("forced_eos_token_id", 99999),
                ("num_beams", 5000),
            ]
        ),
        ({"generation_config.json": SAMPLES | {"top_h": 0.5}}, ["--prompt", "x"], "top_h"),
    )
    def test_before_the_weights(self, files, argv, message):
        folder = self.checkpoint(files=files)
        (folder / "model.safetensors").unlink()
        self.assert_one_line(main("run", "--model", folder, *argv), message)


class RulesTest(DemoTestCase):
    @parameterized.named_parameters(("sampled", SAMPLES), ("searched", {"num_beams": 2}))
    @pytest.mark.ci("searched")
    def test_the_checkpoints_rules_apply(self, mode):
        settings = mode | {"sequence_bias": [[list(b"ax"), 999.0]], "typical_p": 0.9}
        files = {"generation_config.json": settings}
        folder = self.checkpoint(weights=weights_that_say(">abc"), files=files)
        outcome = main("run", "--model", folder, "--prompt", "?", "--max-new-tokens", 2, "--json")
        self.assertEqual(outcome.tokens, [list(b"ax")])


class StreamTest(DemoTestCase):
    def setUp(self):
        super().setUp()
        folder = self.checkpoint(weights=weights_that_say(">abé\x1bcdxyz"), eos_token_id=EOS)
        self.argv = ["run", "--model", str(folder), "--prompt", "x"]

    def pieces(self, *flags):
        """What has been written by each flush."""
        flushed, stdout = [""], io.StringIO()
        stdout.flush = lambda: flushed.append(stdout.getvalue()[sum(map(len, flushed)) :])
        with contextlib.redirect_stdout(stdout):
            self.assertEqual(cli.main([*self.argv, *flags]), 0)
        return "|".join(filter(None, flushed))

    def test_whole_characters_come_one_by_one(self):
        self.assertEqual(self.pieces(), "ab|é|\\x1b|c|d|x|y|z|\n")

    def test_what_may_become_a_stop_is_held_back(self):
        self.assertEqual(self.pieces("--stop", "cde", "--stop", "yz"), "ab|é|\\x1b|cdx|\n")
        self.assertEqual(self.pieces("--stop", "yz!"), "ab|é|\\x1b|c|d|x|yz|\n")

    def test_json_and_trace(self):
        outcome = main(*self.argv, "--json", "--trace", "--stop", "é")
        wanted = {"tokens": list("abé".encode()), "text": "ab", "finish": "stop"}
        self.assertEqual(outcome.results, [wanted])
        self.assertIn(f"slot 0  T...\n\n{LEGEND}", outcome.stderr)
        self.assertStartsWith(main(*self.argv, "--trace", "--stop", "é").stdout, "ab\nstep ")

    def test_beams_are_printed_with_their_scores(self):
        outcome = main(*self.argv, "--num-beams", "2", "--max-new-tokens", "2")
        self.assertRegex(outcome.stdout, r'0\.0000  "ab"\n')
