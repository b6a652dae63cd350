"""The Python API for running a trained model on images of any size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from s2anet.apis.backends.loading import load_backend
from s2anet.apis.image_detections import ImageDetections
from s2anet.apis.prediction.options import PredictionOptions
from s2anet.apis.prediction.sliding_window import SlidingWindow
from s2anet.apis.prediction.tiled_image import TiledImage
from s2anet.datasets.images.area_of_interest import AreaOfInterest
from s2anet.datasets.images.rasters import ArrayRaster, Raster
from s2anet.datasets.images.routing import open_raster
from s2anet.errors import UserError
from s2anet.structures.model_card import ModelCard
from s2anet.structures.pixel_scaling import PixelScaling

MAX_MULTISPECTRAL_BANDS = 16  # distinguishes a channels-first array from a channels-last one
NON_RGB_MODES = ("P", "PA", "CMYK", "YCbCr", "HSV")  # Pillow modes that need conversion to RGB


class Detector:
    """A rotated object detector for images of any size, including those too large for memory.

    Args:
        checkpoint: a .pth file, a name from `s2anet models`, or an exported .onnx or .xml file.
        config: a config that overrides the one stored in or inferred from `checkpoint`.
        device: such as "cpu" or "cuda:1". The default is a GPU if one is available.
        lineage: the implementation that wrote `checkpoint`, if it cannot be inferred.
        resize: the side in pixels to which images were resized in training. It overrides the
            tiling inferred from `checkpoint`.
        half: run the network in float16 on a GPU, or in bfloat16 on a CPU that supports it.
        sparse: on a CPU, skip the locations that the first stage classifies as background.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | None = None,
        device: str | None = None,
        *,
        lineage: str | None = None,
        resize: int | None = None,
        half: bool = False,
        sparse: bool = True,
    ) -> None:
        self._backend = load_backend(checkpoint, config, device, lineage, resize, half, sparse)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in label order."""
        return self._backend.card.classes

    @property
    def model(self) -> nn.Module:
        """The mmdet detector. An exported file has none, and raises `AttributeError`."""
        if not hasattr(self._backend, "model"):
            raise AttributeError("an exported file has no PyTorch model")
        return self._backend.model

    def predict(
        self,
        image: str | Path | np.ndarray,
        *,
        tile: int | None = None,
        overlap: int | None = None,
        scales: Sequence[float] | None = None,
        one_pass: bool = False,
        bands: Sequence[int] | None = None,
        range: Sequence[float] | None = None,
        nodata: float | None = None,
        score_thr: float | None = None,
        batch_size: int | None = None,
        aoi: str | Path | None = None,
    ) -> ImageDetections:
        """Detect the objects in one image, tiling it if it is large.

        Args:
            image: a file, or an (H, W) or (H, W, bands) array. Three bands are RGB. The masked
                pixels of a masked array are treated as nodata.
            tile: the tile side in pixels, at native scale. The default is that of training.
            overlap: the overlap of adjacent tiles in pixels.
            scales: the factors by which to resample the image. The detections are merged.
            one_pass: process the full image without tiling, whatever its size.
            bands: the 1-based indices of one gray band, or of the red, green and blue bands.
            range: the pixel values that map to 0 and 255.
            nodata: the value of pixels without data. It overrides the file's value.
            score_thr: keep scores above this threshold. The default is the config's.
            batch_size: the tiles per batch. It is halved if the device runs out of memory.
            aoi: a map layer. Only objects whose center lies in its polygons are returned.

        Returns:
            The detections in the pixel coordinates of `image`, by descending score. Their `notes`
            describe the tiling and pixel scaling that were used.
        """
        scaling = PixelScaling(bands, range, nodata)
        area = AreaOfInterest.from_file(aoi) if aoi else None
        tiling = tile, overlap, scales, one_pass
        options = PredictionOptions(*tiling, scaling, score_thr, batch_size, area)
        open_image = partial(_open_tiled_image, image, self._backend.card, options)
        with open_image() as tiled_image:
            detections = SlidingWindow(self._backend, score_thr, batch_size).run(tiled_image)
        return ImageDetections(**vars(detections), open_image=open_image)


@contextmanager
def _open_tiled_image(
    image: str | Path | np.ndarray, card: ModelCard, options: PredictionOptions
) -> Iterator[TiledImage]:
    with _to_raster(image) as raster:
        yield TiledImage.from_raster(raster, card, options)


def _to_raster(image: str | Path | np.ndarray) -> Raster:
    if isinstance(image, str | Path) and not Path(image).is_dir():
        return open_raster(Path(image))
    if isinstance(image, str | Path | list | tuple):
        raise UserError(
            "predict takes one image, not a directory or a sequence; call it for each image, "
            "or run s2anet predict"
        )
    if isinstance(image, Image.Image) and image.mode in NON_RGB_MODES:
        image = np.asarray(image.convert("RGB"))
    pixels = image if np.ma.isMaskedArray(image) else np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] <= MAX_MULTISPECTRAL_BANDS < pixels.shape[2]:
        hint = "use array.transpose(1, 2, 0)"
        raise UserError(f"image has shape {pixels.shape}, but its bands must come last: {hint}")
    return ArrayRaster(pixels)
