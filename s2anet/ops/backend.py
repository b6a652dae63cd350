"""Selects between the compiled kernels and their PyTorch reference implementation."""

import ctypes
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch

from s2anet.ops import cuda_cache, library, reference
from s2anet.ops.cpu.kernels import CpuKernels
from s2anet.ops.cuda_kernels import CudaKernels
from s2anet.ops.native import Kernels

Backend = Kernels | ModuleType

REINSTALL_COMMAND = "pip install --no-cache-dir --force-reinstall --no-deps ."
INSTALL_NVCC_COMMAND = 'pip install ".[cuda]"'
CUDA_NOT_BUILT_MESSAGE = (
    "s2anet's CUDA kernels are not built, so its much slower reference ops run. "
    f"In the s2anet source directory, run: {INSTALL_NVCC_COMMAND}"
)
INSTALL_HINTS = {
    "cpu": f"With a C++17 compiler installed, run in the source directory: {REINSTALL_COMMAND}",
    "cuda": (
        "They require g++ and the nvcc of a CUDA version that the driver supports: "
        f"{INSTALL_NVCC_COMMAND} installs the nvcc of CUDA 13; for a driver before 580 or a GPU "
        "before Turing, set CUDA_HOME to CUDA 12"
    ),
}
_backend_overrides: list[Backend] = []


def get_backend(device: torch.device) -> Backend:
    """Return the backend for `device`, and warn once if it is the reference implementation."""
    if _backend_overrides:
        return _backend_overrides[-1]
    backend, fallback_reason = select_backend(device)
    if fallback_reason:
        _warn_once(fallback_reason)
    return backend


def bind_kernel(name: str) -> Callable[..., Any]:
    """Return a function that calls kernel `name` on the backend of its first argument's device.

    The function makes its tensor arguments contiguous.
    """

    def call_kernel(*args: Any) -> Any:
        kernel = getattr(get_backend(args[0].device), name)
        return kernel(*(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args))

    return call_kernel


def select_backend(device: torch.device) -> tuple[Backend, str | None]:
    """Return the backend for `device`, and the reason if it is the reference implementation.

    S2ANET_KERNELS=reference selects the reference implementation on every device.
    """
    if (setting := os.environ.get("S2ANET_KERNELS")) == "reference":
        return reference, f"S2ANET_KERNELS={setting} is set, so the slower reference ops run."
    return load_compiled_backend(device)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Run every operator on `backend`.

    The override applies to all threads, because autograd runs backward passes on separate threads.
    """
    _backend_overrides.append(backend)
    try:
        yield
    finally:
        _backend_overrides.pop()


@cache  # one entry for each device
def load_compiled_backend(device: torch.device) -> tuple[Backend, str | None]:
    """Return the compiled kernels for `device`, or the reference implementation and the reason."""
    device_type = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    consequence = "so the ops run on their slower PyTorch reference implementation"
    if device_type not in INSTALL_HINTS:
        cause = f"s2anet has no compiled kernels for {device_type}"
        return reference, f"{cause}, {consequence}. No action is needed."
    try:
        if device_type == "cpu":
            return CpuKernels(library.load_cpu(library.get_installed_path(device_type))), None
        with torch.cuda.device(device):
            loaded = _load_cuda(torch.cuda.current_device())
        return (CudaKernels(loaded), None) if loaded else (reference, CUDA_NOT_BUILT_MESSAGE)
    except OSError as error:
        cause = f"s2anet cannot use its {device_type.upper()} kernels ({error})"
        return reference, f"{cause}, {consequence}. {INSTALL_HINTS[device_type]}"


def _load_cuda(device: int) -> ctypes.CDLL | None:
    """Load the installed library, or else the first cached or new build that runs on `device`.

    Returns None if there is neither an installed library nor a compiler.
    """
    error_messages = []
    if (installed_library := library.get_installed_path("cuda")).exists():
        try:
            return library.load_cuda(installed_library, device)
        except OSError as error:
            error_messages.append(str(error))
    for nvcc in sorted(cuda_cache.list_compilers(), key=lambda nvcc: not cuda_cache.is_built(nvcc)):
        try:
            return library.load_cuda(cuda_cache.build_once(nvcc), device)
        except (OSError, ValueError) as error:  # ValueError: invalid TORCH_CUDA_ARCH_LIST
            error_messages.append(" ".join(str(error).split()))
    if error_messages:
        raise OSError("; ".join(dict.fromkeys(error_messages)))
    return None


@cache
def _warn_once(fallback_reason: str) -> None:
    # Data loader workers and the other local ranks would repeat the warning.
    if multiprocessing.parent_process() is None and os.environ.get("LOCAL_RANK", "0") == "0":
        warnings.warn(fallback_reason, stacklevel=2)
