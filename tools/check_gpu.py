"""Check s2anet on a GPU. For a GPU machine with torch and no network, prepare a bundle here:

    python tools/check_gpu.py --bundle DIRECTORY --data DOTA [--installed FILE] [--python 3.12]

There, `python DIRECTORY/check_gpu.py` tests the ops, trains, predicts, benchmarks and reports.

Without --bundle, this builds the checkout's kernels for this machine's GPUs, replacing its CUDA
library, and runs the op tests and benchmarks. That needs torch and a C++ compiler. pip installs the
other dependencies in build/check_gpu, with nvcc if it is missing or S2ANET_CUDA=pypi is set.
Positional arguments are then a prefix for the test command:

    python tools/check_gpu.py compute-sanitizer --error-exitcode 1
"""

import argparse
import os
import runpy
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import torch

CHECKOUT = Path(__file__).resolve().parents[1]
DEPENDENCY_DIRECTORY = CHECKOUT / "build" / "check_gpu"
# The packages that tests/conftest.py and tests/ops import besides torch, by module name.
TEST_DEPENDENCIES = {
    "cv2": "opencv-python-headless",
    **{name: name for name in ("numpy", "platformdirs", "pytest", "rich", "shapely")},
}
LOAD_KERNELS_SCRIPT = """
import sys, torch
from s2anet.ops.backend import load_compiled_backend
sys.exit(load_compiled_backend(torch.device("cuda", 0))[1])
"""


def run_command(*command: str, **env: str) -> None:
    """Run `command` in the checkout with the extra variables `env`, and exit if it fails."""
    path = os.pathsep.join(
        [str(CHECKOUT), str(DEPENDENCY_DIRECTORY), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    env = os.environ | {"PYTHONPATH": path} | env
    if status := subprocess.run(command, cwd=CHECKOUT, env=env).returncode:
        sys.exit(status)


def build_kernels(capabilities: set[tuple[int, int]]) -> None:
    """Install the missing dependencies, and build the kernels for these compute `capabilities`."""
    sys.path.insert(0, str(DEPENDENCY_DIRECTORY))
    cuda = runpy.run_path(str(CHECKOUT / "ops" / "build_cuda.py"))
    missing = [package for name, package in TEST_DEPENDENCIES.items() if not util.find_spec(name)]
    if not util.find_spec("setuptools") or int(metadata.version("setuptools").split(".")[0]) < 77:
        missing.append("setuptools>=77")
    wheels_only = os.environ.get("S2ANET_CUDA") == "pypi"
    if not cuda["find_nvcc"](wheels_only=wheels_only):
        missing.append(cuda["COMPILER_WHEELS"])
    if missing:
        run_command(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            f"--target={DEPENDENCY_DIRECTORY}",
            *missing,
        )
    architectures = ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities))
    command = sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"
    run_command(
        *command, S2ANET_CUDA="pypi" if wheels_only else "1", TORCH_CUDA_ARCH_LIST=architectures
    )
    run_command(sys.executable, "-c", LOAD_KERNELS_SCRIPT)


def check_checkout(prefix: list[str]) -> None:
    """Build the kernels and run the GPU op tests under `prefix`, or else the benchmarks too."""
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} detects no GPU")
    build_kernels(set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))))
    # torch's allocator would hide an out-of-bounds access from a sanitizer.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if prefix else {}
    selection = "gpu and not slow and not heavy" if prefix else "gpu"
    pytest = sys.executable, "-m", "pytest", "-q", "tests/ops", "--ignore=tests/ops/cuda"
    run_command(*prefix, *pytest, "-m", selection, **env)
    for benchmark in () if prefix else ("align_conv", "speed"):
        run_command(sys.executable, f"tools/benchmarks/{benchmark}.py", "--device", "cuda")


def main() -> None:
    """Check the checkout, or prepare a bundle."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--bundle", type=Path, metavar="DIRECTORY", help="a new directory")
    parser.add_argument("--data", type=Path, metavar="DIR", help="tiles, in train/ and val/")
    parser.add_argument(
        "--installed", type=Path, metavar="FILE", help="the GPU machine's `pip list`"
    )
    version = "{}.{}".format(*sys.version_info)
    parser.add_argument(
        "--python", default=version, help="the GPU machine's Python version; default: %(default)s"
    )
    parser.add_argument("prefix", nargs=argparse.REMAINDER, help="a command to run the tests under")
    args = parser.parse_args()
    if not (args.bundle or args.data or args.installed):
        check_checkout(args.prefix)
    elif args.bundle and args.data and not args.prefix:
        from gpu_bundle.prepare import prepare_bundle

        prepare_bundle(args.bundle, args.data, args.installed, args.python)
    else:
        parser.error("a bundle requires --bundle and --data, and takes no prefix")


if __name__ == "__main__":
    main()
