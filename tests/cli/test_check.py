"""`jaxdecode check`, and that faults in a kernel do not go unnoticed."""

import argparse
import contextlib
import io
import os
import re
import signal
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from jaxdecode.cli import check, checks, processes
from jaxdecode.native import library
from tests.util import IMPLEMENTATIONS


def run(*argv):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return check.run(parser.parse_args(argv)), output.getvalue()


def in_this_process():
    """So that mocks apply."""
    return mock.patch.object(processes, "each", lambda jobs, *_: [(job, job()) for job in jobs])


def crashes(x, implementation):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(x, implementation):
    threading.Event().wait()


def spoils_its_process(x, implementation):
    os.environ["SPOILED"] = "yes"
    raise RuntimeError("no luck\nat all")


def agrees_unless_spoiled(x, implementation):
    return np.float32("SPOILED" in os.environ and implementation == "xla")


def disagrees(x, implementation):
    return np.float32(implementation == "xla")


class CheckTest(parameterized.TestCase):
    @pytest.mark.kernel
    def test_agreement(self):
        status, output = run("--op", "rebuild_padding", "--op", "split_fuse", "--width", "129")
        self.assertEqual(status, 0)
        self.assertIn(f"JAX {jax.__version__}", output)
        self.assertRegex(output, r"(?s)Kernels (on|in the interpreter).* ok\n\n2 of 2 agree")

    @pytest.mark.native
    def test_each_kind_of_fault_is_named_and_harms_no_other_check(self):
        verdicts = {
            hangs: "HUNG: stopped after 10 s",
            crashes: "CRASHED: Killed",
            spoils_its_process: "FAILED: RuntimeError: no luck",
            agrees_unless_spoiled: "ok",
            disagrees: "MISMATCH",
        }
        injected = {call.__name__: checks.Check(call, widths=(1,)) for call in verdicts}
        with mock.patch.dict(checks.CHECKS, injected, clear=True):
            status, output = run("--native", "--jobs", "2", "--timeout", "10")
        self.assertEqual(status, 1)
        for call, verdict in verdicts.items():
            self.assertRegex(output, rf"(?m)^{call.__name__}.* {verdict}$")

    def test_a_gpu_checks_the_sampler_first_and_every_op_as_a_server_calls_it(self):
        section = check._Section("", check._Side("pallas", "gpu"), None)
        with (
            in_this_process(),
            mock.patch.object(check, "_sections", return_value=("gpu", [section])),
            mock.patch.object(check._Trial, "__call__", return_value=("", "ok")),
        ):
            _, output = run()
        order = re.findall(r"(?m)^(\w+) +\(32, 151936\) +bfloat16", output)
        self.assertEqual(order, list(checks.CHECKS))
        core = {"min_p_filter", "rebuild_padding", "beam_top_k", "split_fuse"}
        self.assertEqual((order[:2], set(order[2:6])), (["sample", "next_token"], core))
        for dtype in ("float32", "float16"):
            self.assertRegex(output, rf"(?m)^sample .* {dtype}")

    def test_a_cpu_checks_what_it_runs_first_native(self):
        with in_this_process(), mock.patch.object(jax, "__version_info__", (0, 10, 2)):
            status, output = run("--op", "greedy", "--op", "remove_padding", "--width", "129")
        self.assertEqual(status, 0)
        self.assertRegex(output, r"(?s)native call.*greedy.* ok.*need JAX 0.11.2.*1 of 1 agree")

    def test_nothing_can_run(self):
        with (
            in_this_process(),
            mock.patch.object(jax, "__version_info__", (0, 10, 2)),
            mock.patch.object(library, "MISSING", "there is no library"),
        ):
            status, output = run()
        self.assertEqual(status, 2)
        for reason in ("there is no library", "need JAX 0.11.2", "Nothing was checked"):
            self.assertIn(reason, output)

    def test_a_tpu_is_held_against_the_cpu_in_one_process(self):
        sides = []

        def note(side, call, x):
            sides.append(side)
            return np.float32(side.platform == "tpu")

        with (
            in_this_process(),
            mock.patch.object(processes, "each", wraps=processes.each) as each,
            mock.patch.object(jax, "default_backend", return_value="tpu"),
            mock.patch.object(check._Side, "run", note),
        ):
            status, output = run("--op", "top_k", "--width", "1", "--jobs", "4")
        self.assertEqual((status, sides[:2]), (1, [("xla", "tpu"), ("xla", "cpu")]))
        self.assertRegex(output, r"(?s)against XLA on the CPU.*MISMATCH.*native call")
        self.assertEqual({call.args[1] for call in each.call_args_list}, {1})

    def test_the_cpu_is_not_held_against_itself(self):
        with in_this_process(), mock.patch.object(jax, "default_backend", return_value="cpu"):
            status, output = run("--xla")
        self.assertEqual(status, 2)
        self.assertIn("JAX found neither", output)

    @pytest.mark.kernel
    @absltest.skipIf("interpret" not in IMPLEMENTATIONS, "there is a GPU")
    @pytest.mark.ci
    def test_the_interpreter_reports_a_race(self):
        from jaxdecode.core.launch import Kernel, Layout

        layout = Layout(jax.tree.structure((0,)), ranks=(1,))
        racy = Kernel("racy", f"{__name__}:racy_kernel", layout, ())
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                jax.block_until_ready(racy.interpreted(jnp.ones((2, 128))))
            except jax.errors.JaxRuntimeError as error:  # From JAX 0.12 it raises.
                print(str(error).upper())
                reset_interpreter()
        self.assertIn("RACE", output.getvalue())


def racy_kernel(x):
    from pallas_kernels import tiles

    def every_block_writes_row_0(row, x, out):
        out[0] = x[row]

    return tiles.launch(every_block_writes_row_0, jax.typeof(x), {"row": len(x)})(x)


def reset_interpreter():
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    interpret_pallas_call.reset_gpu_interpret_mode_state()


if __name__ == "__main__":
    absltest.main()
