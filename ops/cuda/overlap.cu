// IoU of all pairs, or of aligned pairs with its gradient.
#include "overlap_gradient.h"
#include "prepared_boxes.cuh"

namespace s2anet {
namespace {

constexpr int kTileRows = 8;  // a block writes this many rows of kBlockSize columns

__host__ __device__ inline int64_t count_tiles(int64_t rows, int64_t columns) {
  return ceil_div(rows, kTileRows) * ceil_div(columns, kBlockSize);
}

template <class T>
S2ANET_KERNEL overlap_matrix_kernel(PreparedBoxes a, PreparedBoxes b, bool over_first,
                                    T* overlaps) {
  const int64_t tiles_per_row = ceil_div(b.count, kBlockSize);
  for (int64_t tile = blockIdx.x; tile < count_tiles(a.count, b.count); tile += gridDim.x) {
    const int64_t first_row = tile / tiles_per_row * kTileRows;
    const int64_t j = tile % tiles_per_row * kBlockSize + threadIdx.x;
    if (j >= b.count) continue;
    const FloatBounds bounds = b.bounds[j];
    for (int64_t i = first_row; i < first_row + kTileRows && i < a.count; ++i)
      overlaps[i * b.count + j] = bounds.intersects(a.bounds[i])
                                      ? T(compute_overlap(a.boxes[i], b.boxes[j], over_first))
                                      : T(0);
  }
}

template <class T>
S2ANET_KERNEL overlap_pairs_kernel(const T* a, const T* b, int64_t count, bool over_first,
                                   T* overlaps) {
  for (int64_t i = get_global_thread_index(); i < count; i += get_grid_stride())
    overlaps[i] = T(compute_overlap(Box(a + 5 * i), Box(b + 5 * i), over_first));
}

template <class T>
S2ANET_KERNEL overlap_pairs_backward_kernel(const T* a, const T* b, int64_t count, bool over_first,
                                            const T* grad, T* grad_a, T* grad_b) {
  for (int64_t i = get_global_thread_index(); i < count; i += get_grid_stride())
    compute_overlap_gradient(a + 5 * i, b + 5 * i, over_first, grad[i], grad_a + 5 * i,
                             grad_b + 5 * i);
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_overlap_matrix(const s2anet_call* call, const void* a, int64_t count_a,
                                   const void* b, int64_t count_b, int32_t over_first,
                                   void* overlaps) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    const PreparedBoxes rows = prepare_boxes<T>(launcher, a, count_a);
    const PreparedBoxes columns = prepare_boxes<T>(launcher, b, count_b);
    launcher.launch(overlap_matrix_kernel<T>, count_tiles(count_a, count_b), rows, columns,
                    over_first != 0, (T*)overlaps);
  });
}

s2anet_error s2anet_overlap_pairs(const s2anet_call* call, const void* a, const void* b,
                                  int64_t count, int32_t over_first, void* overlaps) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    launcher.launch(overlap_pairs_kernel<T>, ceil_div(count, kBlockSize), (const T*)a, (const T*)b,
                    count, over_first != 0, (T*)overlaps);
  });
}

s2anet_error s2anet_overlap_pairs_backward(const s2anet_call* call, const void* a, const void* b,
                                           int64_t count, int32_t over_first, const void* grad,
                                           void* grad_a, void* grad_b) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    launcher.launch(overlap_pairs_backward_kernel<T>, ceil_div(count, kBlockSize), (const T*)a,
                    (const T*)b, count, over_first != 0, (const T*)grad, (T*)grad_a, (T*)grad_b);
  });
}
