"""Profile the time and memory of prediction on a large GeoTIFF of real tiles. Requires Linux."""

import argparse
import time
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio.windows import Window

from s2anet.apis.backends.loading import load_backend
from s2anet.apis.benchmark import split_network_time
from s2anet.apis.prediction.options import PredictionOptions
from s2anet.apis.prediction.sliding_window import SlidingWindow
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.images.io import read_image
from s2anet.datasets.images.routing import open_raster

CELL_SIZE = 512


def write_scene(path: Path, images: list[Path], side: int) -> None:
    """Write a mosaic of `images` with `side` x `side` pixels to `path`, as a tiled GeoTIFF."""
    layout = {"tiled": True, "blockxsize": CELL_SIZE, "blockysize": CELL_SIZE, "photometric": "RGB"}
    georeference = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.5, 0, 5e5, 0, -0.5, 5e6)}
    shape = {"width": side, "height": side, "count": 3, "dtype": "uint8"}
    with rasterio.open(path, "w", **shape, **layout, **georeference) as file:
        for (y, x), image in zip(product(range(0, side, CELL_SIZE), repeat=2), cycle(images)):
            rgb = read_image(image)[: min(CELL_SIZE, side - y), : min(CELL_SIZE, side - x), ::-1]
            file.write(np.moveaxis(rgb, 2, 0), window=Window(x, y, *rgb.shape[1::-1]))


def read_resident_megabytes() -> int:
    """Return the resident memory of this process."""
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) // 1000


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path, help="a directory of tiles of 512 pixels")
    parser.add_argument("--side", type=int, default=20_000, help="the scene size in pixels")
    parser.add_argument("--score-thr", type=float, default=0.3)
    args = parser.parse_args()
    backend, memory_samples = load_backend(args.model, device="cpu", sparse=True), []
    split_network_time(backend)
    with TemporaryDirectory() as directory:
        write_scene(path := Path(directory, "scene.tif"), sorted(args.images.iterdir()), args.side)
        start_time = time.perf_counter()
        with open_raster(path) as raster:
            scene = TiledImage.from_raster(raster, backend.card, PredictionOptions(tile=1024))
            sliding_window = SlidingWindow(backend, args.score_thr)
            detections = sliding_window.run(
                scene, lambda _: memory_samples.append(read_resident_megabytes())
            )
        seconds = time.perf_counter() - start_time
    print(f"{len(memory_samples)} tiles and {len(detections):,} objects in {seconds:.1f} s.")
    other_seconds = seconds - sum(backend.seconds.values())
    for stage, stage_seconds in (*backend.seconds.items(), ("reading and merging", other_seconds)):
        print(f"  {stage}: {stage_seconds / seconds:.1%}")
    peaks = ", ".join(str(max(quarter)) for quarter in np.array_split(memory_samples, 4))
    print(f"Peak memory in each quarter of the tiles: {peaks} MB")


if __name__ == "__main__":
    main()
