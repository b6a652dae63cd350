"""Compiles the CUDA sources with the real nvcc. No GPU is needed."""

import os
import re
import runpy

import pytest
import torch

from s2anet.ops import cuda_cache, library
from tests.emulation.build import CACHE_DIRECTORY, OPS_DIRECTORY

BUILD_SCRIPT = runpy.run_path(OPS_DIRECTORY / "build_cuda.py")
CUDA_13_ARCHITECTURES = ["75", "80", "86", "89", "90", "100", "120"]


def list_targets(flags):
    return [flag.partition(",code=")[2] for flag in flags]


@pytest.mark.parametrize(
    ("requested", "supported", "expected"),
    [
        (None, CUDA_13_ARCHITECTURES, "sm_75 sm_80 sm_90 sm_100 sm_120 compute_75"),
        ("", ["50", "60", "70", "75", "80", "90"], "sm_60 sm_70 sm_75 sm_80 sm_90 compute_60"),
        ("8.6 9.0a;12.0+PTX", CUDA_13_ARCHITECTURES, "sm_86 sm_90a sm_120 compute_120"),
        ("5.2;Ampere;8.0", CUDA_13_ARCHITECTURES, "sm_80 sm_86 compute_86"),
    ],
)
def test_architecture_flags_follow_requested_list(requested, supported, expected):
    flags = BUILD_SCRIPT["get_architecture_flags"](requested, supported)
    assert list_targets(flags) == expected.split()


def test_architecture_flags_cover_supported_torch_architectures():
    flags = BUILD_SCRIPT["get_architecture_flags"](
        None, CUDA_13_ARCHITECTURES, ["50", "70", "80", "86", "120", "120"]
    )
    assert list_targets(flags) == ["sm_80", "sm_86", "sm_120", "compute_80"]


def test_architecture_flags_with_unsupported_architecture_name_it():
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST.*'6\.1'.*supports 7\.5"):
        BUILD_SCRIPT["get_architecture_flags"]("6.1", CUDA_13_ARCHITECTURES)


def build_with_register_report(nvcc, directory, monkeypatch):
    """Build all kernels for the default architectures, and return the library and nvcc's output.

    The sources are compiled as one translation unit, which halves the time because the CUDA headers
    are parsed once for each architecture. The result is cached by the sources and the compiler.
    """
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    cache_key = cuda_cache.get_library_path(nvcc).parent.name
    library_path = CACHE_DIRECTORY / f"nvcc-{cache_key}.so"
    log_path = library_path.with_suffix(".log")
    if not log_path.exists():
        includes = (f'#include "{path}"\n' for path in sorted(OPS_DIRECTORY.glob("cuda/*.cu")))
        (directory / "cuda").mkdir()
        (directory / "cuda/all.cu").write_text("".join(includes))
        build_library = BUILD_SCRIPT["build_library"]
        monkeypatch.setitem(build_library.__globals__, "OPS_DIRECTORY", directory)
        log_path.write_text(build_library(nvcc, library_path, directory, ["-Xptxas=-v"]))
    return library_path, log_path.read_text()


def test_all_kernels_compile_without_warnings_or_spills(tmp_path, monkeypatch):
    nvcc = BUILD_SCRIPT["find_nvcc"]()
    if nvcc is None and "CI" not in os.environ:
        pytest.skip("found no nvcc")
    library_path, log = build_with_register_report(nvcc, tmp_path, monkeypatch)
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert len(spills) > 100 and set(spills) == {"0"}
    assert not re.search(r"\.cuh?\(\d+\): warning|\.h\(\d+\): warning", log)

    if not torch.cuda.is_available():
        with pytest.raises(OSError, match=r"driver|device"):
            library.load_cuda(library_path, 0)
