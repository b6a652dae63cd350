"""An open image with the tiling and pixel scaling that were selected for a model."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import shapely

from s2anet.apis.prediction.options import PredictionOptions, select_scaling, select_tiling
from s2anet.datasets.images.area_of_interest import overlaps_area
from s2anet.datasets.images.rasters import Raster
from s2anet.datasets.tiling.tile_reader import TileReader
from s2anet.structures.model_card import ModelCard
from s2anet.structures.windows import Window


@dataclass(frozen=True)
class TiledImage(TileReader):
    """A tile reader for prediction.

    Attributes:
        notes: descriptions of the selected settings, for the user.
        area: the area of interest in pixel coordinates, or None for the full image.
    """

    notes: tuple[str, ...]
    area: shapely.Geometry | None = None

    @classmethod
    def from_raster(
        cls, raster: Raster, card: ModelCard, options: PredictionOptions
    ) -> "TiledImage":
        """Select the settings for `raster` from `options` and the model's `card`."""
        policy = select_tiling(card.tiling, options)
        scaling, scaling_note = select_scaling(raster, options.pixels, card.pixels)
        notes = [scaling_note, policy.describe_tiling(raster.width, raster.height)]
        area = options.aoi.to_pixel_area(raster) if options.aoi else None
        if area is not None and area.is_empty:
            notes.append("the image is outside the area of interest")
        return cls(raster, policy, scaling, tuple(filter(None, notes)), area)

    def read_tile(self, window: Window) -> np.ndarray | None:
        """Return the BGR pixels of `window`, or None if it is all nodata or outside `area`."""
        return super().read_tile(window) if overlaps_area(window, self.area) else None

    @cached_property
    def untiled_window(self) -> Window | None:
        """The full image's window if it is processed in one pass at native scale, else None."""
        window = self.raster.full_window
        return window if self.plan_windows() == [[window]] else None

    def read_overview(self, max_side: int) -> tuple[np.ndarray, float]:
        """Return the BGR image, downscaled to at most `max_side` pixels, and the scale factor."""
        size = self.raster.width, self.raster.height
        scale = min(1, max_side / max(size))
        overview = np.zeros((*(math.ceil(side * scale) for side in size[::-1]), 3), dtype=np.uint8)
        for chunk in self.raster.iter_chunks():
            (left, top), (right, bottom) = (chunk.scene_corners * scale).round().astype(int)
            if right > left and bottom > top and (pixels := self.read_window(chunk)) is not None:
                overview[top:bottom, left:right] = cv2.resize(
                    pixels, (right - left, bottom - top), interpolation=cv2.INTER_AREA
                )
        return overview, scale
