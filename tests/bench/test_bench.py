"""`jaxdecode bench`: its structure, its verdicts and its baselines, but never its times."""

import argparse
import contextlib
import io
import itertools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.bench import baselines, compiled, inputs, measure, report, timing
from jaxdecode.bench.case import TARGET_VOCAB, Case, Rival, Setup
from jaxdecode.bench.suites.sample import row_params
from jaxdecode.cli import bench as command
from tests.oracles.decoding import log_softmax

TINY = ("--quick", "--vocab", "300", "--dtype", "float32", "--batch", "1", "2")


def bench(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = command.run(parser.parse_args(arguments))
    return status, out.getvalue(), err.getvalue()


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
        self.assertIsNone(comparison["target"])

    def test_table_and_plot(self):
        pytest.importorskip("matplotlib")
        path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "time.svg"
        status, out, _ = bench("min_p_filter", "--plot", str(path), *TINY)
        self.assertEqual(status, 0)
        self.assertRegex(out, r"\| min_p_filter min_p=0.05 \| 2 .*% .*\| max, where .*x ")
        self.assertIn("batch size", path.read_text())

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
        status, out, _ = bench("min_p_filter", "--compile-only", "--json", *TINY[:-1])
        ours, stock, _ = (program["figures"] for program in json.loads(out)["programs"])
        self.assertEqual((status, ours["launches"], ours["code"] % 16), (0, 2, 0))
        self.assertGreater(min(ours["code"], ours["seconds"]), 0)
        self.assertIsNone(stock["code"])

    def test_flashinfer_gets_python_numbers_and_pays_for_its_softmax(self):
        setup = Setup("gpu", 300, (1,), ("float32",), "xla", True)
        [case] = [c for c in command.SUITES["sample"](setup) if c.setting == "k=1000 p=0.9"]
        sampling, cake = mock.Mock(), mock.Mock()
        modules = {"flashinfer.sampling": sampling, "flashinfer.cake_sampling": cake}
        with mock.patch.dict(sys.modules, modules):
            for rival in filter(lambda rival: rival.peer, case.rivals):
                rival.fn(None, "logits", {})
        sampling.softmax.assert_called_once_with("logits")
        cake.top_k_top_p_sampling_from_probs.assert_called_once_with(sampling.softmax(), 1000, 0.9)
        sampling.top_k_top_p_sampling_from_logits.assert_called_once_with("logits", 1000, 0.9)

    def test_a_missing_peer_is_reported_and_the_rest_runs(self):
        with mock.patch.dict(sys.modules, torch=None):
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

    @parameterized.parameters(*command.SUITES)
    def test_every_case_traces(self, suite):
        for case in command.SUITES[suite](Setup("gpu", 300, (2,), ("bfloat16",), "xla", True)):
            args = next(iter(case.inputs.values()))()
            self.assertNotEmpty(jax.tree.leaves(jax.eval_shape(case.fn, *args)))
            for rival in case.rivals:
                if not rival.peer:
                    jax.eval_shape(rival.fn, *(rival.inputs() if rival.inputs else args))


class VerdictTest(absltest.TestCase):
    def test_the_worst_input_decides(self):
        ours, theirs = {"peaked": 1.0, "flat": 4.0}, {"peaked": 8.0, "flat": 2.0}
        targets = [{"speedup": 0.5}, {"speedup": 3}, {"cost": 2}, {"cost": 1.5}]
        comparisons = [measure.compare(Rival("it", print, **t), ours, theirs) for t in targets]
        self.assertEqual([c.target.met for c in comparisons], [True, False, True, False])
        results = [measure.Result("op", "", 1, "float32", "host", ours, None, comparisons, [], {})]
        cells = [report.rows(results[0])[1][name] for name in ("speedup", "worst", "target")]
        self.assertEqual(cells, ["8x", "0.5x", "MISSED: 0.5x, needs 3x"])
        self.assertStartsWith(report.summary(results), "2 of 4 targets met.")

    def test_memory_that_grows_too_fast_is_a_miss(self):
        def outer(x):
            return x[:, None] * x

        small = Rival("a tenth", outer, inputs=lambda: (np.ones(10, np.float32),))
        large = {"ones": lambda: (np.ones(100, np.float32),)}
        case = Case("outer", "", 1, "float32", outer, large, [small], 400, bandwidth=0, memory=12)
        result = measure.measure(case, timing.Effort(1, 0.001, 1), 1e9, with_peers=False)
        self.assertEqual([target.met for target in result.targets], [True, False])
        self.assertIn("MISSED: 91.8x its memory, limit 12x", str(report.rows(result)))

    def test_the_sampler_has_its_targets_on_each_platform(self):
        def targets(platform, batch):
            cases = command.SUITES["sample"](
                Setup(platform, TARGET_VOCAB, (batch,), ("float32",), "auto", True)
            )
            return [r.speedup or r.cost for c in cases for r in c.rivals if r.speedup or r.cost]

        self.assertEqual(targets("cpu", 1), [100, 50, 8])
        self.assertEqual(targets("cpu", 32), [100, 2, 2, 50, 8])
        self.assertEqual(targets("gpu", 64), [10, 2, 2, 1.5, 2, 1.5, 2, 2, 10, 1.5, 2, 1.5, 2, 1.5])
        self.assertEqual(targets("gpu", 128)[:6], [10, 2, 1.5, 1.5, 1.5, 1.5])


class TimingTest(absltest.TestCase):
    def test_functions_take_turns(self):
        order = []
        functions = [lambda name=name: order.append(name) for name in "ab"]
        timing.interleaved(functions, timing.Effort(rounds=3))
        self.assertEqual("".join(name for name, _ in itertools.groupby(order)), "ab" * 4)

    def test_copies_overflow_the_cache_and_differ_only_in_their_keys(self):
        x = np.arange(256, dtype=np.float32)
        copies = timing.copies_of((jax.random.key(0), x), timing.Effort(cache_bytes=4096))
        self.assertLen({copy.unsafe_buffer_pointer() for _, copy in copies}, 4)
        self.assertLen({int(jax.random.bits(key)) for key, _ in copies}, 4)
        np.testing.assert_array_equal([copy for _, copy in copies], [x] * 4)

    def test_a_chain_makes_every_call(self):
        calls = []

        def counted(x):  # Pure, so the compiler would be free to make one call for all.
            return jax.pure_callback(lambda x: calls.append(x) or x + 1, x, x)

        x = np.float32(2)
        self.assertEqual(timing.chain(counted)((x,)), 3)
        self.assertLen(calls, timing.CHAIN)
        self.assertGreater(timing.chained_seconds(counted, (x,), timing.Effort(rounds=1)), 0)

    def test_gpu_work_is_assigned_to_its_turn(self):
        def events(*spans):
            event = "events {{ metadata_id: 1 offset_ps: {}000 duration_ps: {}000 }}"
            return " ".join(event.format(*span) for span in spans)

        profile = jax.profiler.ProfileData.from_text_proto(f"""
            planes {{
              name: "/host:CPU"
              lines {{ name: "python" {events((0, 100), (200, 100))} }}
              event_metadata {{ key: 1 value {{ id: 1 name: "jaxdecode_bench_turn" }} }}
            }}
            planes {{
              name: "/device:GPU:0"
              lines {{ name: "Stream #7(Compute)" {events((10, 5), (30, 7), (150, 9), (210, 3))} }}
              lines {{ name: "XLA Ops" {events((10, 5))} }}
              event_metadata {{ key: 1 value {{ id: 1 name: "fusion" }} }}
            }}""")
        np.testing.assert_allclose(timing.device_seconds(profile), [12e-9, 3e-9])

    def test_a_gpu_with_no_profiler_falls_back_to_wall_time_and_says_so(self):
        if jax.default_backend() != "cpu":
            self.skipTest("the CPU stands in for such a GPU")
        spy = mock.patch.object(timing, "device_seconds", wraps=timing.device_seconds)
        with mock.patch.object(jax, "default_backend", return_value="gpu"), spy as device_seconds:
            timings = timing.interleaved([list, dict], timing.Effort(rounds=2))
        self.assertEqual(timings.clock, "host")
        self.assertEqual(timing.device_seconds(*device_seconds.call_args.args), [0] * 4)


class WorkloadTest(absltest.TestCase):
    def test_logits_are_as_peaked_and_as_flat_as_a_real_model(self):
        for kind, nats in (("peaked", 1.5), ("flat", 7.4)):
            logprobs = log_softmax(inputs.logits(kind, (49152,), "float32"))
            self.assertAlmostEqual(-np.exp(logprobs) @ logprobs, nats, delta=0.2)

    def test_the_best_logits_cluster_as_a_real_models_do(self):
        """The groups that hold the 50 and the 1,000 best tokens, in two rows of SmolLM2."""
        for kind, real in (("peaked", (37, 361)), ("flat", (13, 154))):
            best_first = np.argsort(-inputs.logits(kind, (32, TARGET_VOCAB), "float32"))
            groups = [
                np.median([len(set(row[:k] // 128)) for row in best_first]) for k in (50, 1000)
            ]
            np.testing.assert_allclose(groups, real, rtol=0.25)

    def test_baselines_do_the_same_job(self):
        logits, params = inputs.logits("flat", (2, 300), "float32"), row_params((2,), top_p=0.7)
        params["top_k"][0] = 50
        kept = np.isfinite(jaxdecode.filter_logits(logits, **params))
        sorted_ = jax.jit(baselines.filter_by_sorting)(logits, params)
        np.testing.assert_array_equal(np.isfinite(sorted_), kept)

        draw = jax.vmap(lambda key: baselines.sample_static_top_k(key, logits, params, 50)[0])
        drawn = jax.jit(draw)(jax.random.split(jax.random.key(0), 1000))
        np.testing.assert_array_equal(np.unique(drawn), np.flatnonzero(kept[0]))

        args = logits[None], np.float32([[0, -0.3]])
        stock = jax.jit(baselines.beam_top_k, static_argnums=2)(*args, 4)
        np.testing.assert_allclose(stock, jaxdecode.beam_top_k(*args, 4), atol=1e-5)
