"""The compiled CUDA backend, which adds the inverse index for a backward pass without atomics."""

from typing import NamedTuple

import torch
from torch import Tensor

from s2anet.ops import reference
from s2anet.ops.checks import promote_to_float32
from s2anet.ops.library import Sampling
from s2anet.ops.native import MAX_INDEXED_SAMPLES, Kernels, check_tensor
from s2anet.ops.reference.sampling import SamplePoints


class InverseIndex(NamedTuple):
    """Linked lists of the samples that read each cell, as ops/include/s2anet.h describes them."""

    samples: SamplePoints
    heads: Tensor  # (images, height + 1, width + 1, taps)
    next_samples: Tensor  # (rows, taps)


class CudaKernels(Kernels):
    """The kernels of the CUDA library."""

    name = "compiled CUDA kernels"

    def scatter(self, grad_features: Tensor, samples: SamplePoints, grad_columns: Tensor) -> None:
        if torch.are_deterministic_algorithms_enabled():
            # The kernel's atomic additions are unordered; torch's index_add_ respects this setting.
            reference.scatter(grad_features, samples, grad_columns)
        else:
            super().scatter(grad_features, samples, grad_columns)

    def build_inverse_index(self, samples: SamplePoints, height: int, width: int) -> InverseIndex:
        """Index the single-group `samples` of a batch by the `height` x `width` cells they read."""
        points, mask, first_row, rows_per_image = samples
        row_count, tap_count = points.shape[:2]
        check_tensor(points, promote_to_float32(points.dtype), (row_count, tap_count, 1, 2))
        if first_row or row_count % rows_per_image or row_count * tap_count > MAX_INDEXED_SAMPLES:
            raise ValueError(
                "the inverse index requires entire images and fewer than 2^31 samples, got "
                f"{first_row=}, {row_count=}, {rows_per_image=} and {tap_count=}"
            )
        if mask is not None:
            check_tensor(mask, points.dtype, (row_count, tap_count, 1))
        image_count = row_count // rows_per_image
        heads = points.new_empty(image_count, height + 1, width + 1, tap_count, dtype=torch.int32)
        next_samples = points.new_empty(row_count, tap_count, dtype=torch.int32)
        is_sorted = torch.are_deterministic_algorithms_enabled()
        # Sorting needs a copy of both arrays, each padded to 16 bytes.
        workspace_bytes = heads.nbytes + next_samples.nbytes + 32 if is_sorted else 0
        shape = Sampling(height, width, 1, 0, tap_count, rows_per_image, 0, row_count)
        arguments = shape, points, is_sorted, heads, next_samples
        self._call("build_inverse_index", points, arguments, workspace_bytes)
        return InverseIndex(samples, heads, next_samples)

    def gather_transposed(
        self, vectors: Tensor, inverse_index: InverseIndex, first_cell: int, sums: Tensor
    ) -> None:
        """Sum, for each cell and tap, the weighted `vectors` of the rows that sample the cell.

        Args:
            vectors: (rows, C).
            inverse_index: The result of `build_inverse_index`.
            first_cell: The index, across the batch, of the first cell in `sums`.
            sums: The output, of shape (cells, taps, C).
        """
        (points, mask, _, rows_per_image), heads, next_samples = inverse_index
        row_count, tap_count = next_samples.shape
        cell_count, _, channels = sums.shape
        height, width = heads.shape[1] - 1, heads.shape[2] - 1
        total_cells = len(heads) * height * width
        check_tensor(vectors, sums.dtype, (row_count, channels))
        check_tensor(sums, sums.dtype, (cell_count, tap_count, channels))
        check_tensor(points, promote_to_float32(sums.dtype), points.shape)
        if not 0 <= first_cell <= total_cells - cell_count:
            raise ValueError(f"{first_cell=} and {cell_count=} are outside {total_cells} cells")
        shape = Sampling(height, width, 1, channels, tap_count, rows_per_image, 0, row_count)
        arguments = shape, vectors, points, mask, heads, next_samples, first_cell, cell_count, sums
        self._call("gather_transposed", sums, arguments)
