"""The choice of one `PixelScaling` for a dataset, and the check that images match it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from s2anet.datasets.images.io import build_high_depth_error, read_header
from s2anet.datasets.images.rasters import Raster
from s2anet.datasets.images.routing import open_raster
from s2anet.datasets.images.scaling import estimate_scaling
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling

MAX_SAMPLED_IMAGES = 64
TOTAL_SAMPLED_PIXELS = 1 << 21


def resolve_dataset_scaling(images: Sequence[Path], scaling: PixelScaling) -> PixelScaling | None:
    """Estimate the unset fields of `scaling` from `images`. Return None if none is needed."""
    headers = {path: read_header(path) for path in images}
    high_depth = [path for path, header in headers.items() if header.is_high_depth]
    low_depth = [path for path, header in headers.items() if not header.is_high_depth]
    if high_depth and low_depth:
        raise UserError(
            f"{high_depth[0]} has more than 8 bits per channel and {low_depth[0]} does not, so no "
            "single range suits both; convert the images to one bit depth"
        )
    to_scale = [path for path, header in headers.items() if not header.is_plain]
    if not to_scale or (scaling.bands and scaling.range):
        return None if scaling == PixelScaling() else scaling
    sample = to_scale[:: -(-len(to_scale) // MAX_SAMPLED_IMAGES)]
    return estimate_scaling(_open_rasters(sample), scaling, TOTAL_SAMPLED_PIXELS // len(sample))


def check_bit_depth(images: Iterable[Path], scaling: PixelScaling | None) -> None:
    """Raise a `UserError` if `scaling` would saturate one of `images` to black or white."""
    scaling = scaling or PixelScaling()
    for path in images:
        is_high_depth = read_header(path).is_high_depth
        if is_high_depth and scaling.range is None:
            raise build_high_depth_error(path)
        if not is_high_depth and not scaling.supports_uint8:
            raise UserError(
                f"{path} is 8-bit, unlike the training images ({scaling}); to use it unscaled, set "
                "pixels.range=[0,255]"
            )


def _open_rasters(images: Sequence[Path]) -> Iterator[Raster]:
    for path in images:
        with open_raster(path) as raster:
            yield raster
