"""Compiles the CUDA kernels for the CPU emulation, and either library with sanitizers."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

EMULATION_DIRECTORY = Path(__file__).parent
OPS_DIRECTORY = EMULATION_DIRECTORY.parents[1] / "ops"
CACHE_DIRECTORY = EMULATION_DIRECTORY.parents[1] / "build/emulation"
CXX = os.environ.get("CXX", "g++")
COMMON_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# "undefined" includes the alignment check, which a 16-byte access must pass on a GPU.
MEMORY_SANITIZER_FLAGS = [
    "-g1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "--param=asan-instrumentation-with-call-threshold=0",  # calls compile faster than inline checks
]
# These make an implicit narrowing of an index to 32 bits a compile error.
NARROWING_FLAGS = ["-Werror=conversion", "-Wno-sign-conversion", "-Wno-float-conversion"]
RACE_DETECTOR_FLAGS = ["-fsanitize=thread"]  # races.cpp replaces ThreadSanitizer's runtime


class CompileError(Exception):
    """The compiler failed. The message is its diagnostics."""


def build_test_library(device_type, ops_directory=OPS_DIRECTORY, sanitizer=None):
    """Build a kernel library and return its path. Object files are cached by content.

    Args:
        device_type: "cpu", or "cuda" for the emulated CUDA kernels.
        ops_directory: The directory of the kernel sources.
        sanitizer: None, "memory" or, for the CUDA kernels, "races".
    """
    flags = COMMON_FLAGS + MEMORY_SANITIZER_FLAGS * (sanitizer == "memory")
    cuda_flags = NARROWING_FLAGS + RACE_DETECTOR_FLAGS * (sanitizer == "races")
    sources = sorted(ops_directory.glob("cpu/*.cpp"))
    if device_type == "cuda":
        sources = sorted(ops_directory.glob("cuda/*.cu"))
        sources += sorted(EMULATION_DIRECTORY.glob("*.cpp"))
    headers = [*sorted(ops_directory.glob("*/*.*h")), *sorted(EMULATION_DIRECTORY.rglob("*.h"))]
    includes = [f"-I{ops_directory / 'include'}", f"-isystem{EMULATION_DIRECTORY / 'include'}"]

    def compile_source(source):
        source_flags = flags + cuda_flags if source.suffix == ".cu" else flags
        arguments = [*includes, "-x", "c++", "-c", source]
        return _run_compiler_cached(".o", [source, *headers], source_flags, arguments)

    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, sources))
    # -Bsymbolic binds each library to its own symbols; others in the process have the same names.
    return _run_compiler_cached(".so", objects, flags, ["-shared", "-Wl,-Bsymbolic", *objects])


def get_sanitizer_environment():
    """Return the environment variables that Python needs to load a memory-sanitized library."""
    runtimes = (
        subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    # Recording a stack trace for each of torch's allocations is slow, and detects nothing.
    options = "detect_leaks=0:malloc_context_size=0"
    return {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


def _run_compiler_cached(suffix, inputs, flags, arguments):
    content = b"".join([*(path.read_bytes() for path in inputs), repr([CXX, flags]).encode()])
    output_path = CACHE_DIRECTORY / f"{hashlib.sha256(content).hexdigest()[:20]}{suffix}"
    with FileLock(output_path.with_suffix(".lock")):  # another worker may be building this file
        if output_path.exists():
            return output_path
        temporary_path = output_path.with_suffix(".tmp")
        command = [CXX, *flags, *arguments, "-o", temporary_path]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise CompileError(process.stderr)
        temporary_path.rename(output_path)
    return output_path
