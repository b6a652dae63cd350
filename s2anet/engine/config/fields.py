"""Lists the valid top-level fields of a config, and finds the fields that nothing reads."""

import base64
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner

from s2anet.engine.config import config_files
from s2anet.engine.config.custom_imports import get_custom_imports
from s2anet.errors import find_closest_name
from s2anet.structures.model_card import DATA_FIELDS
from s2anet.utils.nested import flatten_config, iter_nested

RUNNER_FIELDS = {
    *inspect.signature(Runner).parameters.keys() - {"cfg"},
    # These are read from the config, not passed as arguments.
    *("runner_type", "custom_imports", "compile", "sync_bn", "find_unused_parameters"),
    *("model_wrapper_cfg", "activation_checkpointing", "efficient_conv_bn_eval"),
    *("init_weights_for_test_or_val", "tta_model", "tta_pipeline"),
    *("channels_last", "cpu_bfloat16", "lineage", "finetune", "vis_backends", "timm_backbone"),
    *("cuda_amp", "static_step", "device_pool_mb"),
}
# Arguments of every `SceneDataset`. They are top-level fields so that a config sets each once.
DATASET_FIELDS = ("tiling", "classes", "pixels", "heading")
SHARED_FIELDS = {*DATA_FIELDS, *DATASET_FIELDS}
# Fields that mmdet users commonly set, and the key that has the intended effect.
MMDET_FIELD_HINTS = {
    "train_pipeline": "train_dataloader.dataset.pipeline",
    "test_pipeline": "test_dataloader.dataset.pipeline",
    "metainfo": "classes",
    "epochs": "train_cfg.max_epochs",
    "resume_from": "load_from",
    "data_root": "train_dataloader.dataset.data_root",
    "classes": "train_dataloader.dataset.metainfo.classes",
}


def describe_ignored_fields(cfg: Config, option_keys: Iterable[str]) -> Iterator[str]:
    """Yield a message for each field that `cfg`'s files or `option_keys` set and nothing reads.

    A variable that the config's own files use counts as read.
    """
    valid_fields = RUNNER_FIELDS | SHARED_FIELDS if is_s2anet_config(cfg) else RUNNER_FIELDS
    if "data_preprocessor" in (cfg.get("model") or {}):  # overrides the top-level field
        valid_fields = valid_fields - {"data_preprocessor"}
    is_translated = "source_config" in vars(cfg)
    paths = [] if is_translated else config_files.get_source_files(cfg)
    candidates = [(key.partition(".")[0], f"the option {key}") for key in option_keys]
    for index, path in enumerate(paths):
        used = valid_fields.union(
            config_files.get_used_names(path),
            config_files.get_saved_names(path),
            *map(config_files.get_inherited_names, paths[index + 1 :]),
        )
        assigned = config_files.get_assigned_names(path)
        unused = [name for name in assigned if name not in used and cfg.get(name) is not None]
        if unused and not _is_mmdet_config(path):
            candidates += [(name, f"{name} in {path}") for name in unused]
    for name, location in candidates:
        if name not in valid_fields and not _is_read_by_plugin(name, cfg):
            suggestion = _suggest_key(name, valid_fields, cfg)
            advice = f"Set {suggestion}, or remove it." if suggestion else "Remove it."
            yield f"{location} has no effect: this run has no field {name!r}. {advice}"


def is_s2anet_config(cfg: Config) -> bool:
    """Return whether `cfg` uses `SceneDataset` or an s2anet head, or has no training data."""
    sections = [item for item in iter_nested(cfg.to_dict()) if isinstance(item, dict)]
    names = {getattr(item.get("type"), "__name__", str(item.get("type"))) for item in sections}
    return "train_dataloader" not in cfg or any(
        name.endswith(("SceneDataset", "S2ANetHead", "RotatedRetinaHead")) for name in names
    )


def _suggest_key(name: str, valid_fields: set[str], cfg: Config) -> str | None:
    """Return the dotted key that the unknown field `name` most likely refers to."""
    sections = {key: value for key, value in cfg.to_dict().items() if key in valid_fields}
    paths = sorted(dict(flatten_config(sections, with_sections=True)), key=lambda p: p.count("."))
    shallowest_paths = {path.rpartition(".")[2]: path for path in reversed(paths)}
    keys = shallowest_paths | {field: field for field in valid_fields} | MMDET_FIELD_HINTS
    # Among this many candidates, the default cutoff would match almost any name.
    return keys.get(find_closest_name(name, keys, cutoff=0.8) or "")


def _is_mmdet_config(path: Path) -> bool:
    """Return whether `path` is one of mmdet's configs, or an unmodified copy of one.

    They define unused variables for other configs to inherit.
    """
    digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest())
    return (path.name, digest.decode().rstrip("=")) in _get_mmdet_file_hashes()


@cache
def _get_mmdet_file_hashes() -> set[tuple[str, str]]:
    """Return the name and SHA-256 of each file in mmdet's installation record."""
    return {(file.name, file.hash.value) for file in metadata.files("mmdet") or () if file.hash}


def _is_read_by_plugin(name: str, cfg: Config) -> bool:
    """Return whether a package in `custom_imports` uses `name` as an attribute or a string.

    A user's hook or runner may read any field of `runner.cfg`, and only its source shows which.
    """
    packages = {module.partition(".")[0] for module in get_custom_imports(cfg)}
    packages -= {"s2anet", "mmdet"}
    modules = [m for key, m in list(sys.modules.items()) if key.partition(".")[0] in packages]
    paths = filter(None, (getattr(module, "__file__", None) for module in modules))
    pattern = re.compile(rf"""[."']{re.escape(name)}\b""".encode())
    return any(pattern.search(Path(path).read_bytes()) for path in paths)
