"""Tensor wrappers for the kernels that both compiled libraries implement.

Every dtype, shape and stride is checked before a pointer is passed to C. `s2anet.ops.reference`
has the same functions in plain torch, and documents them.
"""

import ctypes
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from s2anet.ops.checks import promote_to_float32
from s2anet.ops.library import Call, Patches, Sampling
from s2anet.ops.reference.sampling import SamplePoints

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
MAX_INDEXED_SAMPLES = 2**31 - 1  # an inverse index stores sample indices as int32


class Kernels:
    """The base class of the compiled backends, with the kernels that they have in common."""

    name: str

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def get_storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which features of `dtype` are sampled and multiplied."""
        return dtype

    def tap_points(self, boxes: Tensor, rows: int, columns: int, stride: float) -> Tensor:
        """Return the (..., rows * columns, 2) sampling points of (..., 5) `boxes`."""
        check_tensor(boxes, promote_to_float32(boxes.dtype), (*boxes.shape[:-1], 5))
        points = boxes.new_empty(*boxes.shape[:-1], rows * columns, 2)
        self._call("tap_points", boxes, (boxes, boxes.numel() // 5, rows, columns, stride, points))
        return points

    def gather(self, features: Tensor, samples: SamplePoints, columns: Tensor) -> None:
        """Sample `features` at `samples` into `columns`."""
        shape = get_sampling_shape(features, samples, columns)
        check_tensor(features, columns.dtype, features.shape)
        self._call("gather", columns, (shape, features, samples.points, samples.mask, columns))

    def scatter(self, grad_features: Tensor, samples: SamplePoints, grad_columns: Tensor) -> None:
        """Accumulate `grad_columns` into `grad_features`. This is the transpose of `gather`."""
        shape = get_sampling_shape(grad_features, samples, grad_columns)
        check_tensor(grad_features, samples.points.dtype, grad_features.shape)
        arguments = shape, grad_columns, samples.points, samples.mask, grad_features
        self._call("scatter", grad_columns, arguments)

    def gather_backward_points(
        self, features: Tensor, samples: SamplePoints, grad_columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `gather` with respect to the points and the mask."""
        shape, points = get_sampling_shape(features, samples, grad_columns), samples.points
        check_tensor(features, grad_columns.dtype, features.shape)
        grads = points.new_empty(points.shape), points.new_empty(points.shape[:-1])
        arguments = shape, features, points, samples.mask, grad_columns, *grads
        self._call("gather_backward_points", grad_columns, arguments)
        return grads

    def overlap_matrix(self, a: Tensor, b: Tensor, over_first: bool) -> Tensor:
        """Return the (n, m) overlaps of all pairs of boxes from `a` and `b`."""
        _check_boxes(a)
        check_tensor(b, a.dtype, (len(b), 5))
        overlaps = a.new_empty(len(a), len(b))
        arguments = a, len(a), b, len(b), over_first, overlaps
        self._call("overlap_matrix", a, arguments, self._get_workspace_bytes(len(a) + len(b)))
        return overlaps

    def overlap_pairs(self, a: Tensor, b: Tensor, over_first: bool) -> Tensor:
        """Return the (n,) overlaps of a[i] and b[i]."""
        _check_boxes(a)
        check_tensor(b, a.dtype, a.shape)
        overlaps = a.new_empty(len(a))
        self._call("overlap_pairs", a, (a, b, len(a), over_first, overlaps))
        return overlaps

    def overlap_pairs_backward(
        self, a: Tensor, b: Tensor, over_first: bool, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `overlap_pairs` with respect to `a` and `b`."""
        _check_boxes(a)
        check_tensor(b, a.dtype, a.shape)
        check_tensor(grad, a.dtype, (len(a),))
        grads = a.new_empty(a.shape), a.new_empty(a.shape)
        self._call("overlap_pairs_backward", a, (a, b, len(a), over_first, grad, *grads))
        return grads

    def match(
        self, anchors: Tensor, objects: Tensor, tolerance: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best IoU, best object and low-quality match of each of a batch of anchors."""
        image_count, anchor_count, _ = anchors.shape
        object_count = objects.shape[1]
        check_tensor(anchors, promote_to_float32(anchors.dtype), (image_count, anchor_count, 5))
        check_tensor(objects, anchors.dtype, (image_count, object_count, 5))
        best_iou = anchors.new_empty(image_count, anchor_count)
        best_object = torch.empty_like(best_iou, dtype=torch.int64)
        matches = best_iou, best_object, torch.empty_like(best_object)
        arguments = image_count, anchors, anchor_count, objects, object_count, tolerance, *matches
        workspace_bytes = self._get_workspace_bytes(image_count * (anchor_count + object_count))
        self._call("match", anchors, arguments, workspace_bytes)
        return matches

    def find_enclosing_boxes(
        self, points: Tensor, boxes: Tensor, labels: Tensor, class_count: int
    ) -> Tensor:
        """Return the (images, points, classes) index of each point's first enclosing box."""
        image_count, box_count = labels.shape
        check_tensor(points, promote_to_float32(points.dtype), (len(points), 2))
        check_tensor(boxes, points.dtype, (image_count, box_count, 5))
        check_tensor(labels, torch.int64, (image_count, box_count))
        indices = points.new_empty(image_count, len(points), class_count, dtype=torch.int32)
        arguments = image_count, points, len(points), boxes, labels, box_count, class_count, indices
        workspace_bytes = self._get_workspace_bytes(labels.numel())
        self._call("find_enclosing_boxes", points, arguments, workspace_bytes)
        return indices

    def warp_patches(
        self, pool: Tensor, tiles: Tensor, affines: Tensor, colors: Tensor, image_size: int
    ) -> Tensor:
        """Return (N, image_size, image_size, 3) mosaics of the tiles in `pool`."""
        image_count, grid_size = tiles.shape[:2]
        grid_shape = image_count, grid_size, grid_size
        check_tensor(pool, torch.uint8, (len(pool),))
        check_tensor(tiles, torch.int64, (*grid_shape, 3))
        check_tensor(affines, torch.float32, (*grid_shape, 2, 3))
        check_tensor(colors, torch.float32, (*grid_shape, 3, 4))
        if grid_size < 1:
            raise ValueError(f"tiles must have at least one cell, got {tuple(tiles.shape)}")
        tensors = pool, tiles, affines, colors
        pointers = (_get_pointer("warp_patches", tensor, affines.device) for tensor in tensors)
        patches = Patches(image_count, image_size, grid_size, len(pool), *pointers)
        images = pool.new_empty(image_count, image_size, image_size, 3)
        self._call("warp_patches", affines, (patches, images))
        return images

    def nms(self, boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
        """Return the keep mask of `boxes`, sorted by label and then by descending score."""
        _check_boxes(boxes)
        check_tensor(labels, torch.int64, (len(boxes),))
        keep = boxes.new_empty(len(boxes), dtype=torch.bool)
        arguments = boxes, labels, len(boxes), threshold, keep
        self._call("nms", boxes, arguments, self._get_workspace_bytes(len(boxes)))
        return keep

    def _get_workspace_bytes(self, box_count: int) -> int:
        return self.library.s2anet_get_workspace_bytes(box_count)

    def _call(self, name: str, like: Tensor, args: Sequence[Any], workspace_bytes: int = 0) -> None:
        """Call kernel `name` with `args`, in the dtype and on the device of `like`."""
        device, device_index = like.device, like.get_device()
        values = [_get_pointer(name, x, device) if isinstance(x, Tensor) else x for x in args]
        call = Call(DTYPE_CODES[like.dtype], device_index)
        if workspace_bytes:
            # torch's allocator reuses this memory only for later work on the same stream.
            workspace = like.new_empty(workspace_bytes, dtype=torch.uint8)
            call.workspace = workspace.data_ptr()
        if like.is_cuda:
            call.stream = torch.cuda.current_stream(device_index).cuda_stream
        with torch.cuda.device(device_index) if like.is_cuda else nullcontext():
            error = getattr(self.library, f"s2anet_{name}")(call, *values)
        if error:
            raise RuntimeError(f"s2anet's {name} kernel failed: {error.decode()}")


def check_tensor(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `tensor` has exactly this `dtype` and `shape`."""
    if tensor.dtype != dtype or tensor.shape != shape:
        actual = f"{tensor.dtype} {tuple(tensor.shape)}"
        raise ValueError(f"expected {dtype} of shape {tuple(shape)}, got {actual}")


def get_sampling_shape(features: Tensor, samples: SamplePoints, columns: Tensor) -> Sampling:
    """Check that `features`, `samples` and `columns` are consistent, and return their sizes."""
    points, mask, first_row, rows_per_image = samples
    image_count, height, width, channels = features.shape
    row_count, tap_count, groups, _ = points.shape
    check_tensor(points, promote_to_float32(columns.dtype), (row_count, tap_count, groups, 2))
    check_tensor(columns, columns.dtype, (row_count, tap_count, channels))
    if mask is not None:
        check_tensor(mask, points.dtype, (row_count, tap_count, groups))
    if channels % groups or not 0 <= first_row <= image_count * rows_per_image - row_count:
        raise ValueError(
            f"points of shape {tuple(points.shape)} with {first_row=} and {rows_per_image=} "
            f"are incompatible with features of shape {tuple(features.shape)}"
        )
    sizes = height, width, groups, channels // groups, tap_count
    return Sampling(*sizes, rows_per_image, first_row, row_count)


def supports_inverse_index(features: Tensor, points: Tensor) -> bool:
    """Return whether the kernels can index `points` by the cells of `features` that they read."""
    has_valid_size = features.numel() > 0 and 0 < points.numel() // 2 <= MAX_INDEXED_SAMPLES
    return has_valid_size and points.shape[-2] == 1


def _check_boxes(boxes: Tensor) -> None:
    check_tensor(boxes, promote_to_float32(boxes.dtype), (len(boxes), 5))


def _get_pointer(kernel: str, tensor: Tensor, device: torch.device) -> int:
    if tensor.device != device or not tensor.is_contiguous():
        raise ValueError(f"the {kernel} kernel requires contiguous tensors on {device}")
    return tensor.data_ptr()
