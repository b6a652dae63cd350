"""Builds an s2anet config from a third-party config file."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from mmengine.config import Config

from s2anet.compat.config_bases import CONFIG_DIRECTORY
from s2anet.datasets.discovery.layouts import find_splits
from s2anet.engine.checkpoints.cards import get_resize_transform
from s2anet.engine.config.config_files import get_source_files, get_used_names
from s2anet.engine.config.fields import SHARED_FIELDS
from s2anet.engine.converters import LINEAGES
from s2anet.engine.converters.configs import translate_config
from s2anet.engine.converters.configs.model import DETECTOR_LINEAGES, infer_lineage
from s2anet.errors import UserError
from s2anet.structures.model_card import Settings
from s2anet.utils.console import format_name_list, print_message

# These options apply after translation, even if the source config has a field of the same name.
S2ANET_OPTION_KEYS = (*SHARED_FIELDS, "work_dir", "launcher", "lineage", "train_cfg.max_minutes")
BASE_CONFIGS = ("_base_/dota.py", "_base_/runtime.py")


def get_source_config(cfg: Config) -> Mapping[str, Any]:
    """Return the third-party config that `cfg` was translated from, or an empty dict."""
    return vars(cfg).get("source_config", {})


def detect_lineage(cfg: Config) -> str | None:
    """Return the lineage of a third-party `cfg`, or None if it needs no translation.

    Raises:
        UserError: if `cfg` can neither run as it is nor be translated.
    """
    lineage = infer_lineage(cfg.to_dict())
    needs_mmrotate = cfg.get("default_scope") == "mmrotate" and not find_spec("mmrotate")
    if lineage is None and (needs_mmrotate or {"data", "lr_config"} <= cfg.keys()):
        raise UserError(
            f"cannot translate {cfg.filename}: model.type={cfg.get('model', {}).get('type')!r} is "
            f"not a rotated RetinaNet, nor one of {', '.join(DETECTOR_LINEAGES)}"
        )
    return lineage


def split_options(source: Config, options: Mapping[str, Any]) -> tuple[Settings, Settings]:
    """Split `options` into those with the key names of the config `source`, and the rest."""
    source_options = {
        key: value
        for key, value in options.items()
        if key not in S2ANET_OPTION_KEYS and key.partition(".")[0] in {*source, "fp16", "seed"}
    }
    return source_options, {k: v for k, v in options.items() if k not in source_options}


def build_translated_config(source: Config, options: Settings, data_root: str | None) -> Config:
    """Translate the third-party config `source`, and print a summary of the result.

    Args:
        source: the config, with `options` already applied.
        options: the options that use its key names.
        data_root: the data directory, if it differs from the one in `source`.
    """
    lineage = detect_lineage(source) or ""
    try:
        fields, split_paths, unread_fields, notes = translate_config(source.to_dict(), lineage)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = error if isinstance(error, UserError) else f"a value is malformed ({error!r})"
        raise UserError(f"cannot translate {source.filename}: {reason}") from error
    if ignored_keys := [key for key in options if key.partition(".")[0] in unread_fields]:
        raise UserError(
            f"the option {ignored_keys[0]} has no effect: the config uses that variable before "
            "options are applied. Set the fields that are derived from it."
        )
    base: Settings = {}
    for name in BASE_CONFIGS:
        base |= Config.fromfile(CONFIG_DIRECTORY / name, import_custom_modules=False).to_dict()
    imports = fields.pop("custom_imports", {}).get("imports", [])
    base["custom_imports"]["imports"] += [imports] if isinstance(imports, str) else imports
    cfg = Config({key: value for key, value in base.items() if key != "views"})
    cfg.merge_from_dict(fields)
    if resize := get_resize_transform(cfg):
        cfg.tta_pipeline.insert(1, resize)
    cfg.splits.update(_match_splits(data_root or cfg.data_root, split_paths))
    attributes: Any = vars(cfg)  # `setattr` would add config fields
    attributes.update(_filename=source.filename, _text=source.text, source_config=source.to_dict())

    used = {name for path in get_source_files(source) for name in get_used_names(path)}
    if unused := [name for name in unread_fields if name not in used and "pipeline" not in name]:
        notes.append(f"Neither s2anet nor the original code reads {format_name_list(unused, 10)}.")
    print_message(f"{source.filename} is a config of {LINEAGES[lineage]}, and was translated:")
    for line in (*_summarize_config(cfg), *notes):
        print_message(f"  {line}")
    return cfg


def _match_splits(data_root: str, split_paths: Mapping[str, str]) -> dict[str, str]:
    """Return, by role, the split of `data_root` whose name occurs in that role's label path."""
    with suppress(UserError):  # training raises it again, and `s2anet config` needs no data
        split_names = find_splits(Path(data_root).expanduser())
        return {
            role: name
            for role, path in split_paths.items()
            for name in PurePosixPath(path).with_suffix("").parts[-3:]
            if name in split_names
        }
    return {}


def _summarize_config(cfg: Config) -> list[str]:
    def get_type(section: Mapping[str, Any]) -> str:
        return str(section["type"]).rpartition(".")[2]

    head, optimizer = cfg.model.bbox_head, cfg.optim_wrapper.optimizer
    stage = (head.get("stages") or [head.get("odm") or head.stage])[-1]
    loop, dataset = cfg.train_cfg, cfg.train_dataloader.dataset
    span = f"{loop.max_epochs} epochs" if "max_epochs" in loop else f"{loop.get('max_iters')} steps"
    while "dataset" in dataset:
        dataset = dataset.dataset
    schedulers = format_name_list(map(get_type, cfg.get("param_scheduler") or ())) or "a fixed rate"
    splits = [f"{role} on {name}" for role, name in cfg.splits.items() if isinstance(name, str)]
    return [
        f"Model: {get_type(cfg.model.backbone)}, {get_type(cfg.model.neck)} and {get_type(head)}, "
        f"with {stage.coder.angle_range} angles. The data determines the number of classes.",
        f"Training: {get_type(optimizer)} at {optimizer.get('lr')} for {span}, with {schedulers}.",
        f"Augmentation: {format_name_list(map(get_type, dataset.pipeline[2:-1]), 10) or 'none'}.",
        f"Splits: {', '.join(splits) or 'as found in the data directory'}. Full scenes are scored.",
    ]
