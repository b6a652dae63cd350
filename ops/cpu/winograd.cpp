// Lavin and Gray's F(4x4, 3x3), with the interpolation points 0, +-kNear, +-kFar and infinity,
// which give a far smaller rounding error than the standard 1 and 2. A "spectrum" is a block in the
// transform domain. s2anet/ops/cpu/winograd.py has the filter transform.
#include <algorithm>
#include <limits>
#include <vector>

#include "gemm.h"

namespace s2anet {
namespace {

constexpr float kNear = 0.625, kFar = 1.5, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

struct FeatureShape {
  int64_t height, width, channels;

  // Sets `cells` to the address of each cell of the block and its margin, or to `padding` for a
  // cell outside the feature map.
  template <class T, int kSide>
  void get_cell_pointers(T* features, int64_t block, T* padding, T* (&cells)[kSide][kSide]) const {
    const int64_t blocks_x = ceil_div(width, 4), blocks_y = ceil_div(height, 4);
    const int64_t margin = (kSide - 4) / 2;
    const int64_t image = block / (blocks_x * blocks_y);
    const int64_t top = block / blocks_x % blocks_y * 4 - margin;
    const int64_t left = block % blocks_x * 4 - margin;
    const int64_t corner = ((image * height + top) * width + left) * channels;
    const bool is_interior =
        top >= 0 && top + kSide <= height && left >= 0 && left + kSide <= width;
    for (int y = 0; y < kSide; ++y)
      for (int x = 0; x < kSide; ++x) {
        const bool is_inside =
            is_interior || (top + y >= 0 && top + y < height && left + x >= 0 && left + x < width);
        cells[y][x] = is_inside ? features + (corner + (y * width + x) * channels) : padding;
      }
  }
};

// The input transform: six cells to their values at the six interpolation points.
template <class V>
inline void transform(const V (&d)[6], V (&out)[6]) {
  const V near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
  const V far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
  out[0] = d[4] - (kNear2 + kFar2) * d[2] + kNear2 * kFar2 * d[0];
  out[1] = near_even + kNear * near_odd;
  out[2] = near_even - kNear * near_odd;
  out[3] = far_even + kFar * far_odd;
  out[4] = far_even - kFar * far_odd;
  out[5] = d[5] - (kNear2 + kFar2) * d[3] + kNear2 * kFar2 * d[1];
}

// The output transform: the values at the six interpolation points to four cells.
template <class V>
inline void interpolate(const V (&in)[6], V (&out)[4]) {
  const V near_even = in[1] + in[2], near_odd = in[1] - in[2];
  const V far_even = in[3] + in[4], far_odd = in[3] - in[4];
  out[0] = in[0] + near_even + far_even;
  out[1] = kNear * near_odd + kFar * far_odd;
  out[2] = kNear2 * near_even + kFar2 * far_even;
  out[3] = in[5] + kNear2 * kNear * near_odd + kFar2 * kFar * far_odd;
}

// The transpose of `interpolate`: the gradients of four cells to those at the six points.
template <class V>
inline void transform(const V (&g)[4], V (&out)[6]) {
  const V near_even = g[0] + kNear2 * g[2], near_odd = g[1] + kNear2 * g[3];
  const V far_even = g[0] + kFar2 * g[2], far_odd = g[1] + kFar2 * g[3];
  out[0] = g[0];
  out[1] = near_even + kNear * near_odd;
  out[2] = near_even - kNear * near_odd;
  out[3] = far_even + kFar * far_odd;
  out[4] = far_even - kFar * far_odd;
  out[5] = g[3];
}

// Transforms a block's patch of kSide x kSide cells into its spectrum, whose 36 points are `stride`
// apart.
template <int kSide, class L>
void to_spectrum(L lanes, const FeatureShape& shape, const float* features, const float* zeros,
                 int64_t block, float* spectrum, int64_t stride) {
  const float* cells[kSide][kSide];
  shape.get_cell_pointers(features, block, zeros, cells);
  for_each_vector(lanes, shape.channels, [&](auto vector_lanes, int64_t first) {
    Vector<decltype(vector_lanes)::value> intermediate[6][kSide], in[kSide], out[6];
    S2ANET_UNROLL
    for (int x = 0; x < kSide; ++x) {
      for (int y = 0; y < kSide; ++y) load(in[y], cells[y][x] + first);
      transform(in, out);
      for (int y = 0; y < 6; ++y) intermediate[y][x] = out[y];
    }
    S2ANET_UNROLL
    for (int y = 0; y < 6; ++y) {
      transform(intermediate[y], out);
      for (int x = 0; x < 6; ++x) store(out[x], spectrum + (y * 6 + x) * stride + first);
    }
  });
}

// Writes `count` channels of a block from its spectrum, adds `bias`, and clamps to `min_value`.
template <class L>
void from_spectrum(L lanes, const float* spectrum, int64_t stride, int64_t count, const float* bias,
                   float min_value, float* const (&cells)[4][4]) {
  for_each_vector(lanes, count, [&](auto vector_lanes, int64_t first) {
    Vector<decltype(vector_lanes)::value> intermediate[4][6], in[6], out[4], bias_vector,
        min_vector = {};
    load(bias_vector, bias + first);
    min_vector += min_value;
    S2ANET_UNROLL
    for (int x = 0; x < 6; ++x) {
      for (int y = 0; y < 6; ++y) load(in[y], spectrum + (y * 6 + x) * stride + first);
      interpolate(in, out);
      for (int y = 0; y < 4; ++y) intermediate[y][x] = out[y];
    }
    S2ANET_UNROLL
    for (int y = 0; y < 4; ++y) {
      interpolate(intermediate[y], out);
      for (int x = 0; x < 4; ++x) {
        out[x] += bias_vector;
        store(out[x] < min_vector ? min_vector : out[x], cells[y][x] + first);  // propagates NaN
      }
    }
  });
}

template <int kSide>
void write_spectra(const FeatureShape& shape, const float* features, const int64_t* blocks,
                   int64_t count, float* spectra) {
  const int64_t channels = shape.channels;
  const std::vector<float> zeros(channels);
  parallel_for_with_lanes(count, 1 + 1024 / channels, [&](auto lanes, int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n)
      to_spectrum<kSide>(lanes, shape, features, zeros.data(), blocks[n], spectra + n * channels,
                         count * channels);
  });
}

// The work partition: chunks of blocks and, if there are too few of those, slices of the output
// channels.
struct WorkPartition {
  int64_t chunk_size, slice_size;

  WorkPartition(int64_t block_count, int64_t channels, int64_t out_channels, int64_t thread_count) {
    // Enough blocks to amortize reading the filters, and few enough to stay in the cache.
    const int64_t max_chunk_size = std::clamp<int64_t>(channels / 4, 24, 96);
    chunk_size = round_up(
        ceil_div(block_count, round_up(ceil_div(block_count, max_chunk_size), thread_count)),
        kRowGroupSize);
    slice_size =
        round_up(ceil_div(out_channels,
                          std::max<int64_t>(1, thread_count / ceil_div(block_count, chunk_size))),
                 kPanelWidth);
  }
};

void convolve(const FeatureShape& in, const float* features, const int64_t* blocks, int64_t count,
              const float* filters, const float* bias, bool relu, int64_t thread_count,
              const FeatureShape& out, float* result) {
  if (count == 0) return;
  const int64_t channels = in.channels, out_channels = out.channels;
  const WorkPartition partition(count, channels, out_channels, thread_count);
  const int64_t slice_count = ceil_div(out_channels, partition.slice_size);
  const int64_t task_count = ceil_div(count, partition.chunk_size) * slice_count;
  // One cache line of padding keeps the GEMM's rows from mapping to the same cache sets.
  const int64_t spectrum_stride = 36 * channels + kPanelWidth;
  const int64_t product_stride = 36 * partition.slice_size + kPanelWidth;
  const float min_value = relu ? 0 : -std::numeric_limits<float>::infinity();
  parallel_for_with_lanes(task_count, 1, [&](auto lanes, int64_t begin, int64_t end) {
    const AlignedBuffer spectra(partition.chunk_size * spectrum_stride);
    const AlignedBuffer products(partition.chunk_size * product_stride);
    const AlignedBuffer zeros(channels), discarded(partition.slice_size);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / slice_count * partition.chunk_size;
      const int64_t row_count = std::min(partition.chunk_size, count - first);
      const int64_t column = task % slice_count * partition.slice_size;
      const int64_t column_count = std::min(partition.slice_size, out_channels - column);
      for (int64_t n = 0; n < row_count; ++n)
        to_spectrum<6>(lanes, in, features, zeros.data(), blocks[first + n],
                       spectra.data() + n * spectrum_stride, channels);
      for (int64_t point = 0; point < 36; ++point) {
        const MatrixView left{spectra.data() + point * channels, spectrum_stride, 1};
        const float* point_filters =
            filters + (point * round_up(out_channels, kPanelWidth) + column) * channels;
        Gemm<>{left, view_panels(point_filters, channels), channels,
               products.data() + point * partition.slice_size, product_stride}
            .compute(lanes, round_up(row_count, kRowGroupSize), column_count);
      }
      for (int64_t n = 0; n < row_count; ++n) {
        float* cells[4][4];
        out.get_cell_pointers(result + column, blocks[first + n], discarded.data(), cells);
        from_spectrum(lanes, products.data() + n * product_stride, partition.slice_size,
                      column_count, bias + column, min_value, cells);
      }
    }
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_winograd_conv(const s2anet_call* call, const float* features, int64_t height,
                                  int64_t width, int64_t channels, const int64_t* blocks,
                                  int64_t count, const float* filters, const float* bias,
                                  int64_t out_channels, int32_t relu, int32_t thread_count,
                                  float* result) {
  return dispatch_float(call, [&] {
    convolve({height, width, channels}, features, blocks, count, filters, bias, relu, thread_count,
             {height, width, out_channels}, result);
  });
}

s2anet_error s2anet_winograd_transform_input(const s2anet_call* call, const float* features,
                                             int64_t height, int64_t width, int64_t channels,
                                             const int64_t* blocks, int64_t count, float* spectra) {
  return dispatch_float(
      call, [&] { write_spectra<6>({height, width, channels}, features, blocks, count, spectra); });
}

s2anet_error s2anet_winograd_transform_grad(const s2anet_call* call, const float* features,
                                            int64_t height, int64_t width, int64_t channels,
                                            const int64_t* blocks, int64_t count, float* spectra) {
  return dispatch_float(
      call, [&] { write_spectra<4>({height, width, channels}, features, blocks, count, spectra); });
}
