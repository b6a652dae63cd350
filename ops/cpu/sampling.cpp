// The columns of a sampled convolution, their gradients, and the sampling points of AlignConv.
#include <algorithm>
#include <vector>

#include "runtime.h"
#include "sampler.h"

namespace s2anet {
namespace {

template <class T>
void gather(const Sampler<T>& sampler, const T* features, T* columns) {
  const std::vector<T> zeros(sampler.shape.group_channels);
  parallel_for(sampler.shape.row_count, sampler.row_grain(), [&](int64_t begin, int64_t end) {
    gather_rows(sampler, begin, end, features, zeros.data(), columns + begin * sampler.depth());
  });
}

// Adds a column's gradient to the channels [first, last) of the sample's neighbors.
template <class T>
void scatter_sample(const Sample<T>& sample, const T* grad, int64_t first, int64_t last,
                    T* grad_features) {
  for (int k = 0; k < 4; ++k) {
    if (sample.offset[k] < 0) continue;
    T* target = grad_features + sample.offset[k];
    const T weight = sample.get_weight(k);
#pragma omp simd
    for (int64_t c = first; c < last; ++c) target[c] += weight * grad[c];
  }
}

// The work is partitioned by channel, not by row: no two threads write the same value, and the
// summation order is fixed.
template <class T>
void scatter(const Sampler<T>& sampler, const T* grad_columns, T* grad_features) {
  constexpr int64_t kBlockChannels = 128 / sizeof(T);  // a core fetches cache lines in pairs
  const int64_t count = sampler.shape.group_channels;
  parallel_for((count + kBlockChannels - 1) / kBlockChannels, 1, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kBlockChannels, last = std::min(end * kBlockChannels, count);
    sampler.for_each(0, sampler.shape.row_count, [&](int64_t index, const Sample<T>& sample) {
      scatter_sample(sample, grad_columns + index * count, first, last, grad_features);
    });
  });
}

template <class T>
void compute_point_grads(const Sampler<T>& sampler, const T* features, const T* grad_columns,
                         T* grad_points, T* grad_mask) {
  const int64_t count = sampler.shape.group_channels;
  parallel_for(sampler.shape.row_count, sampler.row_grain(), [&](int64_t begin, int64_t end) {
    sampler.for_each(begin, end, [&](int64_t index, const Sample<T>& sample) {
      const T* grad = grad_columns + index * count;
      T dot[4] = {};
      for (int k = 0; k < 4; ++k) {
        if (sample.offset[k] < 0) continue;
        const T* neighbor = features + sample.offset[k];
        T sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t c = 0; c < count; ++c) sum += neighbor[c] * grad[c];
        dot[k] = sum;
      }
      sample.write_grads(dot, grad_points + 2 * index, grad_mask + index);
    });
  });
}

template <class T>
void compute_tap_points(const T* boxes, int64_t count, int rows, int columns, T stride, T* points) {
  parallel_for(count, 1024, [&](int64_t begin, int64_t end) {
    T* point = points + 2 * begin * rows * columns;
    for (const T* box = boxes + 5 * begin; box < boxes + 5 * end; box += 5) {
      const T cos = std::cos(box[4]), sin = std::sin(box[4]);
      for (int row = 0; row < rows; ++row)
        for (int column = 0; column < columns; ++column, point += 2)
          compute_tap_point(box, cos, sin, get_tap_center<T>(column, columns),
                            get_tap_center<T>(row, rows), stride, point);
    }
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_gather(const s2anet_call* call, const s2anet_sampling* shape,
                           const void* features, const void* points, const void* mask,
                           void* columns) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    gather<T>({*shape, (const T*)points, (const T*)mask}, (const T*)features, (T*)columns);
  });
}

s2anet_error s2anet_scatter(const s2anet_call* call, const s2anet_sampling* shape,
                            const void* grad_columns, const void* points, const void* mask,
                            void* grad_features) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    scatter<T>({*shape, (const T*)points, (const T*)mask}, (const T*)grad_columns,
               (T*)grad_features);
  });
}

s2anet_error s2anet_gather_backward_points(const s2anet_call* call, const s2anet_sampling* shape,
                                           const void* features, const void* points,
                                           const void* mask, const void* grad_columns,
                                           void* grad_points, void* grad_mask) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    compute_point_grads<T>({*shape, (const T*)points, (const T*)mask}, (const T*)features,
                           (const T*)grad_columns, (T*)grad_points, (T*)grad_mask);
  });
}

s2anet_error s2anet_tap_points(const s2anet_call* call, const void* boxes, int64_t count,
                               int32_t rows, int32_t columns, double stride, void* points) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    compute_tap_points((const T*)boxes, count, rows, columns, T(stride), (T*)points);
  });
}
