"""Finds and loads the compiled libraries, whose C ABI is ops/include/s2anet.h."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

ABI_VERSION = 9
INSTRUCTION_SETS = {"AVX2": 1, "AVX512": 2}


class Call(ctypes.Structure):
    """`s2anet_call`: the dtype, device, stream and workspace of one kernel call."""

    _fields_ = (
        ("dtype", c_int32),
        ("device", c_int32),
        ("stream", c_void_p),
        ("workspace", c_void_p),
    )


class Sampling(ctypes.Structure):
    """`s2anet_sampling`: the shape of one chunk of samples."""

    _fields_ = (
        ("height", c_int64),
        ("width", c_int64),
        ("groups", c_int64),
        ("group_channels", c_int64),
        ("tap_count", c_int64),
        ("rows_per_image", c_int64),
        ("first_row", c_int64),
        ("row_count", c_int64),
    )


class Patches(ctypes.Structure):
    """`s2anet_patches`: the arrays that describe a batch of mosaics."""

    _fields_ = (
        ("image_count", c_int64),
        ("image_size", c_int64),
        ("grid_size", c_int64),
        ("pool_bytes", c_int64),
        ("pool", c_void_p),
        ("tiles", c_void_p),
        ("affines", c_void_p),
        ("colors", c_void_p),
    )


_SAMPLING = POINTER(Sampling)
_WINOGRAD_INPUT = [c_void_p, c_int64, c_int64, c_int64, c_void_p, c_int64]
# The argument types of each kernel after its `Call`.
SIGNATURES: dict[str, list[Any]] = {
    "gather": [_SAMPLING, *[c_void_p] * 4],
    "scatter": [_SAMPLING, *[c_void_p] * 4],
    "gather_backward_points": [_SAMPLING, *[c_void_p] * 6],
    "tap_points": [c_void_p, c_int64, c_int32, c_int32, c_double, c_void_p],
    "overlap_matrix": [c_void_p, c_int64, c_void_p, c_int64, c_int32, c_void_p],
    "overlap_pairs": [c_void_p, c_void_p, c_int64, c_int32, c_void_p],
    "overlap_pairs_backward": [c_void_p, c_void_p, c_int64, c_int32, *[c_void_p] * 3],
    "match": [c_int64, c_void_p, c_int64, c_void_p, c_int64, c_double, *[c_void_p] * 3],
    "find_enclosing_boxes": [*[c_int64, c_void_p] * 2, c_void_p, c_int64, c_int64, c_void_p],
    "warp_patches": [POINTER(Patches), c_void_p],
    "nms": [c_void_p, c_void_p, c_int64, c_double, c_void_p],
}
CPU_SIGNATURES: dict[str, list[Any]] = {
    "sampled_conv": [_SAMPLING, *[c_void_p] * 4, c_int64, c_void_p],
    "sampled_conv_backward": [_SAMPLING, *[c_void_p] * 5, c_int64, c_int64, c_void_p, c_void_p],
    "relu_max_pool": [c_void_p, c_int64, c_int64, c_int64, c_void_p, c_void_p],
    "winograd_conv": [*_WINOGRAD_INPUT, c_void_p, c_void_p, c_int64, c_int32, c_int32, c_void_p],
    "winograd_transform_input": [*_WINOGRAD_INPUT, c_void_p],
    "winograd_transform_grad": [*_WINOGRAD_INPUT, c_void_p],
}
CUDA_SIGNATURES: dict[str, list[Any]] = {
    "build_inverse_index": [_SAMPLING, c_void_p, c_int32, c_void_p, c_void_p],
    "gather_transposed": [_SAMPLING, *[c_void_p] * 5, c_int64, c_int64, c_void_p],
}


def get_installed_path(device_type: str) -> Path:
    """Return the path of the installed library for `device_type`. The file may not exist."""
    suffix = ".dll" if os.name == "nt" else ".so"
    return Path(__file__).with_name(f"libs2anet_{device_type}{suffix}")


def load_cpu(path: Path) -> ctypes.CDLL:
    """Load and configure the CPU library at `path`. Raise OSError if it cannot be used."""
    library = _open_library(path, "the installation found no working C++17 compiler")
    # Using torch's choice also respects its ATEN_CPU_CAPABILITY variable.
    instruction_set = INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), 0)
    library.s2anet_configure.restype = None
    library.s2anet_configure(find_torch_thread_pool(), instruction_set)
    return library


def load_cuda(path: Path, device: int) -> ctypes.CDLL:
    """Load the CUDA library at `path` and make `device` current. Raise OSError if it cannot run."""
    library = _open_library(path, f"{path} does not exist")
    library.s2anet_probe.restype = c_char_p
    if error := library.s2anet_probe(device):
        raise OSError(error.decode())
    return library


def _open_library(path: Path, missing_message: str) -> ctypes.CDLL:
    if not path.exists():
        raise OSError(missing_message)
    library = ctypes.CDLL(str(path))
    if library.s2anet_abi_version() != ABI_VERSION:
        raise OSError(f"{path} was built for another version of s2anet")
    library.s2anet_get_workspace_bytes.argtypes = [c_int64]
    library.s2anet_get_workspace_bytes.restype = c_int64
    device_signatures = CUDA_SIGNATURES if hasattr(library, "s2anet_probe") else CPU_SIGNATURES
    for name, argument_types in (SIGNATURES | device_signatures).items():
        kernel = getattr(library, f"s2anet_{name}")
        kernel.argtypes, kernel.restype = [POINTER(Call), *argument_types], c_char_p
    return library


def find_torch_thread_pool() -> c_void_p | None:
    """Return the address of `torch_parallel_for`, which respects `torch.set_num_threads`."""
    # On Linux and macOS, a handle also resolves the symbols of the library's dependencies.
    library_name = "torch_cpu.dll" if os.name == "nt" else torch._C.__file__
    function = getattr(ctypes.CDLL(library_name), "torch_parallel_for", None)
    return None if function is None else ctypes.cast(function, c_void_p)
