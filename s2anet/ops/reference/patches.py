"""The reference implementation of ops/include/patch_warp.h."""

import torch
from torch import Tensor


def warp_patches(
    pool: Tensor, tiles: Tensor, affines: Tensor, colors: Tensor, image_size: int
) -> Tensor:
    """Render mosaics from the tiles in `pool`, as `s2anet.ops.patches.warp_patches` describes."""
    coordinates = torch.arange(image_size, device=pool.device)
    cells = coordinates * tiles.shape[1] // image_size
    tiles, affines, colors = (x[:, cells[:, None], cells] for x in (tiles, affines, colors))
    offset, height, width = tiles.unbind(-1)
    x, y = coordinates[:, None], coordinates[:, None, None]
    tile_x, tile_y = (affines[..., 0] * x + affines[..., 1] * y + affines[..., 2]).unbind(-1)
    is_in_pool = (offset >= 0) & (offset + 3 * height * width <= len(pool))
    channels, sums = torch.arange(3, device=pool.device), colors.new_zeros(colors.shape[:-1])
    for row in (tile_y.floor(), tile_y.floor() + 1):
        for column in (tile_x.floor(), tile_x.floor() + 1):
            is_inside = is_in_pool & (column >= 0) & (column < width) & (row >= 0) & (row < height)
            weight = (1 - (tile_x - column).abs()) * (1 - (tile_y - row).abs())
            index = (offset + 3 * (row.long() * width + column.long())).where(is_inside, 0)
            sums += weight.where(is_inside, 0)[..., None] * pool[index[..., None] + channels]
    values = (colors[..., :3] * sums[..., None, :]).sum(dim=-1) + colors[..., 3]
    return (values.nan_to_num().clamp(0, 255) + 0.5).to(torch.uint8)
