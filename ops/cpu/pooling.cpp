// Fused ReLU and max pooling for ResNet's stem. torch's pooling also computes indices, and is slow.
#include <algorithm>

#include "simd.h"

using namespace s2anet;

s2anet_error s2anet_relu_max_pool(const s2anet_call* call, const float* features, int64_t height,
                                  int64_t width, int64_t channels, const float* previous_row,
                                  float* result) {
  const int64_t out_width = (width + 1) / 2;
  const auto pool_rows = [&](auto lanes, int64_t begin, int64_t end) {
    for (int64_t y = begin; y < end; ++y) {
      // An out-of-bounds cell is replaced by its neighbor, which does not change the maximum.
      const float* middle = features + 2 * y * width * channels;
      const float* rows[3] = {
          y > 0 ? middle - width * channels : (previous_row ? previous_row : middle), middle,
          2 * y + 1 < height ? middle + width * channels : middle};
      for (int64_t x = 0; x < out_width; ++x) {
        const int64_t columns[3] = {std::max<int64_t>(2 * x - 1, 0), 2 * x,
                                    std::min(2 * x + 1, width - 1)};
        for_each_vector(lanes, channels, [&](auto vector_lanes, int64_t first) {
          Vector<decltype(vector_lanes)::value> value, max_value = {}, sum = {};
          for (const float* row : rows)
            for (const int64_t column : columns) {
              load(value, row + column * channels + first);
              max_value = value > max_value ? value : max_value;
              sum += value;
            }
          // The sum propagates NaN, which the comparison drops.
          store(sum == sum ? max_value : sum, result + (y * out_width + x) * channels + first);
        });
      }
    }
  };
  return dispatch_float(call, [&] { parallel_for_with_lanes((height + 1) / 2, 1, pool_rows); });
}
