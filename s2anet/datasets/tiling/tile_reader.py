"""Reads the tiles of an image, identically for training, `test` and `predict`."""

from dataclasses import dataclass

import cv2
import numpy as np

from s2anet.datasets.images.rasters import Raster
from s2anet.datasets.images.scaling import apply_mask
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy
from s2anet.structures.windows import Window

BICUBIC_MARGIN = 3  # source pixels beyond a window that resampling reads


@dataclass(frozen=True)
class TileReader:
    """A reader of (H, W, 3) 8-bit BGR tiles from an open `raster`."""

    raster: Raster
    policy: TilingPolicy
    scaling: PixelScaling  # its `bands` must be set

    def plan_windows(self) -> list[list[Window]]:
        """Return the raster's windows at each of the policy's scales."""
        return self.policy.plan_windows(self.raster.width, self.raster.height)

    def read_tile(self, window: Window) -> np.ndarray | None:
        """Return the resampled and padded tile at `window`, or None if it is all nodata."""
        tile = self.read_window(window) if window.scale == 1 else self._resample_window(window)
        return None if tile is None else self.pad_tile(tile, window)

    def pad_tile(self, tile: np.ndarray, window: Window) -> np.ndarray:
        """Pad `tile` to the policy's size, unless `window` covers the full image."""
        full_size = (max(1, round(side * window.scale)) for side in self.raster.full_window[2:4])
        return tile if window[2:4] == tuple(full_size) else self.policy.pad_tile(tile)

    def read_window(self, window: Window) -> np.ndarray | None:
        """Return the unpadded pixels of any `window` at scale 1, or None if it is all nodata."""
        assert self.scaling.bands is not None
        mask = self.raster.read_mask(window)
        if mask is not None and not mask.any():
            return None
        values = self.raster.read(window, self.scaling.bands)
        # The first pixel usually has data, which avoids scanning the others.
        if self.scaling.is_blank(values[:1, :1]).all() and self.scaling.is_blank(values).all():
            return None
        return apply_mask(self.scaling.to_bgr(values), mask, self.raster)

    def _resample_window(self, window: Window) -> np.ndarray | None:
        """Return `window` of the bicubically resized image, without resizing the full image."""
        start, end = window.scene_corners
        size = self.raster.full_window[2:4]
        left, top = np.maximum(start.astype(int) - BICUBIC_MARGIN, 0).tolist()
        right, bottom = np.minimum(end.astype(int) + BICUBIC_MARGIN, size).tolist()
        source = self.read_window(Window(left, top, right - left, bottom - top))
        if source is None:
            return None
        step = 1 / window.scale
        first_x, first_y = start - (left, top) + (step - 1) / 2  # OpenCV indexes pixel centers
        return cv2.warpAffine(
            source,
            np.array([[step, 0, first_x], [0, step, first_y]]),
            (window.width, window.height),
            flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
