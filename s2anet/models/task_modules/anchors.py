"""Anchor generators for a head's first stage."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from s2anet.errors import check_choice
from s2anet.registry import TASK_UTILS
from s2anet.structures.boxes import wrap_angle

DEFAULT_STRIDES = (8, 16, 32, 64, 128)


class GridPoints(NamedTuple):
    """The positions at which every stage predicts: the centers of the first stage's anchors."""

    centers: Tensor  # (num_anchors, 2) over all levels, in image pixels
    finest_stride: int

    def compute_inside_mask(self, boxes: Tensor, min_side: float = 0) -> Tensor:
        """Return (K, num_anchors): whether each center is inside each of the (K, 5) `boxes`.

        Sides are first extended to `min_side`, which is in units of `finest_stride`.
        """
        x, y = self.centers.T.contiguous()
        dx, dy = x - boxes[:, :1], y - boxes[:, 1:2]
        cos, sin = boxes[:, 4:].cos(), boxes[:, 4:].sin()
        half_size = boxes[:, 2:4].clamp(min=min_side * self.finest_stride) / 2
        along, across = (dx * cos).addcmul_(dy, sin), dy.mul_(cos).addcmul_(dx, sin, value=-1)
        return (along.abs_() < half_size[:, :1]) & (across.abs_() < half_size[:, 1:])


class AnchorGrid:
    """Base class of the anchor generators, with `per_cell` anchors in each cell of each level."""

    def __init__(self, strides: Sequence[int], centered: bool, per_cell: int = 1) -> None:
        self.strides = tuple(strides)
        self.centered = centered
        self.per_cell = per_cell
        self._cache: dict[tuple[int, int, int, torch.device], Tensor] = {}

    def on_level(self, level: int, features: Tensor) -> Tensor:
        """Return the (H, W * per_cell, 5) anchors of the (N, C, H, W) `features`, cell by cell.

        The result is a view of a cache, and must not be modified.
        """
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(features) is not Tensor:
            return self._build_anchors(level, features)
        # A CUDA graph holds the addresses of cached anchors, so none is ever evicted. Sizes are
        # rounded up to powers of two, which bounds the number of entries.
        height, width = features.shape[2:]
        rows, columns = (1 << (side - 1).bit_length() for side in (height, width))
        if (key := (level, rows, columns, features.device)) not in self._cache:
            with torch.inference_mode(False):
                self._cache[key] = self._build_anchors(level, features.new_empty(0, 0, *key[1:3]))
        return self._cache[key][:height, : width * self.per_cell]

    def _build_anchors(self, level: int, features: Tensor) -> Tensor:
        raise NotImplementedError

    def _compute_centers(self, level: int, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 (H, W) x and y of the cells of the (N, C, H, W) `features`."""
        stride = self.strides[level]
        rows, columns = _build_grid(features.shape[2:], features.device)
        offset = (stride - 1) / 2 if self.centered else 0
        return columns * stride + offset, rows * stride + offset

    def compute_valid_mask(self, image_sizes: Tensor, level_anchors: Sequence[Tensor]) -> Tensor:
        """Return (N, num_anchors): whether each anchor's cell is inside its image.

        `image_sizes` is (N, 2), as height and width. `level_anchors` are (N, H, W * per_cell, 5).
        """
        masks, (heights, widths) = [], image_sizes.T[..., None, None]
        for stride, anchors in zip(self.strides, level_anchors, strict=True):
            rows, indices = _build_grid(anchors.shape[1:3], anchors.device)
            columns = indices // self.per_cell
            inside = (rows * stride < heights) & (columns * stride < widths)
            masks.append(inside.flatten(1))
        return torch.cat(masks, dim=1)


@TASK_UTILS.register_module()
class SquareAnchors(AnchorGrid):
    """Generator of one square anchor per cell.

    Args:
        strides: Image pixels per cell on each level, from the finest.
        scale: Side of an anchor, in strides.
        side_offset: Pixels added to the side. The paper's own models use -1.
        centered: Whether the anchor of cell j is at j * stride + (stride - 1) / 2, as in the
            authors' code, instead of j * stride, as in mmrotate.
        angle: Angle of an anchor, in radians. mmrotate 1.x uses pi / 2.
    """

    def __init__(
        self,
        strides: Sequence[int] = DEFAULT_STRIDES,
        scale: float = 4,
        side_offset: float = 0,
        centered: bool = True,
        angle: float = 0,
    ) -> None:
        super().__init__(strides, centered)
        self.scale = scale
        self.side_offset = side_offset
        self.angle = angle

    def _build_anchors(self, level: int, features: Tensor) -> Tensor:
        x, y = self._compute_centers(level, features)
        side = torch.full_like(x, self.scale * self.strides[level] + self.side_offset)
        return torch.stack([x, y, side, side, torch.full_like(x, self.angle)], dim=-1)


@TASK_UTILS.register_module()
class RetinaAnchors(AnchorGrid):
    """Generator of one anchor per cell, ratio, scale and angle, with the angle varying fastest.

    Args:
        strides: Image pixels per cell on each level, from the finest.
        ratios: Aspect ratios h / w.
        scales: Square roots of the anchors' areas, in strides.
        angles: Angles, in radians.
        centered: As in `SquareAnchors`.
        form: Reproduces another implementation's conversion of horizontal anchors. With
            "whole_pixels", as in the authors' original code, corners are rounded and a tall anchor
            becomes a wide one at pi / 2. With "le135" or "le90", as in mmrotate 1.x, squares are
            also rotated, into that range. With "oc", every anchor has the angle -pi / 2.
    """

    def __init__(
        self,
        strides: Sequence[int] = DEFAULT_STRIDES,
        ratios: Sequence[float] = (0.5, 1, 2),
        scales: Sequence[float] = (4, 4 * 2 ** (1 / 3), 4 * 2 ** (2 / 3)),
        angles: Sequence[float] = (0,),
        centered: bool = True,
        form: str | None = None,
    ) -> None:
        check_choice("anchors.form", form, (None, "whole_pixels", "le135", "le90", "oc"))
        self.form = form
        self.shapes = [
            (scale / math.sqrt(ratio), scale * math.sqrt(ratio), angle)
            for ratio, scale, angle in product(ratios, scales, angles)
        ]
        super().__init__(strides, centered, len(self.shapes))

    def _build_anchors(self, level: int, features: Tensor) -> Tensor:
        centers = torch.stack(self._compute_centers(level, features), dim=-1)[:, :, None]
        shapes = torch.tensor(self.shapes, dtype=centers.dtype, device=centers.device)
        half_size = shapes[:, :2] * self.strides[level] / 2
        if self.form == "whole_pixels":
            low, high = (centers - half_size + 0.5).round(), (centers + half_size - 0.5).round()
        else:
            low, high = centers - half_size, centers + half_size
        # As in mmrotate, sides come from corners, whose rounding decides if a square is rotated.
        (x, y), (w, h) = ((low + high) / 2).unbind(-1), (high - low).unbind(-1)
        theta = shapes[:, 2].expand_as(w)
        if self.form == "oc":
            w, h, theta = h, w, theta - math.pi / 2
        elif self.form is not None:
            is_wide = w >= h if self.form == "whole_pixels" else w > h
            rotated = wrap_angle(theta + math.pi / 2, "le90" if self.form == "le90" else "le135")
            w, h, theta = w.maximum(h), w.minimum(h), theta.where(is_wide, rotated)
        return torch.stack([x, y, w, h, theta], dim=-1).flatten(1, 2)


def _build_grid(size: Sequence[int], device: torch.device) -> tuple[Tensor, ...]:
    # The range is of integers, because TensorRT has no float Range with a dynamic length.
    axes = [torch.arange(length, device=device).float() for length in size]
    return torch.meshgrid(axes, indexing="ij")
