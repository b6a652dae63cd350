"""Installs into a fresh environment, which shares only the dependencies with the current one."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.paths import REPOSITORY_ROOT

NO_COMPILER = {"CC": "no-cc", "CXX": "no-cxx", "NVCC_CCBIN": "no-cxx"}
SMOKE_TEST = """
import sys, torch, mmcv.ops, s2anet
from s2anet.engine import load_config
from s2anet.ops import box_iou_rotated
from s2anet.ops.backend import get_backend
from s2anet.ops.cuda_cache import SOURCE_DIRECTORY
assert s2anet.__file__.startswith(sys.prefix)
assert load_config("s2anet_r18_fpn_tiny").filename.startswith(sys.prefix)
for _ in range(2):
    assert box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5)).item() == 1
assert {"build_cuda.py", "launch.cuh", "s2anet.h"} <= {f.name for f in SOURCE_DIRECTORY.rglob("*")}
assert SOURCE_DIRECTORY.is_relative_to(sys.prefix)
print(get_backend(torch.device("cpu")).name)
"""


def run_process(*command, cwd=None, **env):
    process = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "build", "site", "data", "work_dirs"
    )
    return shutil.copytree(REPOSITORY_ROOT, tmp_path / "source", ignore=ignored)


def install_and_run(directory, requirement, **env):
    venv.create(directory / "env", symlinks=True)
    python = directory / "env/bin/python"
    (site,) = directory.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"
    run_process(python, "-m", "pip", "install", *flags, requirement, cwd=directory, **env)
    assert run_process(directory / "env/bin/s2anet", "--version").stdout.startswith("s2anet ")
    return run_process(python, "-c", SMOKE_TEST, cwd=directory)


def test_wheel_built_from_sdist_has_compiled_kernels(source, tmp_path):
    # Packaging does not depend on optimization, which takes most of the build's time.
    compiler = tmp_path / "unoptimized-c++"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    env = dict.fromkeys(("CC", "CXX"), str(compiler))
    env |= {"TORCH_CUDA_ARCH_LIST": "8.0", "NVCC_APPEND_FLAGS": "-Xcicc -O0 -Xptxas -O0"}
    run_process(sys.executable, "-m", "build", "--no-isolation", source, **env)
    (wheel,) = source.glob("dist/*-py3-none-*.whl")
    has_nvcc = runpy.run_path(source / "ops/build_cuda.py")["find_nvcc"]() is not None
    assert ("s2anet/ops/libs2anet_cuda.so" in zipfile.ZipFile(wheel).namelist()) == has_nvcc
    process = install_and_run(tmp_path, wheel)
    assert process.stdout.strip() == "compiled CPU kernels" and "reference" not in process.stderr


def test_git_install_without_compiler_uses_reference_ops(source, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run_process(*git, *step, cwd=source)
    process = install_and_run(tmp_path, f"git+{source.as_uri()}", **NO_COMPILER)
    assert process.stdout.strip() == "PyTorch reference implementation"
    assert process.stderr.count("no working C++17 compiler") == 1


def test_required_cuda_build_without_compiler_fails(source):
    env = os.environ | NO_COMPILER | {"S2ANET_CUDA": "1"}
    command = [sys.executable, "setup.py", "build_ext"]
    process = subprocess.run(command, cwd=source, env=env, capture_output=True, text=True)
    assert process.returncode != 0 and "nvcc" in process.stderr
