"""Translates the transforms of a third-party data pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from s2anet.engine.converters.configs.section import Section
from s2anet.structures.model_card import Settings

# The transforms that s2anet's loading and packing replace.
IO_TYPES = (
    *("LoadImageFromFile", "LoadAnnotations", "ConvertBoxType", "DefaultFormatBundle"),
    *("ImageToTensor", "Collect", "PackDetInputs"),
    *("PesudoRotatedRandomFlip", "PesudoRotatedResize"),
)
IO_KEYS = (
    *("file_client_args", "backend_args", "with_bbox", "box_type", "box_type_mapping"),
    *("keys", "meta_keys"),
)
RESIZE_TYPES = ("Resize", "RResize", "RotatedResize")
FLIP_TYPES = ("RRandomFlip", "RotatedRandomFlip")
ROTATION_TYPES = ("PolyRandomRotate", "RandomRotate", "RandomChoiceRotate")


@dataclass
class PipelineTranslator:
    """A translator of the transforms between loading and packing.

    Attributes:
        lineage: the implementation that the pipeline is written for.
        classes: the dataset's class names, for transforms that refer to classes by index.
        model: the translated model, whose preprocessor replaces `Normalize` and `Pad`.
        transforms: the translated transforms.
    """

    lineage: str
    classes: Sequence[str]
    model: Settings
    transforms: list[Settings] = field(default_factory=list)

    def add_transforms(self, sections: Sequence[Section], scale: Any = None) -> None:
        """Translate `sections`. `scale` is that of an enclosing `MultiScaleFlipAug`."""
        for section in sections:
            type_name = section.read_type()
            has_mmdet_scope = str(section.read_value("type")).startswith("mmdet.")
            pads_to_multiple = type_name == "Pad" and section.values.get("size_divisor")
            if type_name in IO_TYPES:
                section.ignore_keys(*IO_KEYS)
            elif type_name == "MultiScaleFlipAug":
                self._add_wrapped_transforms(section)
            elif type_name in RESIZE_TYPES:
                self._add_resize(section, type_name, scale)
            elif type_name in FLIP_TYPES:
                self._add_flip(section)
            elif type_name in ROTATION_TYPES:
                self._add_rotation(section, type_name)
            elif type_name == "Normalize" or pads_to_multiple:
                self._check_preprocessing(section)
            elif type_name == "PhotoMetricDistortion" or has_mmdet_scope:
                self.transforms.append(section.read_all() | {"type": type_name})
            else:
                section.reject_key("type")
                section.read_all()

    def _add_wrapped_transforms(self, section: Section) -> None:
        scale = section.require_value("img_scale")
        if section.read_value("flip") or (isinstance(scale, list) and len(scale) > 1):
            section.reject_key("flip" if section.read_value("flip") else "img_scale", "use --tta")
        scale = scale[0] if isinstance(scale, list) else scale
        self.add_transforms(section.read_sections("transforms"), scale)

    def _add_resize(self, section: Section, type_name: str, scale: Any) -> None:
        configured_scale = section.read_value("scale") or section.read_value("img_scale")
        scale = scale or configured_scale or section.require_value("scale")
        keep_ratio = section.read_value("keep_ratio", type_name != "Resize")
        if isinstance(scale, list) and len(scale) == 1:
            scale = scale[0]
        if isinstance(scale, int) or isinstance(scale[0], int):
            size = (scale, scale) if isinstance(scale, int) else tuple(scale)
            resize = {"type": "Resize", "scale": size}
        elif section.read_value("multiscale_mode", "range") == "value":
            resize = {"type": "RandomChoiceResize", "scales": list(map(tuple, scale))}
        else:
            resize = {"type": "RandomResize", "scale": list(map(tuple, scale))}
        self.transforms.append(resize | {"keep_ratio": keep_ratio})

    def _add_flip(self, section: Section) -> None:
        section.ignore_keys("version")
        direction = section.read_value("direction", "horizontal")
        if prob := section.read_value("flip_ratio"):
            self.transforms.append({"type": "RandomFlip", "prob": prob, "direction": direction})

    def _add_rotation(self, section: Section, type_name: str) -> None:
        """Add a rotation. The older lineages use OpenCV's counterclockwise angles."""
        section.expect_values(auto_bound=False)
        angles: Any
        if type_name == "PolyRandomRotate":
            section.ignore_keys("version", "allow_negative", "mode")
            prob = section.read_value("rotate_ratio", 0.5)
            angles = section.read_value("angles_range", 180)
            angles = angles if isinstance(angles, int) else [-angle for angle in angles]
        elif self.lineage.startswith("authors"):
            prob = 1 - section.read_value("rate", 0.5)  # `rate` is the probability of not rotating
            angles = [-angle for angle in section.read_value("angles", (30, 60, 90, 120, 150))]
        else:
            prob = section.read_value("prob", 0.5)
            angles = section.read_value("angles") or section.read_value("angle_range", 180)
            if isinstance(prob, list):
                section.reject_key("prob", "give one number for all angles")
        if isinstance(angles, int):
            angles = None if angles == 180 else list(range(-angles, angles + 1))
        key = "rect_classes" if type_name == "PolyRandomRotate" else "rect_obj_labels"
        indices = section.read_value(key, ())
        upright_classes = [self.classes[i] for i in indices if i < len(self.classes)]
        if indices and not self.classes:
            section.reject_key(key, "the dataset does not name its classes")
        arguments = {"prob": prob, "angles": angles, "upright_classes": upright_classes}
        self.transforms.append({"type": "s2anet.RandomRotate", **arguments})

    def _check_preprocessing(self, section: Section) -> None:
        preprocessor = self.model["data_preprocessor"]
        section.expect_values(
            mean=list(preprocessor["mean"] or ()),
            std=list(preprocessor["std"] or ()),
            to_rgb=preprocessor["bgr_to_rgb"],
            size_divisor=preprocessor["pad_size_divisor"],
        )
