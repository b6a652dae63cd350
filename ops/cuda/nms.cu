// Greedy NMS on the device, one chunk at a time: compute the chunk's suppression mask, reduce it in
// score order, then suppress the later boxes with the chunk's kept boxes. There is no n x n mask
// and no copy to the host.
#include "prepared_boxes.cuh"

namespace s2anet {
namespace {

template <class T>
struct Candidates : PreparedBoxes {
  const int64_t* labels;
  T threshold;
  uint8_t* keep;

  __device__ bool suppresses(int64_t i, int64_t j) const {
    return labels[i] == labels[j] && exceeds_iou_threshold(boxes[i], boxes[j], threshold);
  }
};

S2ANET_KERNEL keep_all_kernel(uint8_t* keep, int64_t count) {
  for (int64_t i = get_global_thread_index(); i < count; i += get_grid_stride()) keep[i] = 1;
}

// Bit b of suppression_mask[i][w] is set if the chunk's box i, when kept, suppresses its box 64 w +
// b.
template <class T>
S2ANET_KERNEL compute_mask_kernel(Candidates<T> candidates, int64_t first, int size,
                                  uint64_t* suppression_mask) {
  for (int64_t item = get_global_thread_index(); item < size * kNmsWordCount;
       item += get_grid_stride()) {
    const int64_t i = first + item / kNmsWordCount, word_start = first + item % kNmsWordCount * 64;
    const FloatBounds bounds = candidates.bounds[i];
    uint64_t word = 0;
    for (int bit = 0; candidates.keep[i] && bit < 64 && word_start + bit < first + size; ++bit) {
      const int64_t j = word_start + bit;
      if (j > i && candidates.keep[j] && bounds.intersects(candidates.bounds[j]) &&
          candidates.suppresses(i, j))
        word |= uint64_t(1) << bit;
    }
    suppression_mask[item] = word;
  }
}

// Runs as one block. The greedy reduction is serial, so it reads from shared memory.
S2ANET_KERNEL reduce_mask_kernel(const uint64_t* suppression_mask, int size, uint8_t* keep) {
  __shared__ uint64_t rows[kNmsChunkSize * kNmsWordCount], suppressed[kNmsWordCount];
  for (int item = threadIdx.x; item < size * kNmsWordCount; item += kBlockSize)
    rows[item] = suppression_mask[item];
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int w = 0; w < kNmsWordCount; ++w) suppressed[w] = 0;
    for (int i = 0; i < size; ++i)
      if (!(suppressed[i / 64] >> i % 64 & 1))
        for (int w = i / 64; w < kNmsWordCount; ++w) suppressed[w] |= rows[i * kNmsWordCount + w];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += kBlockSize)
    if (suppressed[i / 64] >> i % 64 & 1) keep[i] = 0;
}

// Calls visit(j) for each j in [begin, end) whose bounds intersect `query`. The block loads the
// bounds cooperatively, so every thread must call this; idle threads pass a null `query`.
template <class Visit>
__device__ void for_each_intersecting(const FloatBounds* bounds, int64_t begin, int64_t end,
                                      const FloatBounds* query, Visit visit) {
  __shared__ FloatBounds tile[kBlockSize];
  const FloatBounds query_bounds = query ? *query : FloatBounds{};
  for (int64_t first = begin; first < end; first += kBlockSize) {
    const int size = int(end - first < kBlockSize ? end - first : kBlockSize);
    if (int(threadIdx.x) < size) tile[threadIdx.x] = bounds[first + threadIdx.x];
    __syncthreads();
    for (int k = 0; query && k < size; ++k)
      if (tile[k].intersects(query_bounds)) visit(first + k);
    __syncthreads();
  }
}

template <class T>
S2ANET_KERNEL suppress_later_kernel(Candidates<T> candidates, int64_t first, int64_t end) {
  for (int64_t j = end + get_global_thread_index(); j - threadIdx.x < candidates.count;
       j += get_grid_stride()) {
    // Labels are sorted, so only later boxes of the chunk's last class can be suppressed.
    const bool is_active = j < candidates.count && candidates.keep[j] &&
                           candidates.labels[j] == candidates.labels[end - 1];
    for_each_intersecting(
        candidates.bounds, first, end, is_active ? candidates.bounds + j : nullptr, [&](int64_t i) {
          if (candidates.keep[i] && candidates.keep[j] && candidates.suppresses(i, j))
            candidates.keep[j] = 0;
        });
  }
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_nms(const s2anet_call* call, const void* boxes, const int64_t* labels,
                        int64_t count, double threshold, uint8_t* keep) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    const Candidates<T> candidates = {prepare_boxes<T>(launcher, boxes, count), labels,
                                      T(threshold), keep};
    uint64_t* suppression_mask =
        launcher.allocate_from_workspace<uint64_t>(kNmsChunkSize * kNmsWordCount);
    launcher.launch(keep_all_kernel, ceil_div(count, kBlockSize), keep, count);
    for (int64_t first = 0; first < count; first += kNmsChunkSize) {
      const int size = int(count - first < kNmsChunkSize ? count - first : kNmsChunkSize);
      const int64_t end = first + size;
      launcher.launch(compute_mask_kernel<T>, ceil_div(size * kNmsWordCount, kBlockSize),
                      candidates, first, size, suppression_mask);
      launcher.launch(reduce_mask_kernel, 1, suppression_mask, size, keep + first);
      launcher.launch(suppress_later_kernel<T>, ceil_div(count - end, kBlockSize), candidates,
                      first, end);
    }
  });
}
