// Boxes preprocessed for many comparisons. Most GPUs are slow at float64, so sine and cosine are
// computed once per box, and the IoU only for pairs whose float32 bounds intersect.
#pragma once

#include "launch.cuh"
#include "rotated_box.h"

namespace s2anet {

constexpr int kNmsChunkSize = 512;  // boxes that NMS resolves at a time
constexpr int kNmsWordCount = kNmsChunkSize / 64;

struct alignas(16) FloatBounds {
  float left, top, right, bottom;

  __device__ bool intersects(const FloatBounds& other) const {
    return left <= other.right && other.left <= right && top <= other.bottom && other.top <= bottom;
  }
};

// Rounds outward, so the result contains the float64 bounds.
__device__ inline FloatBounds to_float_bounds(const Box& box) {
  const Bounds exact = box.bounds();
  return {__double2float_rd(exact.left), __double2float_rd(exact.top),
          __double2float_ru(exact.right), __double2float_ru(exact.bottom)};
}

struct PreparedBoxes {
  Box* boxes;
  FloatBounds* bounds;
  int64_t count;
};

namespace {

template <class T>
S2ANET_KERNEL prepare_boxes_kernel(const T* values, PreparedBoxes prepared) {
  for (int64_t i = get_global_thread_index(); i < prepared.count; i += get_grid_stride()) {
    const Box box(values + 5 * i);
    prepared.boxes[i] = box;
    prepared.bounds[i] = to_float_bounds(box);
  }
}

template <class T>
PreparedBoxes prepare_boxes(Launcher& launcher, const void* values, int64_t count) {
  const PreparedBoxes prepared = {launcher.allocate_from_workspace<Box>(count),
                                  launcher.allocate_from_workspace<FloatBounds>(count), count};
  launcher.launch(prepare_boxes_kernel<T>, ceil_div(count, kBlockSize),
                  static_cast<const T*>(values), prepared);
  return prepared;
}

}  // namespace
}  // namespace s2anet
