"""`PixelScaling`, and its estimation from rasters."""

import numpy as np
import pytest

from s2anet.datasets.images.rasters import ArrayRaster
from s2anet.datasets.images.routing import open_raster
from s2anet.datasets.images.scaling import estimate_scaling, read_bgr
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "int16", "uint32", "float32"])
def test_read_bgr_selected_bands_are_scaled_to_range(dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 7, 5)).astype(dtype)
    bgr = read_bgr(ArrayRaster(pixels), PixelScaling([5, 1, 3], [20, 191]))
    assert bgr.dtype == np.uint8 and bgr.flags.c_contiguous
    for y, x in np.ndindex(9, 7):
        levels = [round((int(pixels[y, x, band]) - 20) / 171 * 255) for band in (2, 0, 4)]
        assert bgr[y, x].tolist() == [min(max(level, 0), 255) for level in levels]


def test_to_bgr_nan_and_nodata_become_black():
    pixels = np.array([[[np.nan], [9e9], [np.inf], [-np.inf], [0.2]]], dtype=np.float32)
    bgr = PixelScaling(range=(0, 1), nodata=9e9).to_bgr(pixels)
    assert bgr[0].T.tolist() == [[0, 0, 255, 0, 51]] * 3
    white_and_red = np.array([[[255, 255, 255], [255, 0, 0]]], dtype=np.uint8)
    assert PixelScaling(nodata=255).to_bgr(white_and_red).tolist() == [[[0, 0, 0], [0, 0, 255]]]
    assert white_and_red.min(axis=2).tolist() == [[255, 0]]


def test_scaling_plain_images_are_unchanged():
    dark = np.random.default_rng(0).integers(40, 60, (8, 8, 3), dtype=np.uint8)
    assert estimate_scaling([ArrayRaster(dark), ArrayRaster(dark[..., 0])]) == PixelScaling()
    np.testing.assert_array_equal(PixelScaling().to_bgr(dark), dark[..., ::-1])


def test_estimate_scaling_spans_all_images_without_nodata_or_outliers():
    images = np.random.default_rng(0).uniform(0, 1000, (2, 100, 100, 4))
    images[1] += 1000
    images[:, :40], images[:, 40:50], images[:, 50, :5] = -9999, np.nan, 1e30
    scaling = estimate_scaling(map(ArrayRaster, images), PixelScaling(nodata=-9999))
    assert scaling.bands == (1, 2, 3) and scaling.range == pytest.approx((10, 1990), abs=5)
    printed_range = [float(text) for text in str(scaling).split(", ")[1].split()[1:]]
    assert PixelScaling(range=printed_range).range == scaling.range
    configured = PixelScaling([4], [1, 2])
    assert estimate_scaling(map(ArrayRaster, images), configured) == configured


def test_estimate_scaling_uniform_or_empty_image_gives_valid_range():
    uniform = np.full((100, 100), 300, dtype=np.uint16)
    assert not read_bgr(ArrayRaster(uniform), PixelScaling()).any()
    assert not read_bgr(ArrayRaster(uniform * np.nan), PixelScaling()).any()
    uniform[0, :3] = 900
    assert estimate_scaling([ArrayRaster(uniform)]).range == (300, 900)


@pytest.mark.parametrize(
    "fields",
    [
        *({"bands": bands} for bands in ([0], [1, 2], 3, "123", [1.5])),
        *({"range": values} for values in ([5, 5], [1], [0, np.nan], [0, np.inf], "01")),
        {"nodata": "none"},
    ],
)
def test_pixel_scaling_invalid_field_is_reported(fields):
    with pytest.raises(UserError, match=f"{next(iter(fields))} must be"):
        PixelScaling(**fields)


def test_scaling_missing_band_or_range_is_reported():
    with pytest.raises(UserError, match="band 4 is selected, but the array has only 3"):
        read_bgr(ArrayRaster(np.zeros((2, 2, 3))), PixelScaling([4]))
    with pytest.raises(UserError, match="float64 pixels need a range"):
        PixelScaling().to_bgr(np.zeros((2, 2, 3)))


@pytest.mark.parametrize("name", ["RGB.byte", "cogeo", "sample_geotiff", "ms1"])
def test_read_bgr_real_geotiff_spans_uint8_range(shared, name):
    with open_raster(shared / f"data/geotiff/{name}.tif") as raster:
        bgr = read_bgr(raster, PixelScaling())
        assert raster.read_georeference() is not None
    assert bgr.shape == (raster.height, raster.width, 3) and 25 < bgr.mean() < 200
    assert (bgr.min(), bgr.max()) == (0, 255)
