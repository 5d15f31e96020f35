"""How the benchmark times a case."""

import dataclasses
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest

from jaxdecode.bench import compiled, measure, peers, timing, wording
from jaxdecode.bench.case import Case, Rival, Setup
from jaxdecode.cli import bench as command


class RatioTest(absltest.TestCase):
    def test_the_worst_input_stands_beside_the_usual_one(self):
        ours, theirs = {"peaked": 1.0, "flat": 4.0}, {"peaked": 8.0, "flat": 2.0}
        comparisons = [measure.compare("it", ours, theirs)]
        [row] = wording.rows(measure.Result("op", "", 1, "float32", "host", ours, comparisons))
        cells = [row[name] for name in ("time", "worst time", "speedup", "worst")]
        self.assertEqual(cells, ["1 s", "4 s", "8x", "0.5x"])

    def test_memory_that_grows_too_fast_shows(self):
        def outer(x):
            return x[:, None] * x[None]

        small = Rival("a tenth", outer, inputs=lambda: (np.ones(10, np.float32),))
        large = {"ones": lambda: (np.ones(100, np.float32),)}
        case = Case("outer", "", 1, "float32", outer, large, [small], memory=True)
        result = measure.measure(case, timing.Effort(1, 0.001, 1), 1e9, with_peers=False)
        self.assertEqual(wording.rows(result)[0]["memory"], "91.8x")


class SamplerCasesTest(absltest.TestCase):
    EFFORT = timing.Effort(rounds=2, turn_seconds=0.001, cache_bytes=4096)

    def case(self, dtype, setting):
        cases = command.SUITES["sample"](Setup("gpu", 300, (1,), (dtype,), "auto"))
        [case] = [case for case in cases if case.setting == setting]
        return case

    def test_a_peer_is_timed_on_the_same_logits_in_both_dtypes(self):
        case = self.case("bfloat16", "p=0.9")
        case = dataclasses.replace(case, rivals=[rival for rival in case.rivals if rival.peer])
        with mock.patch.object(peers, "call", return_value=list) as call:
            result = measure.measure(case, self.EFFORT, 1e9, with_peers=True)
        names = [comparison.rival for comparison in result.comparisons]
        self.assertEqual(names[1:], ["FlashInfer", "FlashInfer, on float32"])
        narrow, wide = (each.args[1][0][1] for each in call.call_args_list[-2:])
        self.assertEqual((narrow.dtype, wide.dtype), (jnp.bfloat16, jnp.float32))
        np.testing.assert_array_equal(narrow.astype(jnp.float32), wide)
        self.assertLen([rival for rival in self.case("float32", "p=0.9").rivals if rival.peer], 2)

    def test_one_slow_key_of_many_shows(self):
        case, keys = self.case("float32", "p=0.9, flat, 64 keys"), []

        def one_is_slow(functions, effort):
            keys.extend(function() for function in functions)
            return timing.Timings([1e-3 if n == 5 else 1e-5 for n in range(len(keys))], "device")

        case = dataclasses.replace(case, fn=lambda key, *_: jax.random.bits(key))
        with (
            mock.patch.object(timing, "interleaved", one_is_slow),
            mock.patch.object(timing, "chained_seconds", return_value=2e-3) as chained,
            mock.patch.object(jax, "default_backend", return_value="gpu"),
        ):
            [row] = wording.rows(measure.measure(case, self.EFFORT, 1e9, with_peers=False))
        self.assertLen(set(map(int, keys)), 64)
        self.assertEqual(case.fn(*chained.call_args.args[1]), keys[5])
        cells = [row[name] for name in ("time", "worst time", "chained")]
        self.assertEqual(cells, ["10 us", "1 ms", "2 ms"])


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
        self.assertEqual(timing.chain(counted)((x,))[-1], 3)
        self.assertLen(calls, timing.CHAIN)
        self.assertGreater(timing.chained_seconds(counted, (x,), timing.Effort(rounds=1)), 0)

    @pytest.mark.kernel
    @pytest.mark.compiler
    def test_on_a_gpu_many_calls_share_the_launch_of_the_chains_counter(self):
        if reason := compiled.unavailable():
            self.skipTest(reason)
        x = jax.ShapeDtypeStruct((2, 1024), jnp.float32)
        program = compiled.describe(timing.chain(lambda x: x.max(-1)), (x,))
        # The rest are the counter, the loop's condition and the first carry.
        self.assertBetween(program.launches, timing.UNROLLED + 1, timing.UNROLLED + 4)
        self.assertEqual((program.loops, program.host_reads), (1, 0))

    def test_gpu_work_is_assigned_to_its_turn_and_overlaps_count_once(self):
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
              lines {{ name: "Stream #8(Compute)" {events((31, 2), (35, 6), (213, 1))} }}
              lines {{ name: "XLA Ops" {events((10, 50))} }}
              event_metadata {{ key: 1 value {{ id: 1 name: "fusion" }} }}
            }}""")
        np.testing.assert_allclose(timing.device_seconds(profile), [16e-9, 4e-9])

    def test_a_gpu_with_no_profiler_falls_back_to_wall_time_and_says_so(self):
        if jax.default_backend() != "cpu":
            self.skipTest("the CPU stands in for such a GPU")
        spy = mock.patch.object(timing, "device_seconds", wraps=timing.device_seconds)
        with mock.patch.object(jax, "default_backend", return_value="gpu"), spy as device_seconds:
            timings = timing.interleaved([list, dict], timing.Effort(rounds=2))
        self.assertEqual(timings.clock, "host")
        self.assertEqual(timing.device_seconds(*device_seconds.call_args.args), [0] * 4)

    def test_a_profiler_that_raises_stops_nothing(self):
        with (
            mock.patch.object(jax, "default_backend", return_value="gpu"),
            mock.patch.object(jax.profiler, "trace", side_effect=RuntimeError("already running")),
            self.assertWarnsRegex(UserWarning, "times are the host's: already running"),
        ):
            timings = timing.interleaved([list, dict], timing.Effort(rounds=2))
        self.assertEqual((timings.clock, len(timings.seconds)), ("host", 2))
