"""`jaxdecode bench`: its structure and its output, but never its times."""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from jaxdecode.bench import compiled
from jaxdecode.bench.case import Case, Setup
from jaxdecode.cli import bench as command
from tests.demo.util import main

TINY = ("--quick", "--vocab", "300", "--dtype", "float32", "--batch", "1", "2")


def bench(*arguments):
    return main("bench", *arguments)


class CommandTest(parameterized.TestCase):
    def test_json(self):
        status, out, _ = bench("top_k", "split_fuse", "--json", *TINY)
        self.assertEqual(status, 0)
        results = json.loads(out)["results"]
        self.assertEqual([r["op"] for r in results], ["top_k", "top_k", "split_fuse"])
        (comparison,) = results[0]["comparisons"]
        for kind in ("peaked", "flat"):
            ratio = comparison["seconds"][kind] / results[0]["seconds"][kind]
            self.assertAlmostEqual(comparison["speedup"][kind], ratio)

    def test_table_and_plot(self):
        pytest.importorskip("matplotlib")
        path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "time.svg"
        status, out, _ = bench("min_p_filter", "--plot", str(path), *TINY)
        self.assertEqual(status, 0)
        self.assertRegex(out, r"\| min_p_filter min_p=0.05 \| 2 .*% .*\| max, where .*x ")
        self.assertIn("milliseconds per call", path.read_text())

    @parameterized.parameters(False, True)
    def test_results_come_as_they_are_measured_and_a_failure_stops_nothing(self, as_json):
        printed = []

        def suite(setup):
            def make():
                printed.append(sys.stdout.getvalue())
                return (np.ones(3, np.float32),)

            for op, fn in (("before", jnp.sin), ("broken", jnp.linalg.inv), ("after", jnp.cos)):
                yield Case(op, "", 1, "float32", fn, {"ones": make}, [])

        with mock.patch.dict(command.SUITES, top_k=suite):
            status, out, err = bench("top_k", *TINY, *["--json"] * as_json)
        self.assertEqual(status, 1)
        self.assertIn("before", printed[1])
        self.assertIn("after", out)
        self.assertIn("FAILED: broken, batch 1, float32: ValueError", err)
        if as_json:
            self.assertEqual([failure["op"] for failure in json.loads(out)["failures"]], ["broken"])

    @pytest.mark.kernel
    @pytest.mark.compiler
    def test_compile_only(self):
        if reason := compiled.unavailable():
            self.skipTest(reason)
        status, out, err = bench("min_p_filter", "--compile-only", "--json", *TINY[:-1])
        self.assertEqual(status, 0, err)
        ours, stock, _, xla = (program["figures"] for program in json.loads(out)["programs"])
        self.assertEqual((ours["launches"], ours["code"] % 16), (2, 0))
        self.assertGreater(min(ours["code"], ours["seconds"]), 0)
        self.assertEqual((stock["code"], xla["code"]), (None, None))

    def test_compile_only_describes_a_tpu_with_no_plugin(self):
        with mock.patch.object(compiled, "unavailable", return_value="it needs the plugin"):
            status, out, err = bench("top_k", "--compile-only", "--json", "--dtype", "bfloat16")
        self.assertEqual((status, err), (0, "jaxdecode bench: it needs the plugin\n"))
        longest = {
            row["program"]: row["figures"]["longest_top_k"]
            for row in json.loads(out)["tpu_programs"]
        }
        self.assertEqual(longest, {"jaxdecode": 50 * 128, "lax.top_k": 151936})

    def test_flashinfer_gets_python_numbers_and_pays_for_its_softmax(self):
        setup = Setup("gpu", 300, (1,), ("float32",), "xla")
        [case] = [c for c in command.SUITES["sample"](setup) if c.setting == "k=1000 p=0.9"]
        sampling, cake = mock.Mock(), mock.Mock()
        modules = {"flashinfer.sampling": sampling, "flashinfer.cake_sampling": cake}
        with mock.patch.dict(sys.modules, modules):
            for rival in filter(lambda rival: "FlashInfer" in rival.name, case.rivals):
                rival.fn(None, "logits", {})
        sampling.softmax.assert_called_once_with("logits")
        cake.top_k_top_p_sampling_from_probs.assert_called_once_with(sampling.softmax(), 1000, 0.9)
        sampling.top_k_top_p_sampling_from_logits.assert_called_once_with("logits", 1000, 0.9)

    def test_a_missing_peer_is_reported_and_the_rest_runs(self):
        # `mock.patch.dict` would also unload whatever JAX imports meanwhile.
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "torch", None)
            status, out, _ = bench("top_k", "--peers", *TINY)
        self.assertEqual(status, 0)
        self.assertIn("Not run: torch.topk (ModuleNotFoundError", out)
        self.assertIn("| lax.top_k", out)

    @parameterized.parameters(
        (["smaple"], "no suite 'smaple'"),
        (["--plot", "time.doc"], "--plot needs"),
        (["--plot", "no/such/folder/time.png"], "--plot "),
    )
    def test_mistakes_are_caught_before_the_run(self, arguments, message):
        status, out, err = bench(*arguments)
        self.assertEqual((status, out), (2, ""))
        self.assertIn(message, err)

    @parameterized.parameters(*command.DEFAULT)
    @pytest.mark.ci
    def test_every_case_traces(self, suite):
        for case in command.SUITES[suite](Setup("gpu", 300, (2,), ("bfloat16",), "xla")):
            args = next(iter(case.inputs.values()))()
            if case.on_host:  # It can only be run, which compiles, so the first stands for all.
                for fn in (case.fn, case.rivals[0].fn):
                    fn(*args)
                return
            self.assertNotEmpty(jax.tree.leaves(jax.eval_shape(case.fn, *args)))
            for rival in case.rivals:
                if not rival.peer:
                    jax.eval_shape(rival.fn, *(rival.inputs() if rival.inputs else args))
