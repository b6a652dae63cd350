"""Building the CUDA kernels on first use, with a fake nvcc. test_nvcc.py runs the real one."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from s2anet.ops import backend, cuda_cache, library

FAKE_NVCC_SCRIPT = """#!/bin/sh
case "$*" in
  --version) echo {version} ;;
  --list-gpu-arch) echo compute_75 compute_80 compute_90 ;;
  *-shared*) echo >> "$0.links"; all="$*"
    until [ "$1" = -o ]; do shift; done
    printf half > "$2"; sleep 0.1; echo "$all" > "$2" ;;
  *) {compile} ;;
esac
"""


@pytest.fixture
def write_fake_nvcc(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a", "compute_90"])

    def write_script(version="13.2", compile="true"):
        (script := tmp_path / f"nvcc-{version}").write_text(
            FAKE_NVCC_SCRIPT.format(version=version, compile=compile)
        )
        script.chmod(0o755)
        return str(script)

    return write_script


def test_build_once_with_concurrent_ranks_builds_once_for_torch_architectures(write_fake_nvcc):
    compiler = write_fake_nvcc()
    with ThreadPoolExecutor(4) as pool:
        (link_arguments,) = set(
            pool.map(lambda _: cuda_cache.build_once(compiler).read_text(), range(4))
        )
    assert Path(f"{compiler}.links").read_text() == "\n"
    assert all(f"code={name} " in link_arguments for name in ("sm_80", "sm_90", "compute_80"))
    assert "sm_75" not in link_arguments


def test_library_path_depends_on_sources_compiler_and_architectures(
    write_fake_nvcc, monkeypatch, tmp_path
):
    library_paths = [
        cuda_cache.get_library_path(write_fake_nvcc()),
        cuda_cache.get_library_path(write_fake_nvcc("13.3")),
    ]
    sources = shutil.copytree(cuda_cache.SOURCE_DIRECTORY, tmp_path / "sources")
    monkeypatch.setattr(cuda_cache, "SOURCE_DIRECTORY", sources)
    assert cuda_cache.get_library_path(write_fake_nvcc()) == library_paths[0]
    for file in ("cuda/launch.cuh", "include/s2anet.h"):
        (sources / file).write_text("changed")
        library_paths.append(cuda_cache.get_library_path(write_fake_nvcc()))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert len({*library_paths, cuda_cache.get_library_path(write_fake_nvcc())}) == 5


def test_load_cuda_with_failing_compiler_uses_next_compiler(
    write_fake_nvcc, monkeypatch, tmp_path, capsys
):
    broken_nvcc, working_nvcc = write_fake_nvcc("13.0", "echo no rsqrt; exit 1"), write_fake_nvcc()
    monkeypatch.setattr(library, "get_installed_path", lambda device_type: tmp_path / "none")
    monkeypatch.setattr(library, "load_cuda", lambda path, device: path)
    monkeypatch.setattr(cuda_cache, "list_compilers", lambda: [broken_nvcc])
    with pytest.raises(OSError, match=r"^\S+nvcc-13.0 failed; see \S+$") as raised:
        backend._load_cuda(0)
    assert "no rsqrt" in Path(str(raised.value).split()[-1]).read_text()

    monkeypatch.setattr(cuda_cache, "list_compilers", lambda: [broken_nvcc, working_nvcc])
    assert backend._load_cuda(0) == cuda_cache.get_library_path(working_nvcc)
    capsys.readouterr()
    assert backend._load_cuda(0).exists() and "Building" not in capsys.readouterr().out
