"""A library that this jaxlib cannot run leaves JAX as it was."""

import ctypes
from unittest import mock

import jax
import pytest
from absl.testing import absltest, parameterized

from jaxdecode.native import library

pytestmark = [pytest.mark.native, pytest.mark.quick]


class VersionTest(parameterized.TestCase):
    @parameterized.parameters((0, 0, True), (0, 1, False), (1, -1, False))
    def test_only_a_version_that_jaxlib_has_is_registered(self, major, minor, registers):
        """`.ci/installs` tries a real one."""
        present = library._ffi_of_jaxlib()
        needed = present[0] + major, present[1] + minor
        built = ctypes.CDLL(library._library._name)
        built.jaxdecode_ffi_major, built.jaxdecode_ffi_minor = lambda: needed[0], lambda: needed[1]
        register = self.enterContext(mock.patch.object(jax.ffi, "register_ffi_target"))
        self.enterContext(mock.patch.object(jax.ffi, "register_ffi_target_as_batch_partitionable"))
        problem = library._register(built)
        self.assertEqual((register.called, problem is None), (registers, registers))
        if problem:
            self.assertRegex(problem, rf"needs version {needed[0]}\.{needed[1]} .* Upgrade JAX")


if __name__ == "__main__":
    absltest.main()
