// The neighbors, weights and gradients of one bilinear sample.
#pragma once

#include <cmath>

#include "portable.h"
#include "s2anet.h"

namespace s2anet {

// Returns the center of interval `index` when [-1/2, 1/2] is split into `count` equal intervals.
template <class T>
S2ANET_INLINE T get_tap_center(int index, int count) {
  return (T(index) - T(count - 1) / 2) / T(count);
}

// Writes the point, in cells, that is offset from the box center by the given fractions of its
// sides.
template <class T>
S2ANET_INLINE void compute_tap_point(const T* box, T cos, T sin, T width_fraction,
                                     T height_fraction, T stride, T* point) {
  const T local_x = box[2] * width_fraction, local_y = box[3] * height_fraction;
  point[0] = (box[0] + local_x * cos - local_y * sin) / stride;
  point[1] = (box[1] + local_x * sin + local_y * cos) / stride;
}

// One sampling point of one channel group. Its neighbors are in row-major order: top left, top
// right, bottom left, bottom right.
template <class T>
struct Sample {
  int64_t offset[4] = {-1, -1, -1, -1};  // of each neighbor in the features; -1 if outside
  T fraction_x = 0, fraction_y = 0;      // distance from the top left neighbor
  T scale;

  // `index` is the flat index into the chunk's (rows, taps, groups).
  S2ANET_INLINE Sample(const s2anet_sampling& shape, const T* points, const T* mask, int64_t index,
                       int64_t image, int64_t group)
      : scale(mask ? mask[index] : T(1)) {
    const T x = points[2 * index], y = points[2 * index + 1];
    // NaN fails this test too, so only in-range values reach the integer casts.
    if (!(x >= -1 && x < T(shape.width) && y >= -1 && y < T(shape.height))) return;
    const T left = std::floor(x), top = std::floor(y);
    fraction_x = x - left;
    fraction_y = y - top;
    const int64_t column = int64_t(left), row = int64_t(top);
    const int64_t channels = shape.groups * shape.group_channels;
    const int64_t cell = (image * shape.height + row) * shape.width + column;
    const int64_t base_offset = cell * channels + group * shape.group_channels;
    // In float32 the size of a very large map may round up, so both bounds are tested again.
    const bool has_column[2] = {column >= 0 && column < shape.width, column + 1 < shape.width};
    const bool has_row[2] = {row >= 0 && row < shape.height, row + 1 < shape.height};
    for (int k = 0; k < 4; ++k)
      if (has_column[k % 2] && has_row[k / 2])
        offset[k] = base_offset + (k / 2 * shape.width + k % 2) * channels;
  }

  S2ANET_INLINE T get_weight(int k) const { return get_bilinear_weight(k) * scale; }

  // `dot` holds the dot product of each neighbor's channels with the column's gradient.
  S2ANET_INLINE void write_grads(const T (&dot)[4], T* grad_point, T* grad_mask) const {
    grad_point[0] = scale * ((dot[1] - dot[0]) * (1 - fraction_y) + (dot[3] - dot[2]) * fraction_y);
    grad_point[1] = scale * ((dot[2] - dot[0]) * (1 - fraction_x) + (dot[3] - dot[1]) * fraction_x);
    *grad_mask = get_bilinear_weight(0) * dot[0] + get_bilinear_weight(1) * dot[1] +
                 get_bilinear_weight(2) * dot[2] + get_bilinear_weight(3) * dot[3];
  }

 private:
  S2ANET_INLINE T get_bilinear_weight(int k) const {
    return (k % 2 ? fraction_x : 1 - fraction_x) * (k / 2 ? fraction_y : 1 - fraction_y);
  }
};

}  // namespace s2anet
