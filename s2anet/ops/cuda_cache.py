"""Builds the CUDA kernels on first use if the installation has none, and caches the library.

    <cache>/kernels/<hash of the sources, the compiler and the architectures>/libs2anet_cuda.so

One process builds under a file lock, and the library is moved into the cache atomically.
"""

import hashlib
import os
import runpy
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from s2anet.ops.library import get_installed_path
from s2anet.utils.cache import get_cache_root
from s2anet.utils.console import print_message

BUILD_SCRIPT = "build_cuda.py"
# A wheel ships the sources in the package; a checkout has them at its top level.
SOURCE_DIRECTORY = Path(__file__).with_name("sources")
if not SOURCE_DIRECTORY.exists():
    SOURCE_DIRECTORY = Path(__file__).parents[2] / "ops"


def list_compilers() -> list[str]:
    """Return the paths of all available nvcc compilers, or none if S2ANET_CUDA=0."""
    return [] if os.environ.get("S2ANET_CUDA") == "0" else _load_build_script()["find_all_nvcc"]()


def get_library_path(nvcc: str) -> Path:
    """Return the cache path of the library that `nvcc` builds. The file may not exist yet."""
    script, digest = _load_build_script(), hashlib.sha256()
    patterns = "cuda/*", "include/*", BUILD_SCRIPT
    for file in sorted(file for pattern in patterns for file in SOURCE_DIRECTORY.glob(pattern)):
        digest.update(file.name.encode() + file.read_bytes())
    version = script["run_nvcc"](nvcc, "--version")
    flags = script["get_target_flags"](nvcc, _list_architectures())
    digest.update(repr((version, flags)).encode())
    return get_cache_root() / "kernels" / digest.hexdigest()[:20] / get_installed_path("cuda").name


def is_built(nvcc: str) -> bool:
    """Return whether the cache has the library that `nvcc` builds."""
    with suppress(OSError, ValueError):  # the build reports these errors
        return get_library_path(nvcc).exists()
    return False


def build_once(nvcc: str) -> Path:
    """Return the path of the cached library, building it with `nvcc` if it is missing."""
    library_path = get_library_path(nvcc)
    if library_path.exists():
        return library_path
    library_path.parent.mkdir(parents=True, exist_ok=True)
    print_message(
        f"Building and caching the CUDA kernels with {nvcc}. This may take a few minutes."
    )
    with FileLock(library_path.with_suffix(".lock")):
        if not library_path.exists():  # another process may have built it meanwhile
            _build_library(nvcc, library_path)
    return library_path


def _build_library(nvcc: str, library_path: Path) -> None:
    build_library, architectures = _load_build_script()["build_library"], _list_architectures()
    with tempfile.TemporaryDirectory(dir=library_path.parent) as directory:
        output = Path(directory, library_path.name)
        try:
            build_library(nvcc, output, output.parent, preferred_architectures=architectures)
        except OSError as error:
            (log_path := library_path.with_name("build.log")).write_text(str(error))
            raise OSError(f"{nvcc} failed; see {log_path}") from error
        output.replace(library_path)


def _list_architectures() -> list[str]:
    """Return the architectures that torch was built for, such as "90" for sm_90a."""
    return [name.partition("_")[2].rstrip("af") for name in torch.cuda.get_arch_list()]


@cache
def _load_build_script() -> dict[str, Any]:
    """Return the globals of build_cuda.py, which is a script so that setup.py can run it too."""
    return runpy.run_path(str(SOURCE_DIRECTORY / BUILD_SCRIPT))
