"""Loading of an OpenVINO model, an .xml file with a .bin file of the same stem, for the CPU."""

import sys
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from s2anet.apis.backends.exported import METADATA_KEY, Session, import_extra
from s2anet.errors import UserError
from s2anet.utils.limits import check_model_size

# A model compiled for a static shape is faster, but compiling takes as long as a few runs.
MIN_RUNS_TO_COMPILE, MAX_COMPILED_MODELS = 3, 3
# Some CPUs default to bfloat16, in which box coordinates are wrong by several pixels.
FLOAT32_CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}


def import_without_telemetry(package: str) -> Any:
    """Import an OpenVINO or NNCF `package`, blocking telemetry unless it is already imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_extra(package, "openvino")


@cache
def get_core() -> Any:
    """Return the OpenVINO `Core` that the whole process shares.

    Each core's CPU plugin installs an alternate signal stack and restores the previous one when it
    is destroyed. Cores destroyed out of order leave a freed stack, and the next signal crashes.
    """
    return import_without_telemetry("openvino").Core()


def open_openvino(path: Path, device: str | None) -> Session:
    """Load the OpenVINO model whose .xml file is at `path`. `device` must be "cpu" or None."""
    core = get_core()
    if device not in (None, "cpu"):
        raise UserError(f"an OpenVINO model runs on the CPU, not on {device!r}")
    for file in (path, path.with_suffix(".bin")):
        check_model_size(file)
    try:
        model = core.read_model(path)
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(f"cannot read {path} as an OpenVINO model: {reason}") from error
    options = {**FLOAT32_CONFIG, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    shape_counts: Counter[tuple[int, ...]] = Counter()

    @lru_cache(MAX_COMPILED_MODELS)
    def compile_model(static_shape: tuple[int, ...] | None) -> Any:
        clone = model.clone()
        if static_shape:
            clone.reshape(list(static_shape))
        return core.compile_model(clone, "CPU", options)

    def run_model(images: np.ndarray) -> list[np.ndarray]:
        shape_counts[images.shape] += 1
        frequent_shapes = dict(shape_counts.most_common(MAX_COMPILED_MODELS - 1))
        is_frequent = frequent_shapes.get(images.shape, 0) >= MIN_RUNS_TO_COMPILE
        return list(compile_model(images.shape if is_frequent else None)(images).values())

    metadata = model.get_rt_info(METADATA_KEY) if model.has_rt_info(METADATA_KEY) else None
    return Session(run_model, metadata and metadata.astype(str), "OpenVINO")
