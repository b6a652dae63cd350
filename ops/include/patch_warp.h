// Computes one pixel of a mosaic. s2anet/ops/reference/patches.py is the reference implementation.
#pragma once

#include <cmath>

#include "portable.h"
#include "s2anet.h"

namespace s2anet {

// Writes the three channels of pixel (x, y) of one image.
S2ANET_INLINE void warp_pixel(const s2anet_patches& patches, int64_t image, int64_t y, int64_t x,
                              uint8_t* pixel) {
  const int64_t grid = patches.grid_size, size = patches.image_size;
  const int64_t patch = (image * grid + y * grid / size) * grid + x * grid / size;
  const int64_t* tile = patches.tiles + 3 * patch;
  const int64_t offset = tile[0], height = tile[1], width = tile[2];
  const float* affine = patches.affines + 6 * patch;
  const float tile_x = affine[0] * float(x) + affine[1] * float(y) + affine[2];
  const float tile_y = affine[3] * float(x) + affine[4] * float(y) + affine[5];
  const bool is_in_pool = offset >= 0 && 3 * double(height) * double(width) + double(offset) <=
                                             double(patches.pool_bytes);

  float sums[3] = {};
  // NaN fails this test too, so only in-range values reach the integer casts.
  if (is_in_pool && tile_x > -1 && tile_x < float(width) && tile_y > -1 && tile_y < float(height)) {
    const float left = std::floor(tile_x), top = std::floor(tile_y);
    for (int corner = 0; corner < 4; ++corner) {
      const int64_t column = int64_t(left) + corner % 2, row = int64_t(top) + corner / 2;
      if (column < 0 || column >= width || row < 0 || row >= height) continue;
      const float weight =
          (1 - std::fabs(tile_x - float(column))) * (1 - std::fabs(tile_y - float(row)));
      const uint8_t* source = patches.pool + offset + 3 * (row * width + column);
      for (int channel = 0; channel < 3; ++channel) sums[channel] += weight * source[channel];
    }
  }
  for (int channel = 0; channel < 3; ++channel) {
    const float* gains = patches.colors + 12 * patch + 4 * channel;
    const float value = gains[0] * sums[0] + gains[1] * sums[1] + gains[2] * sums[2] + gains[3];
    pixel[channel] = uint8_t(value > 0 ? (value < 255 ? value + 0.5f : 255) : 0);
  }
}

}  // namespace s2anet
