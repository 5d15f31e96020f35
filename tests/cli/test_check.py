"""`jaxdecode check`, and that faults in a kernel do not go unnoticed."""

import argparse
import contextlib
import io
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.cli import check
from jaxdecode.native import library
from jaxdecode.xla import selector
from tests.util import IMPLEMENTATIONS


def run(*argv):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return check.run(parser.parse_args(argv)), output.getvalue()


class CheckTest(parameterized.TestCase):
    @pytest.mark.kernel
    def test_agreement(self):
        status, output = run("--op", "rebuild_padding", "--width", "129")
        self.assertEqual(status, 0)
        self.assertIn(f"JAX {jax.__version__}", output)
        self.assertRegex(output, r"(?s)Kernels (on|in the interpreter).* ok\n\n1 of 1 agree")

    @pytest.mark.kernel
    def test_mismatch(self):
        def disagree(x, *args, implementation):
            return jnp.float32(implementation == "xla")

        with mock.patch.object(jaxdecode, "top_k", disagree):
            status, output = run("--op", "top_k", "--width", "1")
        self.assertEqual(status, 1)
        self.assertIn("MISMATCH", output)

    @pytest.mark.kernel
    def test_it_goes_on_after_a_failure(self):
        with mock.patch.object(jaxdecode, "top_k", side_effect=RuntimeError("no luck\nat all")):
            status, output = run("--op", "top_k", "--op", "shard_summary", "--width", "129")
        self.assertEqual(status, 1)
        self.assertRegex(output, r"FAILED: RuntimeError: no luck\nshard_summary .* ok\n")

    def test_a_gpu_checks_every_op_at_the_benchmarks_width_in_bfloat16(self):
        sides = "", check._Side("pallas", None), None
        with (
            mock.patch.object(check, "_kernels", return_value=sides),
            mock.patch.object(check, "_native", side_effect=ValueError),
            mock.patch.object(check, "_ROWS", 1),
            mock.patch.object(check._Check, "verdict", return_value="ok"),
        ):
            _, output = run()
        for name in check._CHECKS:
            self.assertRegex(output, rf"(?m)^{name} +\(1, 151936\) +bfloat16")
        for dtype in ("float32", "float16"):
            self.assertRegex(output, rf"(?m)^sample .* {dtype}")

    def test_a_cpu_checks_what_it_runs_first_native(self):
        with mock.patch.object(jax, "__version_info__", (0, 10, 2)):
            status, output = run("--op", "greedy", "--op", "remove_padding", "--width", "129")
        self.assertEqual(status, 0)
        self.assertRegex(output, r"(?s)native call.*greedy.* ok.*need JAX 0.11.2.*1 of 1 agree")

    def test_nothing_can_run(self):
        with (
            mock.patch.object(jax, "__version_info__", (0, 10, 2)),
            mock.patch.object(library, "MISSING", "there is no library"),
        ):
            status, output = run()
        self.assertEqual(status, 2)
        for reason in ("there is no library", "need JAX 0.11.2", "Nothing was checked"):
            self.assertIn(reason, output)

    @absltest.skipIf("interpret" not in IMPLEMENTATIONS, "there is a GPU")
    def test_a_tpu_is_held_against_the_cpu(self):
        """The first CPU device stands in for the TPU, and its top-k is then made wrong."""

        def reversed_on_the_first(ordinals, k, real=selector.best_exactly):
            first = jax.default_device.value == jax.devices()[0]
            return real(-ordinals if first else ordinals, k)

        argv = "--xla", "--op", "top_k", "--op", "beam_top_k", "--width", "1000"
        with mock.patch.object(jax, "default_backend", return_value="tpu"):
            status, output = run(*argv)
            self.assertEqual(status, 0)
            self.assertRegex(output, r"(?s)against XLA on the CPU.*2 of 2 agree")
            with mock.patch.object(selector, "best_exactly", reversed_on_the_first):
                status, output = run("--op", "long_top_k", "--width", "1000")
            self.assertEqual(status, 1)
            self.assertRegex(output, r"(?s)against XLA on the CPU.*MISMATCH.*native call")

    def test_the_cpu_is_not_held_against_itself(self):
        with mock.patch.object(jax, "default_backend", return_value="cpu"):
            status, output = run("--xla")
        self.assertEqual(status, 2)
        self.assertIn("JAX found neither", output)

    @pytest.mark.kernel
    @absltest.skipIf("interpret" not in IMPLEMENTATIONS, "there is a GPU")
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
