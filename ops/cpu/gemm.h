// A register-blocked GEMM. A kernel that generates its left matrix a few rows at a time can
// multiply them while they are still in the cache, which a BLAS call cannot.
#pragma once

#include <memory>

#include "simd.h"

namespace s2anet {

constexpr int64_t kPanelWidth = 16;    // contiguous columns in the packed right matrix
constexpr int64_t kRowGroupSize = 12;  // the row count must be a multiple of this

inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline int64_t round_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }

// A zero-initialized buffer that is aligned to a cache line.
class AlignedBuffer {
 public:
  explicit AlignedBuffer(int64_t count) : values_(new float[count + kPanelWidth]()) {}
  float* data() const { return values_.get() + -uintptr_t(values_.get()) % 64 / sizeof(float); }

 private:
  std::unique_ptr<float[]> values_;
};

// A strided matrix. `stride` is between panels for the right matrix, and between rows for the left.
struct MatrixView {
  const float* values;
  int64_t stride, depth_stride;
};

inline MatrixView view_panels(const float* values, int64_t depth) {
  return {values, depth * kPanelWidth, kPanelWidth};
}

// result (rows, columns) = left (rows, depth) * right (depth, columns); += with kAccumulate.
template <bool kAccumulate = false>
struct Gemm {
  MatrixView left, right;
  int64_t depth;
  float* result;
  int64_t result_stride;

  // `row_count` is a multiple of kRowGroupSize. Columns up to the end of the last panel may be
  // written too.
  template <int kLanes>
  void compute(Lanes<kLanes>, int64_t row_count, int64_t column_count) const {
    constexpr int kMaxVectors = kLanes == 16 ? 4 : 2;  // AVX-512 has twice as many registers
    for (int64_t column = 0; column < column_count;) {
      const int64_t remaining_vectors = ceil_div(column_count - column, kLanes);
      if (remaining_vectors == 3) {
        column += compute_strip<kLanes, kLanes == 16 ? 6 : 4, 3>(row_count, column);
      } else if (remaining_vectors >= kMaxVectors) {
        column += compute_strip<kLanes, 6, kMaxVectors>(row_count, column);
      } else if (remaining_vectors == 2) {
        column += compute_strip<kLanes, 6, 2>(row_count, column);
      } else {
        column += compute_strip<kLanes, 6, 1>(row_count, column);
      }
    }
  }

 private:
  // Computes the strip of kVectors vectors that starts at `column`, and returns its width.
  template <int kLanes, int kRows, int kVectors>
  int64_t compute_strip(int64_t row_count, int64_t column) const {
    const float* starts[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int64_t vector_column = column + v * kLanes;
      starts[v] =
          right.values + vector_column / kPanelWidth * right.stride + vector_column % kPanelWidth;
    }
    for (int64_t first_row = 0; first_row < row_count; first_row += kRows) {
      const float* values = left.values + first_row * left.stride;
      Vector<kLanes> sums[kRows][kVectors] = {}, weights[kVectors], previous;
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; ++k) {
        for (int v = 0; v < kVectors; ++v) load(weights[v], starts[v] + k * right.depth_stride);
        S2ANET_UNROLL
        for (int r = 0; r < kRows; ++r)
          for (int v = 0; v < kVectors; ++v)
            sums[r][v] += values[r * left.stride + k * left.depth_stride] * weights[v];
      }
      S2ANET_UNROLL
      for (int r = 0; r < kRows; ++r)
        for (int v = 0; v < kVectors; ++v) {
          float* target = result + (first_row + r) * result_stride + column + v * kLanes;
          if (kAccumulate) load(previous, target), sums[r][v] += previous;
          store(sums[r][v], target);
        }
    }
    return kVectors * kLanes;
  }
};

}  // namespace s2anet
