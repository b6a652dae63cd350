"""The mapping from pixel values of any bit depth and band count to a model's 8-bit BGR input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from s2anet.errors import UserError


@dataclass(frozen=True)
class PixelScaling:
    """The config's `pixels` section. A field that is None is taken from the image.

    Attributes:
        bands: one band number for gray, or three for red, green and blue. They start at 1.
        range: the values that map to 0 and 255. Optional only for 8-bit images.
        nodata: a pixel with this value in all of `bands` becomes 0, as NaN always does.
        default_nodata: like `nodata`, but only for a file that declares no nodata value.
    """

    bands: Sequence[int] | None = None
    range: Sequence[float] | None = None
    nodata: float | None = None
    default_nodata: float | None = None

    def __post_init__(self) -> None:
        if self.bands is not None:
            if not _is_list_of(self.bands, Integral, (1, 3)) or min(self.bands) < 1:
                raise UserError(f"bands must be one or three positive integers, got {self.bands}")
            object.__setattr__(self, "bands", tuple(map(int, self.bands)))
        if self.range is not None:
            is_pair = _is_list_of(self.range, Real, (2,))
            if not (is_pair and -math.inf < self.range[0] < self.range[1] < math.inf):
                raise UserError(f"range must be two finite, increasing numbers, got {self.range}")
            object.__setattr__(self, "range", tuple(map(float, self.range)))
        for value in (self.nodata, self.default_nodata):
            if not isinstance(value, Real | None):
                raise UserError(f"nodata must be a number, got {value!r}")

    def __str__(self) -> str:
        phrases = []
        if self.bands:
            phrases.append(f"band{'s' * (len(self.bands) > 1)} {' '.join(map(str, self.bands))}")
        if self.range:
            phrases.append(f"range {self.range[0]:.10g} {self.range[1]:.10g}")
        if self.nodata is not None:
            phrases.append(f"nodata {self.nodata:.10g}")
        elif self.default_nodata is not None:
            phrases.append(f"nodata {self.default_nodata:.10g} where a file declares none")
        return ", ".join(phrases) or "as they are"

    @property
    def section(self) -> dict[str, Any]:
        """The fields that are set, as a config section."""
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def supports_uint8(self) -> bool:
        """Whether `range` suits 8-bit images. An upper bound below 8 indicates float images."""
        return self.range is None or (self.range[0] >= 0 and 8 <= self.range[1] <= 255)

    def with_nodata_as_default(self) -> "PixelScaling":
        """Move `nodata` to `default_nodata`, so that a file's declared value takes precedence."""
        default = self.default_nodata if self.nodata is None else self.nodata
        return replace(self, nodata=None, default_nodata=default)

    def to_bgr(self, values: np.ndarray) -> np.ndarray:
        """Convert the (H, W, 1 or 3) `values` of the selected bands to (H, W, 3) uint8 BGR."""
        if self.range is None and values.dtype != np.uint8:
            raise UserError(f"{values.dtype} pixels need a range: the values that map to 0 and 255")
        levels = values if self.range is None else _to_uint8(values, *self.range)
        bgr = np.empty((*levels.shape[:2], 3), dtype=np.uint8)
        for channel in range(3):  # several times faster than copying through a reversed view
            bgr[..., 2 - channel] = levels[..., channel % levels.shape[2]]
        if self.nodata is not None:
            bgr[self.is_blank(values)] = 0
        return bgr

    def is_blank(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the pixels of (..., bands) `values` that are nodata in every band."""
        blank = np.ones(values.shape[:-1], dtype=bool)
        for band in np.moveaxis(values, -1, 0):
            blank &= is_nodata(band, self.nodata)
        return blank


def is_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Return a mask of the `values` that are NaN or equal to `nodata`."""
    with np.errstate(over="ignore"):  # nodata may lie outside the range of the dtype
        return np.isnan(values) if nodata is None else np.isnan(values) | (values == float(nodata))


def _to_uint8(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `values` linearly from [low, high] to [0, 255], with clipping."""
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:  # use a lookup table
        all_values = np.arange(np.iinfo(values.dtype).max + 1, dtype=np.float64)
        return _to_uint8(all_values, low, high)[values]
    levels = values.astype(np.float64)
    np.fmax(levels, low, out=levels)  # also replaces NaN
    np.fmin(levels, high, out=levels)
    levels -= low
    levels *= 255 / (high - low)
    return np.rint(levels, out=levels).astype(np.uint8)


def _is_list_of(items: Any, item_type: type, lengths: Sequence[int]) -> bool:
    is_list = isinstance(items, list | tuple | np.ndarray)
    return is_list and len(items) in lengths and all(isinstance(item, item_type) for item in items)
