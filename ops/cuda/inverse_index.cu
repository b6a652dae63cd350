// An inverse index from each cell to the samples that read it, so that the feature gradient is a
// gather instead of a scatter with atomic additions.
//
// A sample belongs to the quad formed by its four neighbor cells. Each quad and tap has a linked
// list of its samples, and the samples that read a cell are those of the four quads that contain
// it.
#include "thread_groups.cuh"

namespace s2anet {
namespace {

constexpr int32_t kEndOfList = -1;

__host__ __device__ inline int64_t count_samples(const s2anet_sampling& shape) {
  return shape.row_count * shape.tap_count;
}

// Quad (y, x) has cell (y, x) as its bottom right cell.
__host__ __device__ inline int64_t get_list_index(const s2anet_sampling& shape, int64_t image,
                                                  int64_t y, int64_t x, int64_t tap) {
  return ((image * (shape.height + 1) + y) * (shape.width + 1) + x) * shape.tap_count + tap;
}

// Returns -1 for a sample that reads no cell, such as one at NaN.
template <class T>
__device__ int64_t find_sample_list(const s2anet_sampling& shape, const T* points, int64_t sample) {
  const T x = points[2 * sample], y = points[2 * sample + 1];
  if (!(x >= -1 && x < T(shape.width) && y >= -1 && y < T(shape.height))) return -1;
  return get_list_index(shape, sample / shape.tap_count / shape.rows_per_image,
                        int64_t(std::floor(y)) + 1, int64_t(std::floor(x)) + 1,
                        sample % shape.tap_count);
}

template <class T>
S2ANET_KERNEL insert_samples_kernel(s2anet_sampling shape, const T* points, int32_t* heads,
                                    int32_t* next_samples) {
  for (int64_t sample = get_global_thread_index(); sample < count_samples(shape);
       sample += get_grid_stride()) {
    const int64_t list_index = find_sample_list(shape, points, sample);
    next_samples[sample] =
        list_index < 0 ? kEndOfList : atomicExch(heads + list_index, int32_t(sample));
  }
}

// Samples are inserted in nondeterministic order. This sorts each list: every thread finds the
// successor of its sample.
template <class T>
S2ANET_KERNEL sort_lists_kernel(s2anet_sampling shape, const T* points,
                                const int32_t* unsorted_heads, const int32_t* unsorted_next,
                                int32_t* heads, int32_t* next_samples) {
  for (int64_t sample = get_global_thread_index(); sample < count_samples(shape);
       sample += get_grid_stride()) {
    const int64_t list_index = find_sample_list(shape, points, sample);
    bool is_first = list_index >= 0;
    int32_t next = kEndOfList;
    for (int32_t other = list_index < 0 ? kEndOfList : unsorted_heads[list_index];
         other != kEndOfList; other = unsorted_next[other]) {
      if (other < sample) is_first = false;
      if (other > sample && (next == kEndOfList || other < next)) next = other;
    }
    next_samples[sample] = next;
    if (is_first) heads[list_index] = int32_t(sample);
  }
}

template <class T>
struct InverseIndex {
  s2anet_sampling shape;
  const T *points, *mask;
  const int32_t *heads, *next_samples;

  // Calls visit(row, weight) for each sample of this tap that reads the cell.
  template <class Visit>
  __device__ void for_each_sample(int64_t cell, int64_t tap, Visit visit) const {
    const int64_t line = cell / shape.width, x = cell - line * shape.width;
    const int64_t image = line / shape.height, y = line - image * shape.height;
    const int32_t* upper_heads = heads + get_list_index(shape, image, y, x, tap);
    const int32_t* lower_heads = upper_heads + (shape.width + 1) * shape.tap_count;
    int32_t sample = upper_heads[0];
    int32_t pending_heads[3] = {upper_heads[shape.tap_count], lower_heads[0],
                                lower_heads[shape.tap_count]};
    // One loop over all four lists limits the divergence between the thread groups of a warp.
    while (true) {
#pragma unroll
      for (int k = 0; k < 3; ++k)
        if (sample == kEndOfList) sample = pending_heads[k], pending_heads[k] = kEndOfList;
      if (sample == kEndOfList) return;
      const int32_t next = next_samples[sample];
      const T* point = points + 2 * int64_t(sample);
      const T weight = (1 - std::fabs(point[0] - T(x))) * (1 - std::fabs(point[1] - T(y)));
      visit(int64_t(sample / int32_t(shape.tap_count)), mask ? weight * mask[sample] : weight);
      sample = next;
    }
  }
};

template <class Storage, int kWidth>
S2ANET_KERNEL gather_transposed_kernel(ThreadGroups thread_groups,
                                       InverseIndex<Accumulator<Storage>> inverse_index,
                                       int64_t first_cell, const Storage* __restrict__ vectors,
                                       Storage* __restrict__ sums) {
  using T = Accumulator<Storage>;
  using Channels = Pack<Storage, kWidth>;
  const int64_t channels = inverse_index.shape.group_channels;
  const int64_t tap_count = inverse_index.shape.tap_count;
  const int stride = thread_groups.size * kWidth;
  thread_groups.for_each_item([&](int64_t item) {
    for (int64_t c = thread_groups.lane() * kWidth; c < channels; c += stride * kPacksPerThread) {
      T totals[kPacksPerThread][kWidth] = {};
      inverse_index.for_each_sample(
          first_cell + item / tap_count, item % tap_count, [&](int64_t row, T weight) {
            Channels packs[kPacksPerThread] = {};
#pragma unroll
            for (int k = 0; k < kPacksPerThread; ++k)
              if (c + k * stride < channels)
                packs[k] = Channels::load(vectors + row * channels + c + k * stride);
#pragma unroll
            for (int k = 0; k < kPacksPerThread; ++k) packs[k].add_to(totals[k], weight);
          });
#pragma unroll
      for (int k = 0; k < kPacksPerThread; ++k)
        if (c + k * stride < channels)
          Channels::store(totals[k], sums + item * channels + c + k * stride);
    }
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_build_inverse_index(const s2anet_call* call, const s2anet_sampling* shape,
                                        const void* points, int32_t sorted, int32_t* heads,
                                        int32_t* next_samples) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    const int64_t sample_count = count_samples(*shape);
    const int64_t block_count = ceil_div(sample_count, kBlockSize);
    const int64_t list_count =
        get_list_index(*shape, shape->row_count / shape->rows_per_image, 0, 0, 0);
    int32_t* unsorted_heads =
        sorted ? launcher.allocate_from_workspace<int32_t>(list_count) : heads;
    int32_t* unsorted_next =
        sorted ? launcher.allocate_from_workspace<int32_t>(sample_count) : next_samples;
    launcher.fill_with_minus_one(unsorted_heads, list_count);
    launcher.launch(insert_samples_kernel<T>, block_count, *shape, (const T*)points, unsorted_heads,
                    unsorted_next);
    if (!sorted) return;
    launcher.fill_with_minus_one(heads, list_count);
    launcher.launch(sort_lists_kernel<T>, block_count, *shape, (const T*)points, unsorted_heads,
                    unsorted_next, heads, next_samples);
  });
}

s2anet_error s2anet_gather_transposed(const s2anet_call* call, const s2anet_sampling* shape,
                                      const void* vectors, const void* points, const void* mask,
                                      const int32_t* heads, const int32_t* next_samples,
                                      int64_t first_cell, int64_t cell_count, void* sums) {
  return dispatch_storage(call, [&](Launcher& launcher, auto zero) {
    using Storage = decltype(zero);
    using T = Accumulator<Storage>;
    const int width = get_pack_width<Storage>(shape->group_channels, vectors, sums);
    const ThreadGroups thread_groups = {cell_count * shape->tap_count,
                                        get_thread_group_size(shape->group_channels / width)};
    const InverseIndex<T> inverse_index = {*shape, (const T*)points, (const T*)mask, heads,
                                           next_samples};
    auto kernel = gather_transposed_kernel<Storage, 1>;
    if (width > 1) kernel = gather_transposed_kernel<Storage, kMaxPackWidth<Storage>>;
    launcher.launch(kernel, thread_groups.block_count(), thread_groups, inverse_index, first_cell,
                    (const Storage*)vectors, (Storage*)sums);
  });
}
