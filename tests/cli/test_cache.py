"""Tests of `s2anet cache`."""

from pathlib import Path

from s2anet.datasets.tiling.tile_cache import CachedScene, fill_tile_cache
from s2anet.structures.tiling_policy import TilingPolicy
from tests.support.label_files import write_file, write_random_image

HASH = "0123456789abcdef0123"


def list_files(directory):
    return {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    }


def test_cache_shows_sizes_and_clears_one_section(s2anet, tile_cache):
    assert "0 bytes" in s2anet("cache")[1]
    write_file(tile_cache / f"tiles-v1/{HASH}/{HASH}/1.0_0_0.png", bytes(3000))
    write_file(tile_cache / f"kernels/{HASH}/libs2anet_cuda.so", bytes(2000))
    output = s2anet("cache")[1]
    assert "5.0 kB" in output and "tiles-v1  3.0 kB" in output and "kernels   2.0 kB" in output
    status, output = s2anet("cache", "--clear", "..")
    assert status == 1 and "contains tiles-v1, kernels" in output
    assert "Freed 3.0 kB" in s2anet("cache", "--clear", "tiles-v1")[1]
    assert [path.name for path in tile_cache.iterdir()] == ["kernels"]


def test_cache_clear_deletes_only_cache_files(s2anet, tile_cache):
    scene = CachedScene(
        write_random_image(Path("a.png"), (150, 60)), TilingPolicy(64, 16, scales=(0.5, 1))
    )
    fill_tile_cache([scene])
    unrelated_files = {
        "notes.txt",
        "kernels/mine.cu",
        f"kernels/{HASH}/mine.so",
        "tiles-v2/a/1.0_0_0.png",
    }
    for name in (
        *unrelated_files,
        f"kernels/{HASH}/build.log",
        f"tiles-v1/{HASH}/partial/1.0_0_0.png",
    ):
        write_file(tile_cache / name, "x")
    outside = write_file(Path(f"outside/{HASH}/1.0_0_0.png"), "x")
    (tile_cache / "tiles-v2" / HASH).symlink_to(Path("outside").absolute())
    assert s2anet("cache", "--clear")[0] == 0
    (tile_cache / "tiles-v2" / HASH).unlink()
    assert list_files(tile_cache) == unrelated_files and outside.exists() and not scene.is_ready()
    fill_tile_cache([scene])
    assert scene.is_ready()
