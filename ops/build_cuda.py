"""Finds nvcc and compiles ops/cuda with it, for setup.py, the kernel cache and the tests.

Run as a script, it installs the `cuda` extra into the Python environment if there is no nvcc.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

OPS_DIRECTORY = Path(__file__).resolve().parent
# NVIDIA's wheels, for an environment without torch, which pins its own cuda-toolkit. The CUDA 12
# wheels have no nvcc, and 13.0 fails on glibc 2.42.
COMPILER_WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.2.*"
# One binary covers a major compute capability. Those that nvcc does not support are skipped.
DEFAULT_ARCHITECTURES = ("60", "70", "75", "80", "90", "100", "110", "120")
# The family names that torch accepts in TORCH_CUDA_ARCH_LIST.
ARCHITECTURE_FAMILIES = {
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
}
NVCC_FLAGS = [
    *("-std=c++17", "-O3", f"-I{OPS_DIRECTORY / 'include'}"),
    "-fmad=false",  # makes the IoU bitwise identical in every kernel
    *([] if os.name == "nt" else ["-Xcompiler=-fPIC,-fvisibility=hidden"]),
]


def find_nvcc(wheels_only: bool = False) -> str | None:
    """Return the first result of `find_all_nvcc`, or None if there is no nvcc."""
    return next(iter(find_all_nvcc(wheels_only)), None)


def find_all_nvcc(wheels_only: bool = False) -> list[str]:
    """Return each nvcc in CUDA_HOME, CUDA_PATH, PATH, /usr/local/cuda and NVIDIA's wheels.

    With `wheels_only`, only the wheels are searched.
    """
    toolkit_roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    # None makes shutil.which search PATH.
    system_paths = [*(f"{root}/bin" for root in toolkit_roots if root), None, "/usr/local/cuda/bin"]
    wheel_paths = [f"{directory}/nvidia/cu13/bin" for directory in sys.path]
    search_paths = wheel_paths if wheels_only else [*system_paths, *wheel_paths]
    candidates = (shutil.which("nvcc", path=directory) for directory in search_paths)
    return list({Path(nvcc).resolve(): nvcc for nvcc in candidates if nvcc}.values())


def get_architecture_flags(
    requested: str | None, supported: Sequence[str], preferred: Sequence[str] = ()
) -> list[str]:
    """Return nvcc's -gencode flags.

    Args:
        requested: A TORCH_CUDA_ARCH_LIST such as "8.6;9.0+PTX".
        supported: The architectures that nvcc supports, such as "86".
        preferred: The architectures to build if none is requested. If nvcc supports none of them,
            DEFAULT_ARCHITECTURES apply.
    """
    if not (requested or "").strip():
        usable = [name for name in sorted(supported, key=int) if int(name) >= 60]
        binaries = [name for name in usable if name in preferred]
        binaries = binaries or [name for name in usable if name in DEFAULT_ARCHITECTURES]
        # The kernels use no newer feature, so any later GPU can JIT-compile this PTX. That needs a
        # driver as new as nvcc, whereas a binary runs on any driver of nvcc's major version.
        ptx = binaries[:1]
    else:
        expanded = re.sub(
            r"\w+", lambda word: ARCHITECTURE_FAMILIES.get(word[0], word[0]), requested or ""
        )
        binaries, ptx = [], []
        for entry in re.findall(r"[^;,\s]+", expanded):
            match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
            if entry.startswith(("Kepler", "Maxwell")) or (match and int(match[1]) < 6):
                continue  # no float64 atomicAdd; these GPUs use the reference ops
            if not match or match[1] + match[2] not in supported:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST: cannot build for {entry!r}; this nvcc supports "
                    + ", ".join(f"{name[:-1]}.{name[-1]}" for name in supported)
                )
            binaries.append("".join(match.groups()[:3]))
            ptx += binaries[-1:] if match[4] else []
    targets = [(name, "sm") for name in binaries] + [(name, "compute") for name in ptx]
    return [
        f"-gencode=arch=compute_{name},code={prefix}_{name}"
        for name, prefix in dict.fromkeys(targets)
    ]


def run_nvcc(nvcc: str, *arguments: str | Path) -> str:
    """Run `nvcc` with `arguments` and return its output. Raise OSError if it fails."""
    process = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise OSError(f"{nvcc} failed:\n{process.stdout}{process.stderr}")
    return process.stdout + process.stderr


def get_target_flags(nvcc: str, preferred: Sequence[str] = ()) -> list[str]:
    """Return the -gencode flags for TORCH_CUDA_ARCH_LIST, or else for `preferred` architectures."""
    supported = re.findall(r"compute_(\d+)", run_nvcc(nvcc, "--list-gpu-arch"))
    return get_architecture_flags(os.environ.get("TORCH_CUDA_ARCH_LIST"), supported, preferred)


def build_library(
    nvcc: str,
    library: Path,
    build_directory: Path,
    extra_flags: Sequence[str] = (),
    preferred_architectures: Sequence[str] = (),
) -> str:
    """Build the library, with the CUDA runtime linked statically, and return nvcc's output.

    Args:
        nvcc: The compiler's path.
        library: The path of the library to write.
        build_directory: The directory for object files.
        extra_flags: Additional compiler flags.
        preferred_architectures: The architectures to build if TORCH_CUDA_ARCH_LIST is not set.
    """
    flags = [*NVCC_FLAGS, *get_target_flags(nvcc, preferred_architectures)]
    for directory in (library.parent, build_directory):
        directory.mkdir(parents=True, exist_ok=True)
    sources = sorted(OPS_DIRECTORY.glob("cuda/*.cu"))
    objects = {source: build_directory / f"{source.stem}.o" for source in sources}

    def compile_source(source: Path) -> str:
        return run_nvcc(nvcc, *flags, *extra_flags, "-c", source, "-o", objects[source])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        log = "".join(pool.map(compile_source, sources))
    wheel_libraries = Path(nvcc).parents[1] / "lib"  # nvcc searches only lib64
    link_flags = "-shared", "-cudart=static", f"-L{wheel_libraries}", "-o", library
    return log + run_nvcc(nvcc, *flags, *link_flags, *objects.values())


if __name__ == "__main__" and not find_nvcc():
    requirements = [
        line.partition(";")[0] for line in metadata.requires("s2anet") or () if '"cuda"' in line
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *requirements], check=True)
