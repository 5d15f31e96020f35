"""Which implementation a call gets."""

import os
import subprocess
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized

import jaxdecode
from jaxdecode.core import backend as dispatch
from jaxdecode.core.checks import Checks
from jaxdecode.native import library

pytestmark = pytest.mark.quick

X = jnp.zeros((4, 300))


class ImplementationTest(parameterized.TestCase):
    def choose(self, implementation, kind="NVIDIA H100 80GB HBM3", limit=None):
        with mock.patch.object(dispatch, "target", return_value=kind):
            return dispatch.Backend.resolve(Checks("op"), implementation, X).within(limit).path

    @pytest.mark.kernel
    def test_auto_takes_the_kernel_only_where_it_fits(self):
        self.assertEqual(self.choose("auto"), "pallas")
        for kind in ("TPU v5", "Tesla T4", "AMD Instinct MI300X", "NVIDIA A10G"):
            self.assertEqual(self.choose("auto", kind), "xla")
        self.assertEqual(self.choose("auto", limit="k is large"), "xla")
        with mock.patch.dict(os.environ, JAXDECODE_IMPLEMENTATION="xla"):
            self.assertEqual((self.choose("auto"), self.choose("pallas")), ("xla", "pallas"))

    @pytest.mark.kernel
    def test_pallas_never_falls_back(self):
        with self.assertRaisesRegex(ValueError, "top_k: .*covers k up to 1024, not 1025"):
            jaxdecode.top_k(jnp.zeros(2000), 1025, implementation="interpret")
        with self.assertRaisesRegex(ValueError, "'pallas' cannot run, because k is large"):
            self.choose("pallas", limit="k is large")
        with self.assertRaisesRegex(ValueError, "'Tesla T4'.*NVIDIA GPU such as"):
            self.choose("pallas", "Tesla T4")

    def test_a_cpu_gets_the_call_at_any_size_native(self):
        self.assertEqual(self.choose("auto", "cpu", limit="k is large"), "native")
        with self.assertRaisesRegex(ValueError, "'native' cannot run.*'TPU v5', not a CPU"):
            self.choose("native", "TPU v5")

    def without_the_library(self, default_backend):
        """Returns the list that warnings go to."""
        dispatch._warn_once.cache_clear()
        self.addCleanup(dispatch._warn_once.cache_clear)
        self.enterContext(mock.patch.object(library, "MISSING", "it was not built"))
        self.enterContext(mock.patch.object(jax, "default_backend", return_value=default_backend))
        return self.enterContext(warnings.catch_warnings(record=True, action="always"))

    def test_with_no_library_xla_serves_and_says_so_once(self):
        heard = self.without_the_library("cpu")
        with self.assertRaisesRegex(ValueError, "'native' cannot run, because it was not built"):
            self.choose("native", "cpu")
        self.choose("xla", "cpu")
        with mock.patch.dict(os.environ, JAXDECODE_IMPLEMENTATION="xla"):
            self.choose("auto", "cpu")
        self.assertEmpty(heard)
        self.assertEqual([self.choose("auto", "cpu") for _ in range(2)], ["xla"] * 2)
        self.assertLen(heard, 1)
        self.assertRegex(str(heard[0].message), "it was not built.*JAXDECODE_IMPLEMENTATION=xla")

    @parameterized.parameters(
        ("gpu", "NVIDIA H200"), ("gpu", "cpu"), ("tpu", "TPU v5"), ("tpu", "cpu"), ("cpu", "TPU v5")
    )
    def test_an_accelerators_user_is_not_warned(self, default_backend, target):
        heard = self.without_the_library(default_backend)
        self.choose("auto", target)
        self.assertEmpty(heard)

    def test_an_old_jax_gets_xla(self):
        with mock.patch.object(jax, "__version_info__", (0, 10, 2)):
            self.assertEqual(self.choose("auto"), "xla")
            with self.assertRaisesRegex(ValueError, "need JAX 0.11.2 or newer"):
                self.choose("interpret")

    def test_import_is_light_and_the_cpu_never_loads_a_kernel(self):
        script = """
import sys, jaxdecode
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
jaxdecode.top_k([1.0], 1)
heavy = "jax.experimental.pallas", "rich", "PIL", "tokenizers", "huggingface_hub", "jinja2"
assert not [name for name in heavy if name in sys.modules]
"""
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        subprocess.run([sys.executable, "-c", script], check=True, env=environment)


if __name__ == "__main__":
    absltest.main()
