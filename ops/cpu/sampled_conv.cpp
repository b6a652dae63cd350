// Fused sampling and GEMM, so that the columns never leave the cache.
#include <algorithm>

#include "gemm.h"
#include "sampler.h"

namespace s2anet {
namespace {

constexpr int64_t kChunkRows = 8 * kRowGroupSize;

void convolve(const Sampler<float>& sampler, const float* features, const float* filters,
              int64_t out_channels, float* result) {
  const int64_t row_count = sampler.shape.row_count, depth = sampler.depth();
  const int64_t padded_channels = round_up(out_channels, kPanelWidth);
  parallel_for_with_lanes(
      ceil_div(row_count, kChunkRows), 1, [&](auto lanes, int64_t begin, int64_t end) {
        const AlignedBuffer columns(kChunkRows * depth), products(kChunkRows * padded_channels);
        const AlignedBuffer zeros(sampler.shape.group_channels);
        const MatrixView left{columns.data(), depth, 1};
        for (int64_t first = begin * kChunkRows; first < end * kChunkRows; first += kChunkRows) {
          const int64_t chunk_rows = std::min(kChunkRows, row_count - first);
          gather_rows<float>(sampler, first, first + chunk_rows, features, zeros.data(),
                             columns.data());
          Gemm<>{left, view_panels(filters, depth), depth, products.data(), padded_channels}
              .compute(lanes, round_up(chunk_rows, kRowGroupSize), out_channels);
          for (int64_t n = 0; n < chunk_rows; ++n)
            std::copy_n(products.data() + n * padded_channels, out_channels,
                        result + (first + n) * out_channels);
        }
      });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_sampled_conv(const s2anet_call* call, const s2anet_sampling* shape,
                                 const float* features, const float* points, const float* mask,
                                 const float* filters, int64_t out_channels, float* result) {
  return dispatch_float(
      call, [&] { convolve({*shape, points, mask}, features, filters, out_channels, result); });
}
