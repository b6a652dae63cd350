"""Builds a model card from a run's config or from the config stored in a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine.config import Config

from s2anet.engine.checkpoints.plain_data import to_plain_data
from s2anet.structures.model_card import DATA_FIELDS, ModelCard, Settings
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.utils.nested import iter_nested

STANDARD_TRANSFORMS = ("LoadImage", "LoadBoxes", "PackDetInputs")
CARD_FIELDS = (
    *("model", "tiling", "pixels", "lineage", "heading", "test_dataloader", "test_evaluator"),
    *DATA_FIELDS,
)


def build_model_card(cfg: Config | Settings, classes: Sequence[str]) -> ModelCard:
    """Build the card of the model in `cfg`, whose outputs are `classes`."""
    fields = {name: to_plain_data(cfg.get(name), stringify_objects=True) for name in CARD_FIELDS}
    resize = get_resize_transform(fields)
    scale = resize.get("scale")
    types = [str(t.get("type")) for t in _iter_test_transforms(fields) if not is_resize(t)]
    metrics = [item for item in iter_nested(fields["test_evaluator"]) if isinstance(item, dict)]
    metric_options = {key: value for metric in metrics for key, value in metric.items()}
    return ModelCard.from_dict(
        {
            **fields,
            "classes": list(classes),
            "heading": fields["heading"] or None,
            "resize": (scale, scale) if isinstance(scale, int) else scale,
            "keep_ratio": not resize or resize.get("keep_ratio", False),
            "merge_iou_thr": metric_options.get("merge_iou_thr"),
            "count_difficult": metric_options.get("count_difficult"),
            "custom_steps": [t for t in types if t.rpartition(".")[2] not in STANDARD_TRANSFORMS],
            "data": {name: fields[name] for name in DATA_FIELDS if fields[name] is not None},
        }
    )


def get_tiling_policy(cfg: Config) -> TilingPolicy:
    """Return the tiling policy of `cfg`, including its test pipeline's resizing."""
    return build_model_card(cfg, ()).tiling


def get_resize_transform(cfg: Config | Settings) -> Settings:
    """Return the `Resize` of the test pipeline of `cfg`, or an empty dict if it has none."""
    return next(filter(is_resize, _iter_test_transforms(cfg)), {})


def iter_pipelines(cfg: Config | Settings, keys: Sequence[str]) -> Iterator[list[Settings]]:
    """Yield each dataset pipeline under the top-level dataloader `keys` of `cfg`."""
    for section in iter_nested([cfg.get(key) for key in keys]):
        if isinstance(section, Mapping) and "pipeline" in section:
            yield section["pipeline"]


def is_resize(transform: Mapping[str, Any]) -> bool:
    """Return whether `transform` configures a `Resize` to a fixed `scale`."""
    is_resize_type = transform.get("type") in ("Resize", "mmdet.Resize")
    return is_resize_type and transform.get("scale") is not None


def _iter_test_transforms(cfg: Config | Settings) -> Iterator[Settings]:
    for pipeline in iter_pipelines(cfg, ["test_dataloader"]):
        yield from pipeline
