"""Rotations, patches and zooms. mmdet's flips, resizes and crops work through `RotatedBoxes`."""

from collections.abc import Sequence

import cv2
import numpy as np
from mmcv.transforms import BaseTransform

from s2anet.datasets.transforms.loading import Results
from s2anet.errors import UserError
from s2anet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RandomRotate(BaseTransform):
    """A random rotation about the image center, with black padding.

    Objects whose center leaves the image are dropped.

    Args:
        prob: The probability of rotating, from 0 to 1.
        angles: The clockwise angles to choose from, in degrees. None samples any angle.
        upright_classes: An image with one of these classes is rotated only by multiples of 90
            degrees. Round objects, such as storage tanks, always have axis-aligned labels.
    """

    def __init__(
        self,
        prob: float = 0.5,
        angles: Sequence[float] | None = None,
        upright_classes: Sequence[str] = (),
    ) -> None:
        self.prob = prob
        self.angles = angles
        self.upright_classes = set(upright_classes)

    def transform(self, results: Results) -> Results:
        if np.random.random() >= self.prob:
            return results
        angles, names = self.angles, (results["classes"][k] for k in results["gt_bboxes_labels"])
        if self.upright_classes and not self.upright_classes.isdisjoint(names):
            angles = (90, 180, 270)
        angle = float(np.random.choice(angles) if angles else np.random.uniform(-180, 180))
        height, width = results["img"].shape[:2]
        # OpenCV indexes pixel centers, and its angles are counterclockwise.
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -angle, 1)
        results["img"] = cv2.warpAffine(results["img"], matrix, (width, height))
        results["gt_bboxes"].rotate_((width / 2, height / 2), angle)
        return _drop_outside_boxes(results)


@TRANSFORMS.register_module()
class RandomQuarterTurn(BaseTransform):
    """A lossless random rotation by 90, 180 or 270 degrees.

    Args:
        prob: The probability of rotating, from 0 to 1.
    """

    def __init__(self, prob: float = 0.75) -> None:
        self.prob = prob

    def transform(self, results: Results) -> Results:
        if np.random.random() >= self.prob:
            return results
        quarters = np.random.randint(1, 4)
        input_height, input_width = results["img"].shape[:2]
        results["img"] = np.ascontiguousarray(np.rot90(results["img"], -quarters))
        height, width = results["img_shape"] = results["img"].shape[:2]
        results["gt_bboxes"].translate_((-input_width / 2, -input_height / 2))
        results["gt_bboxes"].rotate_((0, 0), 90 * quarters)
        results["gt_bboxes"].translate_((width / 2, height / 2))
        return results


@TRANSFORMS.register_module()
class RandomPatch(BaseTransform):
    """A random rotated and zoomed square crop, usually around one of the image's objects.

    Where objects are sparse, a batch of patches has several times as many as one of full images.
    Objects whose center is outside the patch are dropped. Pixels outside the image are black.

    Args:
        size: The side of the patch, in pixels.
        zoom: The (min, max) scale factor, which is sampled log-uniformly.
        turn_prob: The probability of rotating by an arbitrary angle, from 0 to 1.
        object_prob: The probability that the patch is positioned to contain an object, from 0 to
            1. Otherwise its position is random.
    """

    def __init__(
        self,
        size: int,
        zoom: tuple[float, float] = (0.75, 1.33),
        turn_prob: float = 0.5,
        object_prob: float = 0.8,
    ) -> None:
        if size < 1 or np.shape(zoom) != (2,) or not 0 < zoom[0] <= zoom[1]:
            raise UserError(
                "RandomPatch needs a positive size and zoom=(min, max) above 0, "
                f"got size={size} and zoom={zoom}"
            )
        self.size = size
        self.zoom = zoom
        self.turn_prob = turn_prob
        self.object_prob = object_prob

    def transform(self, results: Results) -> Results:
        boxes, shape = results["gt_bboxes"], (self.size, self.size)
        zoom = float(np.exp(np.random.uniform(*np.log(self.zoom))))
        angle = np.random.uniform(-180, 180) if np.random.random() < self.turn_prob else 0
        source, target = self._sample_pivot(results, zoom)
        # OpenCV indexes pixel centers, and its angles are counterclockwise.
        matrix = cv2.getRotationMatrix2D(tuple(source - 0.5), -angle, zoom)
        matrix[:, 2] += target - source
        results["img"] = cv2.warpAffine(results["img"], matrix, shape)
        results["img_shape"] = shape
        boxes.translate_(tuple(-source))
        boxes.rotate_((0, 0), angle)
        boxes.rescale_((zoom, zoom))
        boxes.translate_(tuple(target))
        return _drop_outside_boxes(results)

    def _sample_pivot(self, results: Results, zoom: float) -> tuple[np.ndarray, np.ndarray]:
        """Sample a point in the image and its position in the patch, both in pixels."""
        boxes, center = results["gt_bboxes"].numpy(), np.full(2, self.size / 2)
        if len(boxes) and np.random.random() < self.object_prob:
            box = boxes[np.random.randint(len(boxes))].astype(float)
            max_offset = max(self.size - zoom * box[2:4].max(), 0) / 2
            return box[:2], center + np.random.uniform(-max_offset, max_offset, 2)
        image_size = np.array(results["img"].shape[1::-1])
        max_offset = np.maximum(image_size - self.size / zoom, 0) / 2
        return image_size / 2 + np.random.uniform(-max_offset, max_offset), center


@TRANSFORMS.register_module()
class Zoom(BaseTransform):
    """A resize for testing that, unlike a second `Resize`, accumulates `scale_factor`.

    Args:
        factor: The scale factor of the width and the height.
    """

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def transform(self, results: Results) -> Results:
        height, width = (max(1, round(side * self.factor)) for side in results["img"].shape[:2])
        return results | {
            "img": cv2.resize(results["img"], (width, height)),
            "img_shape": (height, width),
            "scale_factor": (width / results["ori_shape"][1], height / results["ori_shape"][0]),
        }


def _drop_outside_boxes(results: Results) -> Results:
    results["gt_bboxes"].clip_(results["img"].shape[:2])
    is_inside = results["gt_bboxes"].is_inside(results["img"].shape[:2]).numpy()
    for key in ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags"):
        results[key] = results[key][is_inside]
    return results
