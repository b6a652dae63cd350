"""Converts the flags of `train` and `test` that each set one config field to options."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from s2anet.errors import UserError

RANK_VARIABLES = {"pytorch": "RANK", "slurm": "SLURM_PROCID", "mpi": "OMPI_COMM_WORLD_RANK"}


def build_config_options(
    options: Mapping[str, Any] | None,
    data: str | Path | None,
    classes: Sequence[str] | None,
    encoding: str | None,
    label_format: str | None,
    class_field: str | None,
    aoi: str | Path | None,
    work_dir: str | Path | None,
    lineage: str | None,
    launcher: str | None,
) -> dict[str, Any]:
    """Return `options` with the config fields that the other arguments set.

    An argument that is None sets nothing, except `launcher`, which is then detected.

    Raises:
        UserError: if an argument and `options` give different values for one field.
    """
    options = dict(options or {})
    flags = {
        "data_root": data and str(data),
        "classes": classes and ([classes] if isinstance(classes, str) else list(classes)),
        "select_classes": classes and True,
        "encoding": encoding,
        "label_format": label_format,
        "class_field": class_field,
        "aoi": aoi and str(aoi),
        "work_dir": work_dir and str(work_dir),
        "lineage": lineage,
        "launcher": _prepare_launcher(launcher or options.get("launcher") or _detect_launcher()),
    }
    for field in options.keys() & flags.keys():
        if flags[field] is not None and str(flags[field]) != str(options[field]):
            raise UserError(f"a flag and --cfg-options both set {field}; leave one out")
    return options | {field: value for field, value in flags.items() if value is not None}


def _prepare_launcher(launcher: str) -> str:
    """Check the environment for `launcher`, set `RANK` under Slurm, and return `launcher`."""
    if (variable := RANK_VARIABLES.get(launcher)) and variable not in os.environ:
        raise UserError(f"--launcher {launcher} needs {variable}, which the launcher sets")
    if launcher == "slurm":  # so that only rank 0 prints, even before initialization
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
    return launcher


def _detect_launcher() -> str:
    """Infer the launcher. mmengine would mistake a Slurm batch script's process for a task."""
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return "pytorch"
    return "slurm" if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else "none"
