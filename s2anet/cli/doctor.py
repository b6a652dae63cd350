"""`s2anet doctor`: diagnose the installation."""

import platform
from argparse import ArgumentParser, Namespace
from importlib import import_module, metadata
from pathlib import Path

from s2anet.errors import UserError
from s2anet.utils.console import print_message
from s2anet.version import __version__

HELP = "Show versions and each device's backend, and check the kernels against the reference ops."
PACKAGES = ("torch", "mmdet", "mmcv-lite", "mmcv", "mmengine", "numpy", "shapely")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `s2anet doctor` to `parser`."""
    parser.add_argument(
        "--build-cuda", action="store_true", help="build and cache the CUDA kernels; needs no GPU"
    )


def run(args: Namespace) -> None:
    """Print versions, test each device's kernels, and raise `UserError` if any is incorrect."""
    import torch

    from s2anet.ops import cuda_cache, library, self_check
    from s2anet.ops.backend import select_backend, use_backend

    python_version = platform.python_version()
    print_message(f"s2anet {__version__}, Python {python_version}, {platform.platform()}")
    versions = {package.name: package.version for package in metadata.distributions()}
    print_message(", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions))

    if args.build_cuda:
        print_message(f"The CUDA kernels are in {_build_cuda_kernels()}")

    capability = torch.backends.cpu.get_cpu_capability()
    devices = {"cpu": f"{capability}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        devices[f"cuda:{index}"] = torch.cuda.get_device_name(index)
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    failures = []
    for name, description in devices.items():
        backend, fallback_reason = select_backend(torch.device(name))
        print_message(f"{name} ({description}): {backend.name}", "bold")
        if fallback_reason:
            print_message(f"  {fallback_reason}")
        with use_backend(backend):
            checks = self_check.check_kernels(torch.device(name))
        for kernel in dict.fromkeys(check.kernel for check in checks):
            results = [check for check in checks if check.kernel == kernel]
            status = "ok" if all(check.passed for check in results) else "WRONG"
            errors = (f"{str(r.dtype).removeprefix('torch.')} {r.difference:.0e}" for r in results)
            print_message(f"  {kernel:<20}{status:<7}{', '.join(errors)}")
            if status != "ok":
                failures.append(f"{kernel} on {name}")
    if not torch.cuda.is_available():
        is_cached = any(map(cuda_cache.is_built, cuda_cache.list_compilers()))
        state = "built" if is_cached or library.get_installed_path("cuda").exists() else "not built"
        print_message(f"torch detects no CUDA device. The CUDA kernels are {state}.")

    if failures:
        raise UserError(f"these kernels give incorrect results: {'; '.join(failures)}")
    import_module("s2anet.engine")
    print_message("mmdet and the plugin were imported successfully.")


def _build_cuda_kernels() -> Path:
    from s2anet.ops import backend, cuda_cache

    errors = []
    for nvcc in cuda_cache.list_compilers():
        try:
            return cuda_cache.build_once(nvcc)
        except (OSError, ValueError) as error:
            errors.append(str(error))
    hint = f"nvcc was not found. In the s2anet directory, run: {backend.INSTALL_NVCC_COMMAND}"
    raise UserError("; ".join(errors) or hint)
