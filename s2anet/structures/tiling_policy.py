"""The policy by which an image is tiled, padded and resized for a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import cv2
import numpy as np

from s2anet.errors import UserError, build_from_section, check_choice, check_key
from s2anet.structures.windows import Window, make_sliding_windows

UNLIMITED_SIDE = 1_000_000  # the max_whole that disables tiling
MIN_INPUT_SIDE = 32  # of a tile or a resized image that a user requests, in pixels
MAX_DOWNSCALE_FACTOR = 2  # downscaling an image further would lose its small objects
# The keys of the config's `tiling`. The other fields come from its test pipeline and evaluator.
SECTION_KEYS = ("size", "overlap", "scales", "max_whole", "pad_value", "cut_objects", "min_visible")


@dataclass(frozen=True)
class TilingPolicy:
    """The tiling that training, `test` and `predict` share. The defaults are the DOTA devkit's.

    Attributes:
        size: the side of a tile, in pixels.
        overlap: the overlap of neighboring tiles, in pixels.
        scales: the factors by which the scene is resampled. Each scale is tiled separately.
        max_whole: an image with no side above this, or above `size`, is neither tiled nor padded.
        pad_value: the BGR padding for the tiles of a scene that is long but narrower than a tile.
        cut_objects: train on an object at a tile's edge as its "visible" part, or "whole".
        min_visible: an object with at most this fraction of its area in the tile is background.
        resize: the size to which each tile, or untiled image, is resized for the network.
        keep_ratio: if true, `resize` bounds the long and the short side. If false, it is the exact
            (width, height).
        merge_iou_thr: the IoU threshold of the NMS over all tiles and scales of a scene.
    """

    size: int = 1024
    overlap: int = 200
    scales: Sequence[float] = (1.0,)
    max_whole: int = 0
    pad_value: Sequence[int] = (0, 0, 0)
    cut_objects: Literal["visible", "whole"] = "visible"
    min_visible: float = 0.7
    resize: tuple[int, int] | None = None
    keep_ratio: bool = True
    merge_iou_thr: float = 0.1

    def __post_init__(self) -> None:
        check_choice("tiling.cut_objects", self.cut_objects, ("visible", "whole"))
        if not 0 <= self.overlap < self.size:
            raise UserError(
                f"tiling.overlap must be at least 0 and below tiling.size, got {self.overlap} "
                f"and {self.size}"
            )
        if np.ndim(self.scales) != 1 or min(self.scales, default=0) <= 0:
            raise UserError(f"tiling.scales must be a list of positive numbers, got {self.scales}")
        if np.shape(self.pad_value) != (3,):
            raise UserError(f"tiling.pad_value must be [blue, green, red], got {self.pad_value}")
        if not 0 <= self.min_visible < 1:
            raise UserError(f"tiling.min_visible must be in [0, 1), got {self.min_visible}")
        if self.resize is not None and np.shape(self.resize) != (2,):
            raise UserError(f"the scale of Resize must be (width, height), got {self.resize}")
        for name in ("scales", "pad_value", "resize"):  # a list would not compare equal to a tuple
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))

    @classmethod
    def from_section(cls, section: Mapping[str, Any] | None, **fields: Any) -> "TilingPolicy":
        """Build from a config's tiling `section` (None disables tiling) and the other `fields`."""
        if section is None:
            section = {"max_whole": UNLIMITED_SIDE}
        for key in section if isinstance(section, Mapping) else ():
            check_key("tiling", key, SECTION_KEYS)
        return replace(build_from_section(cls, section, "tiling"), **fields)

    @property
    def section(self) -> dict[str, Any]:
        """The fields of the config's `tiling` section."""
        return {key: getattr(self, key) for key in SECTION_KEYS}

    def with_tiles(self, size: int) -> "TilingPolicy":
        """Return a policy with unresized tiles of `size`, and overlap and max_whole to scale."""
        ratio = size / self.size
        overlap = min(round(self.overlap * ratio), size - 1)
        is_untiled = self.resize or self.max_whole >= UNLIMITED_SIDE
        max_whole = 0 if is_untiled else round(self.max_whole * ratio)
        return replace(self, size=size, overlap=overlap, max_whole=max_whole, resize=None)

    def with_resize(self, resize: tuple[int, int], keep_ratio: bool = True) -> "TilingPolicy":
        """Return a policy that resizes full images, according to `resize` and `keep_ratio`.

        An image more than MAX_DOWNSCALE_FACTOR times as large is cut into tiles that fit `resize`.
        """
        side, max_whole = min(resize), MAX_DOWNSCALE_FACTOR * max(resize)
        policy = replace(self, size=side, overlap=side // 4, scales=(1.0,), max_whole=max_whole)
        return replace(policy, resize=resize, keep_ratio=keep_ratio)

    def with_overrides(
        self,
        tile: int | None = None,
        overlap: int | None = None,
        scales: Sequence[float] | None = None,
        one_pass: bool = False,
    ) -> "TilingPolicy":
        """Apply the command-line flags of the same names. All but `overlap` disable resizing."""
        policy = replace(self.with_tiles(tile), max_whole=0) if tile else self
        if overlap is not None:
            if overlap >= policy.size:
                raise UserError(f"overlap must be below the tile size {policy.size}, got {overlap}")
            policy = replace(policy, overlap=overlap)
        if scales is not None:
            policy = replace(policy, scales=tuple(dict.fromkeys(map(float, scales))), resize=None)
        return replace(policy, max_whole=UNLIMITED_SIDE, resize=None) if one_pass else policy

    def plan_windows(self, width: int, height: int) -> list[list[Window]]:
        """Return the windows of a `width` x `height` image, as one list for each of `scales`."""
        return [self.make_windows(width, height, float(scale)) for scale in self.scales]

    def make_windows(self, width: int, height: int, scale: float) -> list[Window]:
        """Return the windows of a `width` x `height` image that is resampled by `scale`."""
        is_untiled = max(width, height) * scale <= self.max_whole
        size = max(self.size, self.max_whole) if is_untiled else self.size
        return make_sliding_windows(width, height, size, self.overlap, scale)

    def pad_tile(self, tile: np.ndarray) -> np.ndarray:
        """Pad the (H, W, 3) `tile` to `size` x `size`, at the bottom and the right."""
        if tile.shape[:2] == (self.size, self.size):
            return tile
        margins = 0, self.size - tile.shape[0], 0, self.size - tile.shape[1]
        return cv2.copyMakeBorder(tile, *margins, cv2.BORDER_CONSTANT, value=tuple(self.pad_value))

    def resize_tile(self, tile: np.ndarray) -> np.ndarray:
        """Apply `resize` to the (H, W, 3) `tile`, with exactly the result of mmdet's Resize."""
        if self.resize is None:
            return tile
        size, (height, width) = self.resize, tile.shape[:2]
        if self.keep_ratio:
            factor = min(max(size) / max(width, height), min(size) / min(width, height))
            size = max(1, int(width * factor + 0.5)), max(1, int(height * factor + 0.5))
        return tile if size == (width, height) else cv2.resize(tile, size)

    def describe_tiling(self, width: int, height: int) -> str:
        """Describe, for the user, how a `width` x `height` image is tiled and resized."""
        scales = ", ".join(f"{scale:g}" for scale in self.scales)
        scale_text = "at native scale" if scales == "1" else f"at {scales} times native scale"
        size = " x ".join(map(str, self.resize or ()))
        if len(self.make_windows(width, height, max(self.scales))) == 1:
            return f"resized to fit {size}, as in training" if size else f"in one pass {scale_text}"
        tiles = f"in tiles of {self.size} that overlap by {self.overlap}, {scale_text}"
        if self.resize and self.keep_ratio and self.size == min(self.resize):
            return f"{tiles}, as it is too large to be resized to {size}"
        return f"{tiles}, each resized to fit {size}" if size else tiles
