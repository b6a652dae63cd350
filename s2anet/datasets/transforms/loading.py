"""The transforms that load a tile's image and boxes."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from torch.utils.data import get_worker_info

from s2anet.datasets.images.area_of_interest import mask_outside_area
from s2anet.datasets.images.io import read_image
from s2anet.models.box_types import as_box_type
from s2anet.registry import TRANSFORMS
from s2anet.utils.limits import MB

Results = dict[str, Any]
UNBOUNDED_SHAPE = (1 << 30, 1 << 30)  # the shape of an image that is not loaded yet


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """A transform that reads `img_path` into `img` as (H, W, 3) 8-bit BGR.

    Args:
        cache_mb: The size limit of the cache of decoded images, in MiB, divided among the loader's
            workers. It has no effect where s2anet's runner keeps the tiles in a shared store.
    """

    def __init__(self, cache_mb: float = 0) -> None:
        self.cache_mb = cache_mb
        self._cache: dict[str, np.ndarray] = {}
        self._cached_bytes = 0

    def _read_cached(self, results: Results) -> np.ndarray:
        if (path := results["img_path"]) in self._cache:
            return self._cache[path].copy()  # a later transform may modify it in place
        image, worker = read_image(Path(path), results.get("scaling")), get_worker_info()
        capacity = self.cache_mb * MB / (worker.num_workers if worker else 1)
        if self._cached_bytes + image.nbytes <= capacity:
            self._cache[path], self._cached_bytes = image.copy(), self._cached_bytes + image.nbytes
        return image

    def transform(self, results: Results) -> Results:
        if (read_tile := results.pop("read_tile", None)) is None:
            image = self._mask_and_resize(self._read_cached(results), results)
        else:
            path, scaling = Path(results["img_path"]), results.get("scaling")
            image = read_tile(lambda: self._mask_and_resize(read_image(path, scaling), results))
        return results | {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}

    def _mask_and_resize(self, image: np.ndarray, results: Results) -> np.ndarray:
        if (area := results.get("area")) is not None:  # objects outside it are not labeled
            image = mask_outside_area(image, area)
        if (zoom := results.get("zoom", 1)) != 1:
            image = cv2.resize(image, None, fx=zoom, fy=zoom)
        return image


@TRANSFORMS.register_module()
class LoadBoxes(BaseTransform):
    """A transform that sets mmdet's `gt_bboxes`, `gt_bboxes_labels` and `gt_ignore_flags`."""

    def transform(self, results: Results) -> Results:
        boxes = as_box_type(results["boxes"])
        boxes.clip_(results.get("img_shape", UNBOUNDED_SHAPE))
        return results | {
            "gt_bboxes": boxes,
            "gt_bboxes_labels": results["labels"],
            "gt_ignore_flags": np.zeros(len(results["labels"]), dtype=bool),
        }
