"""Reading of rasters by window, through OpenCV and GDAL."""

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

from s2anet.datasets.images import gdal_raster, routing
from s2anet.datasets.images.rasters import ArrayRaster
from s2anet.datasets.images.routing import open_raster
from s2anet.datasets.images.scaling import read_bgr
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.windows import Window, make_sliding_windows
from tests.support.rasters import UTM, write_tiff, write_vrt

TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}


def make_noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(1, 256, shape).astype(dtype)


@pytest.fixture
def no_rasterio(monkeypatch):
    monkeypatch.setattr(routing, "find_spec", lambda name: None)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("suffix", "modes"),
    [
        (".png", ["RGB", "RGBA", "L", "LA", "P", "1"]),
        (".tif", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK"]),
        (".jpg", ["RGB", "L", "CMYK"]),
        (".bmp", ["RGB", "L", "P"]),
        (".webp", ["RGB", "RGBA"]),
    ],
)
def test_open_raster_common_formats_match_opencv(tmp_path, suffix, modes, orientation):
    path, exif = tmp_path / f"é{suffix}", Image.Exif()
    exif[0x0112] = orientation
    for mode in modes:
        bands = 3 if mode == "P" and suffix != ".png" else 4  # only PNG's palette holds alpha
        Image.fromarray(make_noise(5, 7, bands)).convert(mode).save(path, exif=exif)
        expected = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
        with open_raster(path) as raster:
            assert raster.is_plain and raster.read_georeference() is None
            np.testing.assert_array_equal(read_bgr(raster, PixelScaling()), expected, mode)


@pytest.mark.parametrize("layout", [{}, TILED, {"interleave": "band"}, {"driver": "COG"}])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_gdal_raster_windows_and_samples_match_array(tmp_path, monkeypatch, layout, dtype):
    monkeypatch.setattr(gdal_raster, "READ_AHEAD_BYTES", 2000)
    pixels = make_noise(50, 70, 5, dtype=dtype)
    with open_raster(write_tiff(tmp_path / "a b#?!.tif", pixels, **UTM, **layout)) as raster:
        assert (raster.width, raster.height, raster.count, raster.dtype) == (70, 50, 5, dtype)
        windows = make_sliding_windows(70, 50, 16, 5)
        for bands in (5, 2, 2), (4,):
            for window in windows + windows[::-1]:
                x, y = window[:2]
                expected = pixels[y : y + 16, x : x + 16, np.subtract(bands, 1)]
                np.testing.assert_array_equal(raster.read(window, bands), expected)
        np.testing.assert_array_equal(
            raster.sample_pixels([2], 400), pixels[::3, ::3, 1].reshape(-1, 1)
        )


def test_sample_pixels_multiple_chunks_uses_one_grid():
    pixels = np.arange(1100 * 2100).reshape(1100, 2100)
    sample = ArrayRaster(pixels).sample_pixels([1], 50_000)
    np.testing.assert_array_equal(np.sort(sample.ravel()), pixels[::7, ::7].ravel())


def test_read_bgr_applies_color_interpretation_palette_and_mask(tmp_path):
    pixels = make_noise(6, 8, 4)
    with rasterio.open(write_tiff(tmp_path / "bgrn.tif", pixels, **UTM), "r+") as file:
        file.colorinterp = [*gdal_raster.RGB[::-1], rasterio.enums.ColorInterp.undefined]
        file.write_mask(pixels[..., 3] > 99)
    with open_raster(tmp_path / "bgrn.tif") as raster:
        expected = pixels[..., :3] * (pixels[..., 3:] > 99)
        np.testing.assert_array_equal(read_bgr(raster, PixelScaling()), expected)
        np.testing.assert_array_equal(
            raster.sample_pixels([4]).ravel(), pixels[pixels[..., 3] > 99, 3]
        )

    with rasterio.open(write_tiff(tmp_path / "map.tif", pixels[..., 0], **UTM), "r+") as file:
        file.write_colormap(1, {index: (index, 7, 255 - index) for index in range(256)})
    with open_raster(tmp_path / "map.tif") as raster:
        expected = np.dstack([255 - pixels[..., 0], np.full((6, 8), 7), pixels[..., 0]])
        np.testing.assert_array_equal(read_bgr(raster, PixelScaling()), expected)


def test_read_georeference_png_uses_sidecar_file(tmp_path):
    with open_raster(
        write_tiff(tmp_path / "a.png", make_noise(6, 8), driver="PNG", **UTM)
    ) as raster:
        assert raster.read_georeference().transform == UTM["transform"]


def test_gdal_raster_huge_vrt_is_read_by_window(tmp_path):
    pixels = make_noise(6, 8, 1)
    write_tiff(tmp_path / "part.tif", pixels)
    path = write_vrt(tmp_path / "a.vrt", (10**6, 10**6), "part.tif", (8, 6), 900_000, 5)
    with open_raster(path) as raster:
        assert raster.nodata == 0 and raster.read_georeference() is None
        np.testing.assert_array_equal(raster.read(Window(900_000, 5, 8, 6), [1]), pixels)
    (tmp_path / "part.tif").unlink()
    with pytest.raises(UserError, match=r"a\.vrt.*part\.tif"), open_raster(path) as raster:
        raster.read(Window(900_000, 5, 8, 6), [1])


@pytest.mark.parametrize(("count", "dtype"), [(3, "uint8"), (1, "uint16"), (1, "float32")])
def test_open_raster_without_rasterio_reads_simple_geotiff(tmp_path, no_rasterio, count, dtype):
    pixels = make_noise(6, 8, count, dtype=dtype)
    raster = open_raster(write_tiff(tmp_path / "a.tif", pixels, nodata=7, **UTM))
    np.testing.assert_array_equal(raster.read(raster.full_window, raster.color_bands), pixels)
    assert raster.nodata == 7
    with pytest.raises(UserError, match=r"georeference of .*a\.tif needs rasterio"):
        raster.read_georeference()


def test_open_raster_without_rasterio_rejects_multiband_and_vrt(tmp_path, no_rasterio):
    write_tiff(tmp_path / "a.tif", make_noise(6, 8, 4, dtype="uint16"))
    write_vrt(tmp_path / "a.vrt", (8, 6), "a.tif", (8, 6))
    for name in "a.tif", "a.vrt":
        with pytest.raises(UserError, match=rf"{name} needs rasterio: pip install"):
            open_raster(tmp_path / name)


def test_open_raster_unusable_file_reports_name(tmp_path):
    intact = write_tiff(tmp_path / "cut.tif", make_noise(64, 64, 3), **UTM).read_bytes()
    (tmp_path / "cut.tif").write_bytes(intact[: len(intact) // 2])
    (tmp_path / "header.tif").write_bytes(intact[:6])
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.vrt").write_text("not an image")
    write_tiff(tmp_path / "complex.tif", make_noise(4, 4, dtype="complex64"))
    for name in "cut.tif", "header.tif", "empty.png", "text.vrt", "complex.tif", "gone.jpg":
        with pytest.raises(UserError, match=name), open_raster(tmp_path / name) as raster:
            read_bgr(raster, PixelScaling())


@pytest.mark.parametrize("pixels", [np.zeros(4), np.zeros((0, 4, 3)), np.zeros((4, 4), bool)])
def test_array_raster_invalid_array_is_rejected(pixels):
    with pytest.raises(UserError, match="height, width"):
        ArrayRaster(pixels)
