"""The shapes and stored config of a third-party checkpoint, and the inference of its lineage."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from s2anet.engine.converters import LINEAGES
from s2anet.engine.converters.key_layouts import AUTHORS_LINEAGES, KeyLayout
from s2anet.engine.converters.stored_config import Unreadable, require_readable
from s2anet.errors import UserError, check_choice
from s2anet.utils.nested import iter_nested

RETINA_HEAD_LINEAGES = {"RetinaHeadRotated": "authors_master", "RotatedRetinaHead": "mmrotate0"}


@dataclass
class ThirdPartyCheckpoint:
    """A third-party checkpoint without its tensors.

    Attributes:
        layout: how it names its weights.
        shapes: each weight's shape, by its key in the file.
        config: its parsed config. Empty if it stores none.
        lineage: a key of `LINEAGES`, set by `resolve_lineage`.
        notes: messages for the user about the settings that had to be assumed.
    """

    layout: KeyLayout
    shapes: Mapping[str, tuple[int, ...]]
    config: Mapping[str, Any]
    lineage: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def is_from_authors(self) -> bool:
        """Whether the S2A-Net authors' code trained it."""
        return self.lineage in AUTHORS_LINEAGES

    def get_setting(self, *paths: str, default: Any = None) -> Any:
        """Return the config's value at the first of the dotted `paths` that is set."""
        for path in paths:
            value: Any = self.config
            for key in path.split("."):
                if isinstance(value, list | tuple):
                    value = {str(index): item for index, item in enumerate(value)}
                if not isinstance(value, Unreadable):
                    value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                return require_readable(value, path)
        return default

    def has_weight(self, key: str) -> bool:
        """Return whether it has the weight that s2anet names `key`."""
        return self.layout.get_source_key(key) in self.shapes

    def get_conv_shape(self, key: str) -> tuple[int, ...]:
        """Return the shape of the convolution weight that s2anet names `key`."""
        if (source_key := self.layout.get_source_key(key)) not in self.shapes:
            raise UserError(f"the weight {source_key} is missing")
        if len(shape := self.shapes[source_key]) < 4:
            raise UserError(f"the weight {source_key} must have 4 dimensions, got shape {shape}")
        return shape

    def count_layers(self, pattern: str) -> int:
        """Return one more than the highest index that the group in `pattern` matches in a key."""
        indices = (int(match[1]) for key in self.shapes if (match := re.search(pattern, key)))
        return max(indices, default=-1) + 1

    def resolve_lineage(self, requested: str | None) -> None:
        """Set `lineage` to `requested` if the keys and config permit it, or infer it if None."""
        candidates = self.layout.lineages
        if requested is None:
            self.lineage = candidates[0] if len(candidates) == 1 else self._infer_lineage()
            return
        check_choice("lineage", requested, tuple(LINEAGES))
        if requested not in candidates:
            raise UserError(f"its keys are those of {' or '.join(candidates)}, not of {requested}")
        heads = "model.bbox_head_init", "model.bbox_head"
        angles = self.get_setting(*(f"{head}.bbox_coder.angle_version" for head in heads))
        if angles in ("le135", "le90") and not requested.endswith(angles):
            raise UserError(f"its stored config has {angles} angles, so it is not {requested}")
        self.lineage = requested

    def _infer_lineage(self) -> str:
        if any(key.startswith("rbox_head.") for key in self.shapes):
            return "authors_original"
        if self.get_setting("model.rbox_head"):
            self.notes.append(
                "Its keys were renamed for the authors' master branch, but its config is from "
                "their original code, whose anchors are one pixel smaller. It runs as it was "
                "trained; --lineage authors_master runs it as that branch does."
            )
            return "authors_original"
        if self.layout.family == "retina":
            return self._infer_retina_lineage()
        if self.layout.lineages[0] not in AUTHORS_LINEAGES:
            return self._infer_mmrotate1_lineage("model.bbox_head_init")
        if not self.get_setting("model.bbox_head"):
            self.notes.append(
                "It stores no config, so it runs as in the authors' master branch. Their two plain "
                "downloads were trained with anchors one pixel smaller: --lineage authors_original."
            )
        return "authors_master"

    def _infer_retina_lineage(self) -> str:
        head = self.get_setting("model.bbox_head", default={})
        if head.get("type") in RETINA_HEAD_LINEAGES:
            return RETINA_HEAD_LINEAGES[head["type"]]
        if "DeltaXYWHTRBBoxCoder" in iter_nested(head):
            return self._infer_mmrotate1_lineage("model.bbox_head")
        raise UserError(
            "it is a RetinaNet, and does not store the config of a rotated one. If it is rotated, "
            f"name the code that trained it with --lineage: {', '.join(self.layout.lineages)}"
        )

    def _infer_mmrotate1_lineage(self, head_path: str) -> str:
        version = self.get_setting(f"{head_path}.bbox_coder.angle_version")
        if not self.config:
            self.notes.append(
                "It stores no config, so its angles are assumed to be le135, as in every published "
                "S2A-Net. For an le90 model: --lineage mmrotate1_le90."
            )
        return "mmrotate1_le90" if version == "le90" else "mmrotate1_le135"
