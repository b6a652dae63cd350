// Bilinear sampling of channel vectors from a channels-last feature map.
#pragma once

#include "sampling.h"

namespace s2anet {

template <class T>
struct Sampler {
  const s2anet_sampling& shape;
  const T *points, *mask;

  int64_t depth() const { return shape.tap_count * shape.groups * shape.group_channels; }
  int64_t row_grain() const { return 1 + 32768 / (1 + depth()); }

  template <class Visit>
  void for_each(int64_t begin_row, int64_t end_row, Visit visit) const {
    int64_t index = begin_row * shape.tap_count * shape.groups;
    for (int64_t row = begin_row; row < end_row; ++row) {
      const int64_t image = (shape.first_row + row) / shape.rows_per_image;
      for (int64_t tap = 0; tap < shape.tap_count; ++tap)
        for (int64_t group = 0; group < shape.groups; ++group, ++index)
          visit(index, Sample<T>(shape, points, mask, index, image, group));
    }
  }
};

// Writes the columns of the rows [begin, end), starting at `columns`.
template <class T>
void gather_rows(const Sampler<T>& sampler, int64_t begin, int64_t end, const T* features,
                 const T* zeros, T* columns) {
  const int64_t channels = sampler.shape.group_channels;
  sampler.for_each(begin, end, [&](int64_t, const Sample<T>& sample) {
    const T* neighbors[4];
    T weights[4];
    for (int k = 0; k < 4; ++k) {
      neighbors[k] = sample.offset[k] < 0 ? zeros : features + sample.offset[k];
      weights[k] = sample.get_weight(k);
    }
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c)
      columns[c] = (weights[0] * neighbors[0][c] + weights[1] * neighbors[1][c]) +
                   (weights[2] * neighbors[2][c] + weights[3] * neighbors[3][c]);
    columns += channels;
  });
}

}  // namespace s2anet
