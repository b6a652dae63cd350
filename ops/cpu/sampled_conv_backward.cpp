// Both gradients of the sampled convolution, from one pass over the samples.
//
// For each tap, each cell accumulates the output gradients of the rows that sample it. That sum
// times the filters is the cell's feature gradient; times the cell's features, it is the cell's
// contribution to the filter gradient. A "line" is a row of cells, indexed across the batch.
#include <algorithm>
#include <numeric>
#include <vector>

#include "gemm.h"
#include "sampler.h"

namespace s2anet {
namespace {

constexpr int64_t kMinBandCells = 8 * kRowGroupSize;

// The samples, counting-sorted by the first line that they read.
struct InverseIndex {
  std::vector<int32_t> starts, samples;

  InverseIndex(const Sampler<float>& sampler, int64_t line_count) : starts(line_count + 2) {
    for_each_sample(sampler, [&](int64_t, int64_t line) { ++starts[line + 2]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    samples.resize(starts.back());
    for_each_sample(sampler,
                    [&](int64_t index, int64_t line) { samples[starts[line + 1]++] = index; });
  }

 private:
  template <class Visit>
  static void for_each_sample(const Sampler<float>& sampler, Visit visit) {
    const int64_t height = sampler.shape.height, rows_per_image = sampler.shape.rows_per_image;
    const int64_t count = rows_per_image * sampler.shape.tap_count;
    for (int64_t image = 0; image < sampler.shape.row_count / rows_per_image; ++image)
      for (int64_t index = image * count; index < (image + 1) * count; ++index)
        if (const float y = sampler.points[2 * index + 1]; y >= -1 && y < float(height))
          visit(index, image * height + std::clamp<int64_t>(y, 0, height - 1));
  }
};

struct BackwardPass {
  Sampler<float> sampler;
  const float *features, *grad, *filters;
  int64_t out_channels;
  float *grad_features, *sums;

  // Each partition of the lines has a separate partial sum, so no two threads write the same value.
  void compute_gradients(int64_t partition_count) const {
    const s2anet_sampling& shape = sampler.shape;
    const int64_t width = shape.width;
    const int64_t line_count = shape.row_count / shape.rows_per_image * shape.height;
    const int64_t band_height = ceil_div(kMinBandCells, width);
    const int64_t band_capacity = round_up(band_height * width, kRowGroupSize);
    const int64_t channels = shape.group_channels;
    const InverseIndex inverse_index(sampler, line_count);
    parallel_for_with_lanes(partition_count, 1, [&](auto lanes, int64_t begin, int64_t end) {
      const AlignedBuffer band_buffer(band_capacity * depth());
      const AlignedBuffer carry_buffer(band_capacity * depth()), scratch(band_capacity * channels);
      float *band_sums = band_buffer.data(), *carry_sums = carry_buffer.data();
      for (int64_t partition = begin; partition < end; ++partition) {
        const int64_t first = line_count * partition / partition_count;
        const int64_t last = line_count * (partition + 1) / partition_count;
        const auto advance_band = [&](int64_t top, int64_t bottom) {
          std::swap(band_sums, carry_sums);
          std::fill_n(carry_sums, band_capacity * depth(), 0.f);
          accumulate_band(lanes, inverse_index, top, bottom, band_sums, carry_sums);
        };
        // Samples in the line above the partition also contribute to its first line.
        advance_band(std::max<int64_t>(first - 1, 0), first);
        for (int64_t top = first; top < last; top += band_height) {
          const int64_t bottom = std::min(top + band_height, last);
          advance_band(top, bottom);
          multiply_band(lanes, band_sums, top * width, (bottom - top) * width, partition,
                        scratch.data());
        }
      }
    });
  }

  int64_t depth() const { return sampler.shape.tap_count * out_channels; }

  // Accumulates the samples of the lines [top, bottom) into `band_sums`, and their contributions to
  // line `bottom` into `carry_sums`.
  template <class LaneCount>
  void accumulate_band(LaneCount, const InverseIndex& inverse_index, int64_t top, int64_t bottom,
                       float* band_sums, float* carry_sums) const {
    s2anet_sampling grid = sampler.shape;
    grid.group_channels = 1;  // makes sample offsets cell indices
    const int64_t first = top * grid.width, last = bottom * grid.width, stride = depth();
    const int32_t tap_count = grid.tap_count;
    for (int64_t line = top; line < bottom; ++line) {
      const int64_t image = line / grid.height;
      for (int32_t n = inverse_index.starts[line]; n < inverse_index.starts[line + 1]; ++n) {
        const int32_t index = inverse_index.samples[n];
        const Sample<float> sample(grid, sampler.points, sampler.mask, index, image, 0);
        const float* grad_output = grad + index / tap_count * out_channels;
        for (int k = 0; k < 4; ++k) {
          const int64_t cell = sample.offset[k];
          if (cell < 0) continue;
          float* target = cell < last ? band_sums + (cell - first) * stride
                                      : carry_sums + (cell - last) * stride;
          target += index % tap_count * out_channels;
          const float weight = sample.get_weight(k);
          Vector<LaneCount::value> sum, value;
          for (int64_t c = 0, count = out_channels; c < count; c += LaneCount::value) {
            load(sum, target + c), load(value, grad_output + c);
            sum += weight * value;
            store(sum, target + c);
          }
        }
      }
    }
  }

  // Writes the feature gradients of one band, and adds to the partition's filter gradient.
  template <class LaneCount>
  void multiply_band(LaneCount lanes, const float* band_sums, int64_t first, int64_t cell_count,
                     int64_t partition, float* scratch) const {
    const int64_t channels = sampler.shape.group_channels;
    Gemm<>{{band_sums, depth(), 1}, view_panels(filters, depth()), depth(), scratch, channels}
        .compute(lanes, round_up(cell_count, kRowGroupSize), channels);
    std::copy_n(scratch, cell_count * channels, grad_features + first * channels);
    if (!sums) return;
    for (int64_t n = 0; n < cell_count; ++n)
      for (int64_t column = 0; column < channels; column += kPanelWidth)
        std::copy_n(features + (first + n) * channels + column, kPanelWidth,
                    scratch + column * cell_count + n * kPanelWidth);
    Gemm<true>{{band_sums, 1, depth()},
               view_panels(scratch, cell_count),
               cell_count,
               sums + partition * depth() * channels,
               channels}
        .compute(lanes, depth(), channels);
  }
};

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_sampled_conv_backward(const s2anet_call* call, const s2anet_sampling* shape,
                                          const float* features, const float* points,
                                          const float* mask, const float* grad,
                                          const float* filters, int64_t out_channels,
                                          int64_t partition_count, float* grad_features,
                                          float* sums) {
  return dispatch_float(call, [&] {
    BackwardPass{{*shape, points, mask}, features, grad, filters, out_channels, grad_features, sums}
        .compute_gradients(partition_count);
  });
}
