"""The on-disk tile cache."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

from s2anet.datasets.tiling import tile_cache as module
from s2anet.datasets.tiling.tile_cache import CachedScene, fill_tile_cache
from s2anet.errors import UserError
from s2anet.structures.pixel_scaling import PixelScaling
from s2anet.structures.tiling_policy import TilingPolicy
from tests.support.rasters import UTM, write_tiff

TILING = TilingPolicy(size=64, overlap=16)


@pytest.fixture
def image(tmp_path):
    write_noise(tmp_path / "scene.png", 0)
    return tmp_path / "scene.png"


def write_noise(path, seed):
    noise = np.random.default_rng(seed).integers(256, size=(20, 50, 3), dtype=np.uint8)
    cv2.imwrite(str(path), cv2.resize(noise, (150, 60)))


def cache_tiles(image, tiling=TILING):
    scene = CachedScene(image, tiling)
    fill_tile_cache([scene])
    return {
        window: scene.get_tile_path(window) for group in scene.windows_by_scale for window in group
    }


def assert_tiles_match(image, tiles):
    for (x, y, width, height, scale), path in tiles.items():
        scene = cv2.imread(str(image))
        scene = cv2.resize(scene, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        expected = scene[y : y + height, x : x + width].astype(int)
        actual = cv2.imread(str(path))[:height, :width]
        np.testing.assert_allclose(actual, expected, atol=0 if scale == 1 else 2)


def test_tile_cache_tiles_match_resampled_scene(image, tile_cache):
    tiles = cache_tiles(image, TilingPolicy(64, 16, scales=(0.5, 1, 1.5), pad_value=(1, 2, 3)))
    assert len(tiles) == 2 + 3 + 10
    assert_tiles_match(image, tiles)
    first = cv2.imread(str(next(iter(tiles.values()))))
    assert first.shape == (64, 64, 3) and (first[30:] == (1, 2, 3)).all()
    assert all(path.is_relative_to(tile_cache / "tiles-v2") for path in tiles.values())
    assert list(image.parent.iterdir()) == [image]


@pytest.mark.parametrize(
    "tiling",
    [TilingPolicy(150, 16), TilingPolicy(64, 16, max_whole=150), TilingPolicy.from_section(None)],
)
def test_tile_cache_small_image_is_not_copied(image, tile_cache, tiling):
    assert list(cache_tiles(image, tiling).values()) == [image]
    assert not list(tile_cache.iterdir())


def test_tile_cache_hit_does_not_open_image(image, monkeypatch):
    first = cache_tiles(image)
    monkeypatch.setattr(module, "open_raster", None)
    assert cache_tiles(image) == first


def test_tile_cache_changed_image_or_tiling_invalidates(image):
    stale = cache_tiles(image)
    write_noise(image, 1)
    assert_tiles_match(image, cache_tiles(image))
    assert not any(path.exists() for path in stale.values())
    assert_tiles_match(image, cache_tiles(image, TilingPolicy(48, 16)))
    padded = cache_tiles(image, TilingPolicy(64, 16, pad_value=(9, 9, 9)))
    assert all(cv2.imread(str(path))[-1, 0, 0] == 9 for path in padded.values())


def test_tile_cache_key_depends_on_content_not_mtime(tmp_path, monkeypatch):
    write_noise(image := tmp_path / "scene.bmp", 0)
    cache_tiles(image)
    original_stat = image.stat()
    write_noise(image, 1)
    # Restore the timestamps, as cp -p and unzip do.
    os.utime(image, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert image.stat().st_size == original_stat.st_size
    assert_tiles_match(image, tiles := cache_tiles(image))

    monkeypatch.setattr(module, "open_raster", None)
    image.touch()
    assert cache_tiles(image) == tiles
    monkeypatch.setattr(module, "hash_file", None)
    assert cache_tiles(image) == tiles


def test_tile_cache_new_nodata_sidecar_invalidates(tmp_path):
    image = write_tiff(tmp_path / "a.tif", np.full((60, 150), 500, "u2"), **UTM)

    def read_first_pixel():
        fill_tile_cache([scene := CachedScene(image, TILING, PixelScaling(range=(0, 500)))])
        return cv2.imread(str(scene.get_tile_path(scene.windows_by_scale[0][0])))[0, 0, 0]

    assert read_first_pixel() == 255
    band = '<PAMRasterBand band="1"><NoDataValue>500</NoDataValue></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert read_first_pixel() == 0


def test_tile_cache_deleted_tile_is_rewritten(image):
    next(iter(cache_tiles(image).values())).unlink()
    assert_tiles_match(image, cache_tiles(image))


WRITER_SCRIPT = """
import os, sys, time, pathlib
from s2anet.datasets.tiling import tile_cache as module
write = module.write_image
def write_slowly(path, pixels):
    print("wrote", flush=True)
    time.sleep(0.3)
    write(path, pixels)
    if sys.argv[2] == "crash":
        path.write_bytes(b"half")
        os._exit(9)
module.write_image = write_slowly
scene = module.CachedScene(pathlib.Path(sys.argv[1]), module.TilingPolicy(64, 16))
print("ready", flush=True)
input()
scene.write_tiles()
"""


def test_tile_cache_killed_writer_and_racing_ranks_leave_complete_tiles(image):
    def start_writer(mode):
        command = [sys.executable, "-c", WRITER_SCRIPT, image, mode]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    crashing, *ranks = start_writer("crash"), start_writer("finish"), start_writer("finish")
    crashing.communicate("\n")
    assert crashing.returncode == 9 and not CachedScene(image, TILING).is_ready()
    for rank in ranks:
        assert rank.stdout.readline() == "ready\n"
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert sorted(rank.communicate()[0].count("wrote") for rank in ranks) == [0, 3]
    assert CachedScene(image, TILING).is_ready()
    assert_tiles_match(image, cache_tiles(image))


def test_tile_cache_unwritable_directory_raises(image, monkeypatch):
    monkeypatch.setenv("S2ANET_CACHE", str(image))
    with pytest.raises(UserError, match="Set S2ANET_CACHE"):
        cache_tiles(image)
