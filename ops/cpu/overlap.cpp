// IoU of all pairs, or of aligned pairs with its gradient.
#include "box_index.h"
#include "overlap_gradient.h"

namespace s2anet {
namespace {

template <class T>
void compute_overlap_matrix(const T* a, int64_t count_a, const T* b, int64_t count_b,
                            bool over_first, T* overlaps) {
  const std::vector<Box> columns = load_boxes(b, count_b);
  const BoxIndex index(columns.data(), count_b);
  parallel_for(count_a, 1 + 4096 / (1 + count_b), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Box box(a + 5 * i);
      T* row = overlaps + i * count_b;
      std::fill(row, row + count_b, T(0));
      index.for_each_intersecting(box.bounds(), [&](int64_t j) {
        row[j] = T(compute_overlap(box, columns[j], over_first));
      });
    }
  });
}

template <class T>
void compute_overlap_pairs(const T* a, const T* b, int64_t count, bool over_first, T* overlaps) {
  parallel_for(count, 512, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      overlaps[i] = T(compute_overlap(Box(a + 5 * i), Box(b + 5 * i), over_first));
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_overlap_matrix(const s2anet_call* call, const void* a, int64_t count_a,
                                   const void* b, int64_t count_b, int32_t over_first,
                                   void* overlaps) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    compute_overlap_matrix((const T*)a, count_a, (const T*)b, count_b, over_first, (T*)overlaps);
  });
}

s2anet_error s2anet_overlap_pairs(const s2anet_call* call, const void* a, const void* b,
                                  int64_t count, int32_t over_first, void* overlaps) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    compute_overlap_pairs((const T*)a, (const T*)b, count, over_first, (T*)overlaps);
  });
}

s2anet_error s2anet_overlap_pairs_backward(const s2anet_call* call, const void* a, const void* b,
                                           int64_t count, int32_t over_first, const void* grad,
                                           void* grad_a, void* grad_b) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(count, 256, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        compute_overlap_gradient((const T*)a + 5 * i, (const T*)b + 5 * i, over_first,
                                 ((const T*)grad)[i], (T*)grad_a + 5 * i, (T*)grad_b + 5 * i);
    });
  });
}
