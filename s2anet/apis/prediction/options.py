"""Prediction options, and their defaults from the checkpoint and the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from s2anet.datasets.images.area_of_interest import AreaOfInterest
from s2anet.datasets.images.rasters import Raster
from s2anet.datasets.images.scaling import resolve_raster_scaling
from s2anet.errors import UserError, check_integer
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import MIN_INPUT_SIDE, TilingPolicy


@dataclass(frozen=True)
class PredictionOptions:
    """The validated keyword arguments of `Detector.predict`."""

    tile: int | None = None
    overlap: int | None = None
    scales: Sequence[float] | None = None
    one_pass: bool = False
    pixels: PixelScaling = field(default_factory=PixelScaling)
    score_thr: float | None = None
    batch_size: int | None = None
    aoi: AreaOfInterest | None = None

    def __post_init__(self) -> None:
        check_integer(MIN_INPUT_SIDE, tile=self.tile)
        check_integer(0, overlap=self.overlap)
        check_integer(1, batch_size=self.batch_size)
        if self.scales is not None and not _are_valid_scales(self.scales):
            raise UserError(f"scales must be a list of positive numbers, got {self.scales!r}")
        if self.score_thr is not None and not 0 <= self.score_thr <= 1:
            raise UserError(f"score_thr must be between 0 and 1, got {self.score_thr}")
        if self.one_pass and (self.tile, self.overlap) != (None, None):
            raise UserError("one_pass disables tiling; omit tile and overlap")


def select_tiling(training_tiling: TilingPolicy, options: PredictionOptions) -> TilingPolicy:
    """Return `training_tiling` with the overrides in `options`."""
    # The native scale alone is fastest, but suits only a model that was trained at that scale.
    has_native_scale = 1 in training_tiling.scales
    default = replace(training_tiling, scales=(1.0,)) if has_native_scale else training_tiling
    return default.with_overrides(options.tile, options.overlap, options.scales, options.one_pass)


def select_scaling(
    raster: Raster, user_scaling: PixelScaling, training_scaling: PixelScaling
) -> tuple[PixelScaling, str | None]:
    """Take each field from `user_scaling`, else `training_scaling`, else an estimate on `raster`.

    Returns:
        The scaling, and a note that describes it. The note is None if an ordinary 8-bit image is
        used unchanged, as in training.
    """
    default = _adapt_scaling(raster, training_scaling)
    if not user_scaling.bands and default.bands and max(default.bands) > raster.count:
        raise UserError(
            f"the model was trained on {PixelScaling(default.bands)}, but {raster.name} has only "
            f"{raster.count}; select its bands with --bands"
        )
    configured = replace(default, **user_scaling.section)
    scaling = resolve_raster_scaling(raster, configured)
    if raster.is_plain and user_scaling == default == PixelScaling():
        note = f"8-bit pixels unchanged, without the checkpoint's {training_scaling}"
        return scaling, None if training_scaling == default else note
    if scaling.range is None or user_scaling.range:
        return scaling, str(scaling)
    source = "the checkpoint's" if default.range else "estimated from the image"
    return scaling, f"{scaling} (the range is {source})"


def _adapt_scaling(raster: Raster, scaling: PixelScaling) -> PixelScaling:
    """Drop the high-bit-depth or multi-band settings that would corrupt an 8-bit `raster`."""
    if raster.dtype != np.uint8:
        return scaling
    has_8_bit_range = scaling.range and scaling.supports_uint8
    max_band = max(scaling.bands or [1])
    # GDAL reports a fourth 8-bit band as alpha, even if it is infrared.
    if not raster.is_plain or max_band == raster.count == 4:
        return scaling if has_8_bit_range else replace(scaling, range=None)
    if has_8_bit_range and max_band <= raster.count:
        return scaling
    return replace(scaling, bands=None) if scaling.range is None else PixelScaling()


def _are_valid_scales(scales: Sequence[float]) -> bool:
    return np.ndim(scales) == 1 and len(scales) > 0 and all(0 < s < math.inf for s in scales)
