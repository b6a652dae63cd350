"""Builds ops/ into shared libraries, and packages the configs, startup hook and CUDA sources.

The libraries include neither Python's headers nor torch's, so building them needs only a C++17
compiler (and nvcc, for CUDA), and one binary works with every version of both. The CUDA sources
are packaged so that s2anet/ops/cuda_cache.py can build them on first use.

S2ANET_CUDA controls the CUDA build: unset, build if nvcc is found; 1, require it; 0, skip it;
pypi, require it and use the nvcc from NVIDIA's wheels.
"""

import copy
import os
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

CUDA_MODE = os.environ.get("S2ANET_CUDA", "")
if CUDA_MODE not in ("", "0", "1", "pypi"):
    raise SystemExit(f"S2ANET_CUDA must be 0, 1 or pypi, got {CUDA_MODE!r}")
BUILD_CUDA = runpy.run_path("ops/build_cuda.py")
NVCC = None if CUDA_MODE == "0" else BUILD_CUDA["find_nvcc"](wheels_only=CUDA_MODE == "pypi")

STARTUP_HOOK = "s2anet_mmcv.pth"
MSVC_FLAGS = ["/std:c++17", "/O2", "/EHsc"]
GCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-fopenmp-simd",  # the pragmas only; no OpenMP library is linked
    "-fno-trapping-math",  # lets comparisons vectorize; changes no value
    "-ffp-contract=off",  # makes the IoU bitwise identical on every instruction set
]
# These sources need fused multiply-adds for speed.
FMA_SOURCES = ("sampled_conv.cpp", "sampled_conv_backward.cpp", "winograd.cpp")


class BuildKernels(build_ext):
    """Builds the kernels as plain shared libraries instead of Python extension modules."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + (".dll" if os.name == "nt" else ".so")

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def copy_extensions_to_source(self) -> None:
        # If an optional library failed to build, an editable install must not keep its old one.
        for stale_library in Path("s2anet/ops").glob("libs2anet_*"):
            stale_library.unlink()
        super().copy_extensions_to_source()

    def build_extension(self, ext: Extension) -> None:
        if ext.name.endswith("cuda"):
            self.build_cuda(Path(self.get_ext_fullpath(ext.name)))
            return
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = MSVC_FLAGS
        else:
            fma_sources = [source for source in ext.sources if source.endswith(FMA_SOURCES)]
            ext = copy.copy(ext)
            ext.extra_compile_args, ext.depends = GCC_FLAGS, [*ext.depends, *fma_sources]
            ext.sources = [source for source in ext.sources if source not in fma_sources]
            ext.extra_objects = self.compiler.compile(
                fma_sources,
                self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=[*GCC_FLAGS, "-ffp-contract=fast"],
            )
        super().build_extension(ext)

    def build_cuda(self, library: Path) -> None:
        library.unlink(missing_ok=True)  # an earlier build may be for other architectures
        if NVCC is None and CUDA_MODE in ("1", "pypi"):
            raise CompileError(
                "found no nvcc: set CUDA_HOME, or use S2ANET_CUDA=pypi with pip's build isolation"
            )
        try:
            if NVCC:
                BUILD_CUDA["build_library"](NVCC, library, Path(self.build_temp, "cuda"))
        except (OSError, ValueError) as error:
            raise CompileError(str(error)) from error


class BuildWithConfigs(build_py):
    """Adds the configs, the CUDA sources and the startup hook to the build."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel takes nothing from build_lib; its configs stay in the checkout.
            shutil.copy(STARTUP_HOOK, self.get_finalized_command("install").install_lib)
            return
        shutil.copy(STARTUP_HOOK, self.build_lib)
        for source, destination in {"configs": "configs", "ops": "ops/sources"}.items():
            target = Path(self.build_lib, "s2anet", destination)
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", "cpu"))


class WheelForAnyPython(bdist_wheel):
    """Tags the wheel for the platform only, since it does not depend on the Python ABI."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def list_sources(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("ops").glob(pattern))


setup(
    ext_modules=[
        Extension(
            "s2anet.ops.libs2anet_cpu",
            sources=list_sources("cpu/*.cpp"),
            depends=list_sources("*/*.h"),
            include_dirs=["ops/include"],
            language="c++",
            optional=True,  # without a compiler the reference ops run
        ),
        Extension(
            "s2anet.ops.libs2anet_cuda",
            sources=list_sources("cuda/*.cu"),
            optional=CUDA_MODE not in ("1", "pypi"),
        ),
    ],
    setup_requires=[BUILD_CUDA["COMPILER_WHEELS"]] if CUDA_MODE == "pypi" else [],
    cmdclass={
        "build_ext": BuildKernels,
        "build_py": BuildWithConfigs,
        "bdist_wheel": WheelForAnyPython,
    },
)
