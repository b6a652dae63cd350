"""Adapts a config to its data: classes, heading, head size, pixel scaling and tiling."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from s2anet.datasets.annotations.classes import match_class_name, may_have_front, select_class_names
from s2anet.datasets.discovery.dataset_index import DatasetIndex
from s2anet.datasets.images.bit_depth import resolve_dataset_scaling
from s2anet.datasets.tiling.tile_labels import suggest_max_whole
from s2anet.engine.config.fields import DATASET_FIELDS
from s2anet.engine.config.head_type import get_supported_head_type
from s2anet.errors import UserError, build_from_section
from s2anet.models import CascadeS2ANetHead, RotatedRetinaHead
from s2anet.structures.model_card import DATASET_INDEX_FIELDS, ModelCard, Settings
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.utils.console import format_count, format_name_list

DEFAULT_HEADING_WEIGHT = 0.5


def adapt_config_to_data(
    cfg: Config, checkpoint_classes: Sequence[str], inherited_heading: Sequence[str] = ()
) -> DatasetIndex:
    """Index the data of `cfg`, and set the fields of `cfg` that depend on it.

    Args:
        cfg: the config to modify.
        checkpoint_classes: the classes of the loaded checkpoint. Empty if there is none, or if
            the run fine-tunes it on other classes.
        inherited_heading: the classes for which the loaded checkpoint predicts a heading.

    Returns:
        The dataset's index. Its `notes` describe the values that were chosen.
    """
    index = _build_dataset_index(cfg)
    _set_num_classes(cfg, class_source=_resolve_classes(cfg, index, checkpoint_classes))
    if note := resolve_heading(cfg, cfg.classes, inherited_heading):
        index.notes.append(note)
    _resolve_pixel_scaling(cfg, index)
    if cfg.get("tiling") is not None and (cfg.get("resume") or not checkpoint_classes):
        _resolve_max_whole(cfg, index)
    return index


def inject_shared_fields(section: Any, cfg: Config, index: DatasetIndex) -> Any:
    """Copy a dataloader's `section`, giving its datasets `index` and the data fields of `cfg`."""
    if isinstance(section, list):
        return [inject_shared_fields(item, cfg, index) for item in section]
    if not isinstance(section, Mapping):
        return section
    if section.get("type") != "s2anet.SceneDataset":
        return {key: inject_shared_fields(value, cfg, index) for key, value in section.items()}
    for field in (*DATASET_INDEX_FIELDS, *DATASET_FIELDS):
        if field in section:
            raise UserError(f"set {field} at the top level of the config, not in a dataset")
    return {**section, "data_root": index} | {field: cfg.get(field) for field in DATASET_FIELDS}


def inherit_heading(cfg: Config, card: ModelCard, allow_override: bool) -> None:
    """Set `cfg.heading` from a checkpoint's `card`.

    With `allow_override`, for a new run, the config may add a heading or remove it with
    `heading=False`.
    """
    configured = cfg.get("heading")
    if allow_override and configured is not None:
        return
    if configured and not card.heading and cfg.get("resume"):
        raise UserError("a run cannot gain a heading on resuming; give its weights to --finetune")
    if card.heading or configured:
        _set_heading(cfg, card.heading)


def resolve_heading(cfg: Config, classes: Sequence[str], inherited: Sequence[str]) -> str | None:
    """Resolve `cfg.heading` to class names, and configure the head for it.

    `cfg.heading` is None, class names, or True for all `classes` that can have a front. Names
    `inherited` from a checkpoint need not be in `classes`.

    Returns:
        A note for the user, or None if no class has a heading.
    """
    configured = cfg.get("heading")
    if configured is True:
        if not (names := tuple(filter(may_have_front, classes))):
            raise UserError(
                "--heading: DOTA's labels give none of these classes a front; name the classes"
            )
    else:
        listed = _to_names(configured or None)
        requested = [n for n in listed if n not in inherited or match_class_name(n, classes)]
        names = select_class_names(requested, classes, "the data", "--heading")
    if configured is not None:
        _set_heading(cfg, names)
    return f"With a heading: {format_name_list(names, 30)}." if names else None


def _set_heading(cfg: Config, class_names: Sequence[str]) -> None:
    cfg.heading = list(class_names) or None
    if (head_type := get_supported_head_type(cfg)) is None:  # such as an exported model
        return
    stage = _get_last_stage(_get_head(cfg), head_type)
    if cfg.heading:
        stage.setdefault("heading_weight", DEFAULT_HEADING_WEIGHT)
    else:
        stage.pop("heading_weight", None)


def _get_head(cfg: Config) -> Any:
    return cfg.model.get("module", cfg.model).bbox_head  # test-time augmentation wraps the model


def _get_last_stage(head: Settings, head_type: type) -> Settings:
    """Return the last stage's section of `head`, inserting an empty one if it is absent."""
    if issubclass(head_type, CascadeS2ANetHead):
        head["stages"] = [dict(stage) for stage in head.get("stages", ({}, {}))]
        return head["stages"][-1]
    name = "stage" if issubclass(head_type, RotatedRetinaHead) else "odm"
    head[name] = head.get(name) or {}
    return head[name]


def _build_dataset_index(cfg: Config) -> DatasetIndex:
    if not cfg.get("data_root"):
        raise UserError("the config has no data_root; specify the data directory with --data")
    if not (root := Path(str(cfg.data_root)).expanduser()).exists():
        raise UserError(f"the data directory {root} does not exist; specify yours with --data")
    return DatasetIndex(**{field: cfg.get(field) for field in DATASET_INDEX_FIELDS})


def _resolve_classes(cfg: Config, index: DatasetIndex, checkpoint_classes: Sequence[str]) -> str:
    """Set `cfg.classes`, and return their source for error messages.

    Configured classes are validated, never replaced. `select_classes=True` keeps only the objects
    of `classes`. A checkpoint keeps all its classes, so the selection is then stored as a list of
    names in `select_classes`, which is also valid input.
    """
    configured, selection = _to_names(cfg.get("classes")), cfg.get("select_classes")
    if len(set(configured)) != len(configured):
        raise UserError(f"classes names a class twice: {format_name_list(configured, 30)}")
    if selection is True and not (configured or checkpoint_classes):
        raise UserError("select_classes needs the classes to select; name them with --classes")
    if selection is True and checkpoint_classes:
        configured, selection = (), configured or checkpoint_classes
    if checkpoint_classes and configured and set(configured) != set(checkpoint_classes):
        raise UserError(
            f"the config's classes ({format_name_list(configured, 30)}) are not the checkpoint's "
            f"({format_name_list(checkpoint_classes, 30)})"
        )

    if checkpoint_classes:
        source, classes = "the checkpoint", tuple(checkpoint_classes)
    elif selection is True:
        source = "the selection"
        classes = select_class_names(configured, index.discover_classes(), "the data")
    elif configured:
        source, classes = "the config", configured
    else:
        source, classes = str(index.root), index.discover_classes()
    if not classes:
        index.get_scenes("train")  # raises an error that names what is missing
    cfg.classes = index.classes = classes
    index.select_classes = bool(selection)
    if selection and selection is not True:
        index.classes = select_class_names(_to_names(selection), classes, source)
        cfg.select_classes = index.classes
    return source


def _set_num_classes(cfg: Config, class_source: str) -> None:
    head, classes = _get_head(cfg), cfg.classes
    if head.get("num_classes") not in (None, len(classes)):
        raise UserError(
            f"model.bbox_head.num_classes is {head.num_classes}, but {class_source} has "
            f"{format_count(len(classes), 'class')}: {format_name_list(classes, 30)}. Leave "
            "num_classes out of the config to have it set automatically."
        )
    head.num_classes = len(classes)


def _resolve_pixel_scaling(cfg: Config, index: DatasetIndex) -> None:
    """Set `cfg.pixels` for images that are not 8-bit, so that checkpoints store the scaling."""
    configured = build_from_section(PixelScaling, cfg.get("pixels"), "pixels")
    if scaling := resolve_dataset_scaling(index.list_training_images(), configured):
        cfg.pixels = {**(cfg.get("pixels") or {}), **scaling.section}
        origin = ", estimated from the images; set `pixels` to override"
        index.notes.append(f"Pixels: {scaling}{'' if scaling == configured else origin}.")


def _resolve_max_whole(cfg: Config, index: DatasetIndex) -> None:
    """Raise `cfg.tiling.max_whole` if many training objects are too large for a tile."""
    tiling = TilingPolicy.from_section(cfg.tiling)
    if side := suggest_max_whole(tiling, index.get_split_scenes(index.get_split_names("train"))):
        cfg.tiling["max_whole"] = side
        index.notes.append(
            f"Many objects are too large for tiles of {tiling.size} pixels, so images of up to "
            f"{side} are not cut (tiling.max_whole={side})."
        )


def _to_names(value: Any) -> tuple[str, ...]:
    """Convert `value` to names. The command line passes a single name as a string or a number."""
    names = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(map(str, names))
