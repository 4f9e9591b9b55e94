"""Builds the native CPU kernels. All other packaging is in pyproject.toml.

The kernels are plain C libraries, one per instruction set, loaded with ctypes. They use neither Python's nor
PyTorch's headers, and link only the C library. A build that fails is skipped: netcarve then runs on plain PyTorch.
"""

import copy
import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/netcarve/kernels/csrc")
FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
FLAGS += ["-fno-strict-aliasing", "-fno-wrapv", "-Wno-psabi"]
TARGETS = {"portable": []}  # which is NEON on aarch64
if sysconfig.get_platform().endswith("x86_64"):
    TARGETS["avx2"] = ["-mavx2", "-mfma"]
    # The bfloat16 instructions stand only where the source names them, and run only on a processor that has them.
    TARGETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mavx512bf16", "-mfma"]


def kernels(target: str) -> Extension:
    return Extension(
        f"netcarve.kernels.lib{target}",
        sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        extra_compile_args=FLAGS + TARGETS[target],
        optional=True,
    )


class BuildLibraries(build_ext):
    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)  # the libraries have the same sources, so each needs a folder for its objects
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[kernels(target) for target in TARGETS] if sys.platform in ("linux", "darwin") else [],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
