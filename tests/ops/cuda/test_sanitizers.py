"""Runs the operator tests under the memory and race sanitizers, and on injected bugs."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import pytest
import torch

from s2anet.ops.library import INSTRUCTION_SETS
from tests.emulation.build import (
    OPS_DIRECTORY,
    CompileError,
    build_test_library,
    get_sanitizer_environment,
)
from tests.support.paths import REPOSITORY_ROOT

PYTEST_OPTIONS = [
    *("-xq", "--tb=long", "--capture=no", "-p", "no:cacheprovider"),
    *("-m", "not slow and not heavy and not gpu"),
    "--ignore=tests/ops/cuda",  # this module must not run itself
]


@pytest.fixture(scope="session")
def run_op_tests(tmp_path_factory):
    """A function that runs the selected tests in a new process, and returns status and output."""

    @cache
    def start_server(uses_address_sanitizer):
        server = subprocess.Popen(
            [sys.executable, "-m", "tests.ops.cuda.fork_server"],
            cwd=REPOSITORY_ROOT,
            env=os.environ | (get_sanitizer_environment() if uses_address_sanitizer else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return servers.enter_context(server)

    def run_tests(target, selection, sanitizer, **libraries):
        directory = tmp_path_factory.mktemp("op_tests")
        log_path = directory / "output.log"
        request = {
            "arguments": [*PYTEST_OPTIONS, f"--basetemp={directory}/tmp", "-k", selection, target],
            "env": {name: str(path) for name, path in libraries.items()},
            "log_path": str(log_path),
        }
        server = start_server(sanitizer == "memory")
        print(json.dumps(request), file=server.stdin, flush=True)
        return int(server.stdout.readline()), log_path.read_text()

    with ExitStack() as servers:
        yield run_tests


def copy_patched_sources(directory, file, original, replacement, count=1):
    """Copy ops/ into `directory`, replacing the `count` occurrences of `original` in `file`."""
    ops_directory = shutil.copytree(OPS_DIRECTORY, directory / "ops")
    source = (ops_directory / file).read_text()
    assert source.count(original) == count
    (ops_directory / file).write_text(source.replace(original, replacement))
    return ops_directory


def test_op_tests_under_memory_sanitizers_pass(run_op_tests, tmp_path):
    # With a constant instruction set, the compiler skips the two variants that would not run.
    instruction_set = INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), 0)
    cpu_sources = copy_patched_sources(
        tmp_path, "cpu/runtime.h", "instruction_set ==", f"{instruction_set} ==", count=2
    )
    status, output = run_op_tests(
        "tests/ops",
        "emulated or compiled",
        "memory",
        TEST_CPU_LIBRARY=build_test_library("cpu", cpu_sources, "memory"),
        TEST_EMULATED_LIBRARY=build_test_library("cuda", sanitizer="memory"),
    )
    assert status == 0, output[-5000:]


def test_op_tests_under_race_detector_pass(run_op_tests):
    status, output = run_op_tests(
        "tests/ops",
        "emulated and not points_on_grid",  # the large case of that test would take minutes
        "races",
        TEST_EMULATED_LIBRARY=build_test_library("cuda", sanitizer="races"),
    )
    assert status == 0, output[-5000:]


class InjectedBug(NamedTuple):
    """A text replacement in one file of ops/cuda, and the test that must detect it."""

    file: str
    original: str
    replacement: str
    test: str
    sanitizer: str | None
    expected_output: str


INJECTED_BUGS = {
    "wrong image for a chunk": InjectedBug(
        "sampling.cu",
        "shape.first_row + index / (",
        "index / (",
        "test_convolution.py::test_align_conv_equals_loop",
        None,
        "AssertionError: Tensor-likes are not close",
    ),
    "out-of-bounds write that changes no result": InjectedBug(
        "nms.cu",
        "i < count; i += get_grid_stride()) keep[i] = 1",
        "i <= count; i += get_grid_stride()) keep[i] = 1",
        "test_boxes.py::test_nms_equals_greedy_loop",
        "memory",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "missing barrier": InjectedBug(
        "nms.cu",
        "  __syncthreads();\n  if (threadIdx.x == 0)",
        "  if (threadIdx.x == 0)",
        "test_boxes.py::test_nms_equals_greedy_loop",
        None,
        "AssertionError",
    ),
    "non-atomic addition": InjectedBug(
        "sampling.cu",
        "atomicAdd(grad_features + sample.offset[k] + c, sample.get_weight(k) * grad)",
        "grad_features[sample.offset[k] + c] += sample.get_weight(k) * grad",
        "test_convolution.py::test_deform_conv_equals_loop",
        "races",
        "a data race",
    ),
    "non-atomic maximum": InjectedBug(
        "match.cu",
        "atomicMax(state.best_matches + j, pack_match(iou, i))",
        "state.best_matches[j] = maximum(state.best_matches[j], pack_match(iou, i))",
        "test_boxes.py::test_match_boxes_equals_dense_iou_matrix",
        "races",
        "a data race",
    ),
    "objects of the first image for every image": InjectedBug(
        "match.cu",
        "anchor_count() + (image + 1) * objects_per_image",
        "anchor_count() + objects_per_image",
        "test_batched.py::test_match_boxes_batched_equals_per_image",
        None,
        "AssertionError",
    ),
    "unchecked label range": InjectedBug(
        "enclosing_boxes.cu",
        "labels[j] >= 0 && labels[j] < shape.class_count",
        "labels[j] >= 0",
        "test_batched.py::test_find_enclosing_boxes_equals_shapely",
        None,
        "AssertionError",
    ),
    "pixel past the last image": InjectedBug(
        "patches.cu",
        "i < patches.image_count * size * size",
        "i <= patches.image_count * size * size",
        "test_batched.py::test_warp_patches_equals_opencv",
        "memory",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "offset cast to 32 bits": InjectedBug(
        "sampling.cu",
        "corners[k] = Channels::load(features + sample.offset[k] + c)",
        "corners[k] = Channels::load(features + int(sample.offset[k]) + c)",
        "test_large_indices.py::test_sampling_beyond_2_32_elements_reads_last_image",
        None,
        "AssertionError: Tensor-likes are not close",
    ),
    "product of 32-bit indices": InjectedBug(
        "inverse_index.cu",
        "vectors + row * channels",
        "vectors + unsigned(row) * unsigned(channels)",
        "test_large_indices.py::test_gather_transposed_beyond_2_32_elements_reads_last_row",
        None,
        "AssertionError",
    ),
    "index declared with 32 bits": InjectedBug(
        "overlap.cu",
        "const int64_t j = tile",
        "const int j = tile",
        "test_boxes.py::test_iou_matrix_equals_shapely_and_is_symmetric",
        None,
        "may change value",
    ),
}


@pytest.mark.parametrize("bug", INJECTED_BUGS.values(), ids=INJECTED_BUGS)
def test_op_tests_with_injected_bug_fail(run_op_tests, tmp_path, bug):
    # Object files are cached by content, so only the patched file is recompiled.
    sources = copy_patched_sources(tmp_path, f"cuda/{bug.file}", bug.original, bug.replacement)
    try:
        status, output = run_op_tests(
            f"tests/ops/{bug.test}",
            "not compiled and not reference",
            bug.sanitizer,
            TEST_EMULATED_LIBRARY=build_test_library("cuda", sources, bug.sanitizer),
        )
    except CompileError as error:
        status, output = 1, str(error)
    assert status != 0 and bug.expected_output in output, output[-5000:]
