"""Renders a batch of mosaics from a pool of decoded tiles."""

from torch import Tensor

from s2anet.ops.backend import bind_kernel
from s2anet.ops.checks import check_one_device, check_shape
from s2anet.ops.operators import define_operator


def warp_patches(
    pool: Tensor, tiles: Tensor, affines: Tensor, colors: Tensor, image_size: int
) -> Tensor:
    """Fill each cell of a G x G grid with a bilinearly sampled, color-transformed tile region.

    Pixel (x, y) lies in the cell at row y * G // image_size and column x * G // image_size.

    Args:
        pool: uint8 (bytes,), which holds tiles of shape (height, width, 3).
        tiles: int64 (N, G, G, 3): the offset in `pool`, the height and the width of each tile.
        affines: float32 (N, G, G, 2, 3), from an output pixel's (x, y, 1) to the tile's (x, y).
            Both are pixel indices, as in OpenCV. Pixels outside the tile are black.
        colors: float32 (N, G, G, 3, 4), from the three sampled channels and 1 to the output's.
        image_size: The side of each output image, in pixels.

    Returns:
        uint8 (N, image_size, image_size, 3).
    """
    check_one_device(pool=pool, tiles=tiles, affines=affines, colors=colors)
    check_shape("pool", pool, ("bytes",))
    check_shape("tiles", tiles, ("N", "G", "G", 3))
    grid_shape = tiles.shape[0], tiles.shape[1], tiles.shape[1]
    check_shape("affines", affines, (*grid_shape, 2, 3))
    check_shape("colors", colors, (*grid_shape, 3, 4))
    return _warp_operator(pool, tiles, affines, colors, image_size)


_warp_operator = define_operator(
    "warp_patches(Tensor pool, Tensor tiles, Tensor affines, Tensor colors, int size) -> Tensor",
    bind_kernel("warp_patches"),
    lambda pool, tiles, affines, colors, size: pool.new_empty(tiles.shape[0], size, size, 3),
)
