"""The command line: help, exits, pipes, the ops config and the serving benchmark."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import pytest
from absl.testing import parameterized

import jaxdecode
from jaxdecode.cli import serving
from jaxdecode.demo import config
from tests.demo.util import EOS, SIZES, DemoTestCase, main, weights_that_say

WITHOUT_DEMO_EXTRA = """
import sys
for name in "huggingface_hub jinja2 PIL rich safetensors tokenizers transformers".split():
    sys.modules[name] = None
"""
LAUNCH = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
import jaxdecode_launcher
sys.exit(jaxdecode_launcher.main())
"""
HANG_IN_IMPORT = """
import sys, threading
def hang(event, args):
    if event == "import" and args[0] == "jax":
        print("importing", flush=True)
        threading.Event().wait()
sys.addaudithook(hang)
"""
# Says on stderr what JAX does with its cache.
REPORT_CACHE = """
import sys, jax
jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))
"""


def stderr_of(process):
    """Less what the CUDA plugin, which the compile tests need, logs when it finds no driver."""
    return re.sub(r"(?m)^.*(absl::InitializeLog|cudart_stub).*\n", "", process.stderr.read())


class CommandLineTest(DemoTestCase):
    def start(self, *argv, env=(), **options):
        env = (
            os.environ
            | dict(env)
            | {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1"}
        )
        env["XDG_CACHE_HOME"] = str(self.folder / "cache")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        process = subprocess.Popen(
            [sys.executable, *argv], cwd=self.folder, env=env, text=True, **pipes
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    @parameterized.parameters("--help", "run --help", "bench --help", "check --help", "")
    def test_help(self, argv):
        outcome = main(*argv.split())
        self.assertEqual(outcome.status, 0)
        self.assertIn("examples:\n  jaxdecode ", outcome.stdout)

    def test_version(self):
        self.assertStartsWith(main("--version").stdout, f"jaxdecode {jaxdecode.__version__} ")

    def test_lists_the_shipped_configs(self):
        for name in config.shipped_configs():
            self.assertRegex(main("run").stdout, rf"\n  {name} +\w")

    @parameterized.parameters(
        ("rn demo", "Did you mean 'run'?"),
        ("greedy", "Did you mean 'jaxdecode run greedy'?"),
        ("run demo --implementation fast", "invalid choice"),
        ("bench --serving --batch 2", "--serving takes only"),
        ("bench --model a/b", "only with --serving"),
        ("bench --serving beams --model absent/../x", "neither a folder nor a hub name"),
    )
    def test_bad_arguments(self, argv, message):
        self.assert_one_line(main(*argv.split()), message)

    def test_kernels_that_cannot_run_fail_before_the_download(self):
        if jax.default_backend() == "gpu":
            self.skipTest("the kernels may run here")
        path = self.config([{"prompt": "x"}], model="a/b")
        with mock.patch("jaxdecode.cli.run.Model", side_effect=AssertionError):
            self.assert_one_line(
                main("run", path, "--implementation", "pallas"), "the kernels need"
            )

    def test_out_of_memory(self):
        error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 TB\nand a table")
        with mock.patch("jaxdecode.cli.run.run", side_effect=error):
            outcome = main("run", "demo")
        self.assertEqual(outcome.status, 1)
        self.assertRegex(outcome.stderr, r"\Ajaxdecode: out of memory.*9 TB.*\n\Z")

    @pytest.mark.ci
    def test_ctrl_c_without_the_launcher(self):
        with mock.patch("jaxdecode.cli.run.run", side_effect=KeyboardInterrupt):
            outcome = main("run", "demo")
        self.assertEqual((outcome.status, outcome.stderr), (130, "jaxdecode: interrupted.\n"))

    @pytest.mark.ci
    def test_check_and_bench_need_no_msgspec(self):
        """They must run from a checkout, on a machine that has only JAX."""
        for command in ("check", "bench"):
            script = "import sys; sys.modules['msgspec'] = None" + LAUNCH
            self.assertEqual(self.start("-c", script, command, "--help").wait(), 0)

    def test_missing_demo_extra(self):
        process = self.start("-c", WITHOUT_DEMO_EXTRA + LAUNCH, "run", "demo")
        self.assertRegex(stderr_of(process), r"\Ajaxdecode: .*'jaxdecode\[demo\]'.\n\Z")
        self.assertEqual(process.wait(), 2)

    @pytest.mark.ci
    def test_offline_without_the_model(self):
        pytest.importorskip("jaxdecode.demo.models.pretrained")
        process = self.start("-m", "jaxdecode", "run", self.config([{"prompt": "x"}], model="a/b"))
        self.assertRegex(stderr_of(process), r"\Ajaxdecode: cannot download the model .*\n\Z")
        self.assertEqual(process.wait(), 2)

    def test_closed_pipe(self):
        reader, writer = os.pipe()
        os.close(reader)
        process = self.start("-m", "jaxdecode", "run", stdout=writer)
        os.close(writer)
        self.assertEqual((stderr_of(process), process.wait()), ("", 141))

    @pytest.mark.ci
    def test_ctrl_c_without_the_demo_extra(self):
        path = self.config([{"prompt_length": 8, "max_new_tokens": 100}] * 200, model=SIZES)
        process = self.start("-c", WITHOUT_DEMO_EXTRA + LAUNCH, "run", path)
        self.assertTrue(any(line.startswith("Generating") for line in process.stderr))
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(timeout=60), 130)
        self.assertEqual(stderr_of(process), "jaxdecode: interrupted.\n")

    def assert_interrupted(self, process):
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(timeout=60), 130)  # Unstopped, it would run far longer.
        self.assertEndsWith(stderr_of(process), "jaxdecode: interrupted.\n")

    @pytest.mark.ci
    def test_ctrl_c_during_import(self):
        process = self.start("-c", HANG_IN_IMPORT + LAUNCH, "run")
        self.assertEqual(process.stdout.readline(), "importing\n")
        self.assert_interrupted(process)

    @pytest.mark.ci
    def test_ctrl_c_that_also_ends_the_reader_of_stderr(self):
        process = self.start("-c", HANG_IN_IMPORT + LAUNCH, "run")
        self.assertEqual(process.stdout.readline(), "importing\n")
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(timeout=60), 130)

    @pytest.mark.ci
    def test_ctrl_c_in_a_long_search(self):
        request = {"prompt_length": 8, "num_beams": 8, "max_new_tokens": 60_000}
        path = self.config([request], model=SIZES | {"max_position_embeddings": 2**16})
        process = self.start("-c", LAUNCH, "run", path, env={"JAX_LOG_COMPILES": "1"})
        compiled = "Finished XLA compilation of jit(_search)"
        self.assertTrue(any(compiled in line for line in process.stderr))
        time.sleep(1)  # To be inside the compiled loop.
        self.assert_interrupted(process)

    def test_full_disk(self):
        if not os.path.exists("/dev/full"):
            self.skipTest("there is no /dev/full")
        with open("/dev/full", "w") as full:
            process = self.start("-c", LAUNCH, "run", stdout=full)
        message = "jaxdecode: cannot write the output: No space left on device.\n"
        self.assertEqual((stderr_of(process), process.wait()), (message, 2))

    @parameterized.parameters("run --help", "run --prompt x --top-p 2")
    def test_flags_are_answered_without_transformers(self, argv):
        process = self.start("-c", WITHOUT_DEMO_EXTRA + LAUNCH, *argv.split())
        self.assertIn("--top-p", process.stdout.read() + process.stderr.read())

    @pytest.mark.ci
    def test_a_second_prompt_compiles_nothing_and_a_spoilt_cache_does_no_harm(self):
        self.checkpoint(weights=weights_that_say(">abc"), eos_token_id=EOS)

        def run(prompt):
            argv = "run", "--model", "tiny", "--prompt", prompt, "--max-new-tokens", "9"
            process = self.start("-c", REPORT_CACHE + LAUNCH, *argv)
            stdout, stderr = process.communicate()
            self.assertEqual((process.returncode, stdout), (0, "abc\n"), stderr)
            self.assertNotIn("Warning", stderr)
            return stderr.count("/cache_hits"), stderr.count("/compile_requests_use_cache")

        hits, programs = run("x" * 15)  # The template adds two tokens.
        self.assertLess(hits, programs)
        self.assertEqual(run("y" * 30), (programs, programs))
        smallest = min((self.folder / "cache/jaxdecode").iterdir(), key=os.path.getsize)
        smallest.write_bytes(smallest.read_bytes()[:10])
        self.assertLess(run("y" * 30)[0], programs)
        self.assertGreater(os.path.getsize(smallest), 10)
        shutil.rmtree(self.folder / "cache")
        (self.folder / "cache").touch()  # Not even root can make a folder in a file.
        self.assertEqual(run("z")[0], 0)


class OpsConfigTest(DemoTestCase):
    def test_prints_what_each_op_returns(self):
        path = self.folder / "ops.toml"
        path.write_text(
            '[[op]]\nname = "apply_token_mask"\nlogits = [1.0, 0.1]\nbitmask = [2]\n'
            '[[op]]\nname = "top_k"\nx = [1.0, 7.0, 3.0]\nk = 1\n'
        )
        self.assertIn("    bitmask = [2]\n -> result = [-inf, 0.1]\n", main("run", path).stdout)
        masked, best = main("run", path, "--json").results
        self.assertEqual(masked["result"][0], "-inf")
        self.assertEqual(best, {"op": "top_k", "values": [7], "indices": [1]})

    def test_shipped(self):
        results = {result.pop("op"): result for result in main("run", "ops", "--json").results}
        self.assertEqual(results["top_k"], {"values": [7, 7, 3], "indices": [1, 3, 2]})
        self.assertEqual(results["split_fuse"]["lens"], [3, 4, 2, 0])
        self.assertEqual(results["filter_logits"]["result"], [0, -0.5, "-inf", "-inf"])
        self.assertIn(
            "    min_p = 0.4\n -> result = [0.5, 0.3, 0.0, 0.0]", main("run", "ops").stdout
        )

    @parameterized.parameters(
        ('name = "topk"', "Did you mean 'top_k'?"),
        ('name = "top_k"\nx = [1.0]', "k is missing"),
        ('name = "top_k"\nx = [1.0]\nk = "one"', "k must be an int"),
        ('name = "top_k"\nx = [[1.0], []]\nk = 1', "x must be an array"),
        ('name = "sample"\nlogits = [1.0]\ntop_q = 1', "Did you mean 'top_p'?"),
    )
    def test_bad_call(self, table, message):
        (self.folder / "ops.toml").write_text(f"[[op]]\n{table}")
        self.assert_one_line(main("run", self.folder / "ops.toml"), "op 1: ", message)


@pytest.mark.ci
class ServingBenchmarkTest(DemoTestCase):
    def test_measures_every_token(self):
        requests = [{"prompt_length": n, "max_new_tokens": n} for n in (1, 7, 4)]
        path = self.config(requests, model=SIZES, token_budget=4, max_slots=2)
        results = json.loads(main("bench", "--serving", path, "--json").stdout)
        self.assertEqual((results["prompt_tokens"], results["new_tokens"]), (12, 12))
        for engine in results["engines"].values():
            self.assertAlmostEqual(engine["tokens_per_second"] * engine["seconds"], 12)
            self.assertBetween(engine["first_token_seconds"]["median"], 0, engine["seconds"])
        self.assertCountEqual(
            [*results["engines"], *results["not_run"]],
            ["jaxdecode", "jaxdecode, no shared prefixes", "jaxdecode, from_model", "transformers"],
        )
        if not results["not_run"]:
            self.assertEqual(results["same_tokens"], 3)
        self.assertEqual(results["scheduler"]["slots"], 64)
        self.assertRegex(main("bench", "--serving", path).stdout, r"(?s)\| jaxdecode .*64 slots")

    def test_drafts_are_compared_with_none(self):
        self.checkpoint(weights=weights_that_say("abcdefghij"))
        path = self.config([{"prompt": "abcdefgxya", "max_new_tokens": 9}], max_draft=4)
        results = json.loads(main("bench", "--serving", path, "--json", "--quick").stdout)
        drafts, engines = results["drafts"], results["engines"]
        # "cdef" is drafted and accepted, and then "xy" where "hi" follows.
        counts = [drafts[key] for key in ("drafted", "accepted", "share", "same_tokens")]
        self.assertEqual(counts, [6, 4, 4 / 6, 1])
        seconds = engines["jaxdecode"]["seconds"] * drafts["speedup"]
        self.assertAlmostEqual(seconds, engines["jaxdecode, no drafts"]["seconds"])
        self.assertIn("4 of 6 tokens accepted (67%)", serving._format(results))

    def test_refuses_beams(self):
        path = self.config([{"prompt_length": 2, "num_beams": 2}], model=SIZES)
        self.assert_one_line(main("bench", "--serving", path), "request 1", "neither beams")
