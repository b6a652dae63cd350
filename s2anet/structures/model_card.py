"""The model card: everything that is needed to run a model, apart from its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from s2anet.errors import UserError, build_from_section
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy

Settings = dict[str, Any]
# The config fields from which a `DatasetIndex` is built.
DATASET_INDEX_FIELDS = (
    *("data_root", "splits", "label_folder", "scene_labels"),
    *("encoding", "label_format", "class_field", "aoi"),
)
DATA_FIELDS = (*DATASET_INDEX_FIELDS, "select_classes")


@dataclass(frozen=True)
class ModelCard:
    """The metadata of a checkpoint or exported model. Older and third-party files convert to it.

    Attributes:
        classes: the class names. Empty if the file does not store them.
        model: the config's `model` section, as built-in types. Empty if it is unknown.
        tiling: how images are tiled and resized.
        pixels: how pixel values are mapped to 8-bit BGR.
        custom_steps: the test pipeline's transforms that `tiling` cannot express.
        lineage: the third-party implementation that the weights originate from, if any.
        data: the config's DATA_FIELDS, which locate the training data.
        count_difficult: whether evaluation counts difficult objects.
        heading: the classes for which the model predicts a heading.
    """

    classes: tuple[str, ...] = ()
    model: Settings = field(default_factory=dict)
    tiling: TilingPolicy = field(default_factory=TilingPolicy)
    pixels: PixelScaling = field(default_factory=PixelScaling)
    custom_steps: tuple[str, ...] = ()
    lineage: str | None = None
    data: Settings = field(default_factory=dict)
    count_difficult: bool = False
    heading: tuple[str, ...] = ()

    def to_dict(self) -> Settings:
        """Serialize the card. The keys are a file format, and must survive renames of fields."""
        tiling, pixels = self.tiling, self.pixels
        return {
            "classes": self.classes,
            "model": self.model,
            "tiling": tiling.section,
            "resize": tiling.resize,
            "keep_ratio": tiling.keep_ratio,
            "merge_iou_thr": tiling.merge_iou_thr,
            "pixels": {"bands": pixels.bands, "range": pixels.range, "nodata": pixels.nodata},
            "default_nodata": pixels.default_nodata,
            "custom_steps": self.custom_steps,
            "lineage": self.lineage,
            "data": self.data,
            "count_difficult": self.count_difficult,
            "heading": self.heading,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelCard":
        """Deserialize the `stored` output of `to_dict`. A missing key gets its default value."""

        def get_value(key: str, value_type: Any, default: Any = None) -> Any:
            if not isinstance(value := stored.get(key), value_type | None):
                raise UserError(f"the model card's {key} is damaged: got {value!r:.60}")
            return default if value is None else value

        def get_names(key: str) -> tuple[str, ...]:
            return tuple(map(str, get_value(key, list | tuple, ())))

        tiling = TilingPolicy.from_section(
            get_value("tiling", Mapping),
            resize=get_value("resize", list | tuple),
            keep_ratio=bool(get_value("keep_ratio", int, True)),
            merge_iou_thr=get_value("merge_iou_thr", int | float, TilingPolicy.merge_iou_thr),
        )
        pixels = {"default_nodata": stored.get("default_nodata")}
        pixels.update(get_value("pixels", Mapping, {}))
        return cls(
            classes=get_names("classes"),
            model=get_value("model", dict, {}),
            tiling=tiling,
            pixels=build_from_section(PixelScaling, pixels, "pixels"),
            custom_steps=get_names("custom_steps"),
            lineage=get_value("lineage", str),
            data={k: v for k, v in get_value("data", dict, {}).items() if k in DATA_FIELDS},
            count_difficult=bool(get_value("count_difficult", int)),
            heading=get_names("heading"),
        )
