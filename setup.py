"""Builds the CPU's custom call. Where that fails, the install goes on without it."""

import importlib.util
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = "jaxdecode/native/src"
# These follow the user's CXXFLAGS, and so override them. Fast math would hide NaN and -inf, and if
# it reached the linker it would flush subnormals in the whole process. With no contraction into
# fused multiply-adds, every CPU gives the same bits.
EXACT = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off"]
FLAGS = [*EXACT, "-std=c++17", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"]
# passes.cc takes its width from the instruction set, so each build turns the wider sets off.
X86_NARROWEST = ["-mno-avx2", "-mno-avx512f"]
# It is compiled again for each of these. Narrowest first: where two builds define the same inline
# function, the linker keeps the earlier.
X86_BUILDS = {"avx2": ["-mavx2", "-mf16c", "-mno-avx512f"], "avx512": ["-mavx512f"]}


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """ctypes loads it, so its name has no version of Python."""
        return f"{Path(*fullname.split('.'))}.so"

    def build_extension(self, ext: Extension) -> None:
        (jaxlib,) = importlib.util.find_spec("jaxlib").submodule_search_locations
        ext.extra_compile_args = [*FLAGS, "-isystem", f"{jaxlib}/include"]
        ext.extra_link_args = EXACT
        if sysconfig.get_platform().endswith("x86_64"):
            ext.extra_compile_args += X86_NARROWEST
            ext.define_macros = [("JAXDECODE_X86_BUILDS", None)]
            for name, flags in X86_BUILDS.items():
                ext.extra_objects += self.compiler.compile(
                    [f"{SOURCES}/passes.cc"],
                    f"{self.build_temp}/{name}",
                    extra_postargs=FLAGS + flags,
                )
        super().build_extension(ext)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "jaxdecode.native.libjaxdecode",
            sorted(glob(f"{SOURCES}/*.cc")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
