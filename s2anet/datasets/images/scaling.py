"""Estimation of a `PixelScaling` from rasters, and reading of rasters as 8-bit BGR."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from s2anet.datasets.images.rasters import SAMPLE_PIXELS, Raster
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling, is_nodata
from s2anet.structures.windows import Window

PERCENTILES = (0.5, 99.5)  # of an estimated range, which excludes glints and dead pixels
MAX_VALID_MAGNITUDE = 1e30  # larger floats are fill values, even if not declared as nodata


def read_bgr(raster: Raster, scaling: PixelScaling, window: Window | None = None) -> np.ndarray:
    """Read `window` of `raster` (by default all of it) as (H, W, 3) uint8 BGR.

    The fields that `scaling` leaves unset are taken from the raster.
    """
    scaling, window = resolve_raster_scaling(raster, scaling), window or raster.full_window
    assert scaling.bands is not None
    bgr = scaling.to_bgr(raster.read(window, scaling.bands))
    return apply_mask(bgr, raster.read_mask(window), raster)


def apply_mask(bgr: np.ndarray, mask: np.ndarray | None, raster: Raster) -> np.ndarray:
    """Zero (H, W, 3) `bgr` in place where the (H, W) `mask` of `raster` is false, and return it.

    A mask that comes from an alpha band is ignored, because that band may be infrared.
    """
    if mask is not None and not raster.mask_is_alpha:
        bgr[~mask] = 0
    return bgr


def resolve_raster_scaling(raster: Raster, scaling: PixelScaling | None) -> PixelScaling:
    """Complete `scaling` with the bands, estimated range and nodata value of `raster`."""
    return fill_raster_defaults(raster, estimate_scaling([raster], scaling))


def fill_raster_defaults(raster: Raster, scaling: PixelScaling) -> PixelScaling:
    """Complete `scaling` with the color bands and the nodata value of `raster`."""
    if scaling.bands and max(scaling.bands) > raster.count:
        raise UserError(
            f"band {max(scaling.bands)} is selected, but {raster.name} has only {raster.count}"
        )
    candidates = scaling.nodata, raster.nodata, scaling.default_nodata
    nodata = next((value for value in candidates if value is not None), None)
    return PixelScaling(scaling.bands or raster.color_bands, scaling.range, nodata)


def estimate_scaling(
    rasters: Iterable[Raster], scaling: PixelScaling | None = None, sample_size: int = SAMPLE_PIXELS
) -> PixelScaling:
    """Complete `scaling` with the bands and the range that `rasters` need.

    The bands are the color bands of the first raster that needs a selection. One range covers all
    bands and rasters, and is estimated from about `sample_size` pixels of each raster. 8-bit
    rasters need no range. The files' nodata values are not copied into the result.
    """
    scaling, samples = scaling or PixelScaling(), []
    for raster in rasters:
        if not raster.is_plain:
            scaling = replace(scaling, bands=fill_raster_defaults(raster, scaling).bands)
        if scaling.range is None and raster.dtype != np.uint8:
            raster_scaling = fill_raster_defaults(raster, scaling)
            assert raster_scaling.bands is not None
            values = raster.sample_pixels(raster_scaling.bands, sample_size)
            is_valid = abs(values.astype(np.float64)) < MAX_VALID_MAGNITUDE
            samples.append(values[is_valid & ~is_nodata(values, raster_scaling.nodata)])
    return replace(scaling, range=_estimate_range(np.concatenate(samples))) if samples else scaling


def _estimate_range(values: np.ndarray) -> tuple[float, float]:
    if len(values) == 0:
        return 0, 1
    low, high = np.percentile(values, PERCENTILES, method="nearest").tolist()
    if low == high:  # a few objects on a uniform background
        low, high = values.min().item(), values.max().item()
    if low == high:
        return low, low + max(1, abs(low))
    # Round the bounds, so that passing the printed range back reproduces the same pixels.
    digits = 4 - math.floor(math.log10(high - low))
    return round(low, digits), round(high, digits)
