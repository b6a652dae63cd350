// Vectorized access to channel vectors for the sampling kernels. A thread group (a power-of-two
// number of adjacent threads in a warp) processes each vector with coalesced loads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "launch.cuh"

namespace s2anet {

template <class Storage>
using Accumulator = std::conditional_t<std::is_same_v<Storage, double>, double, float>;

template <class Storage>
constexpr int kMaxPackWidth = 16 / sizeof(Storage);

// The channels that one instruction loads or stores: 16 bytes if the alignment allows it, or else
// one channel.
template <class Storage, int kWidth>
struct alignas(sizeof(Storage) * kWidth) Pack {
  Storage values[kWidth];

  __device__ static Pack load(const Storage* source) { return *(const Pack*)source; }

  __device__ static void store(const Accumulator<Storage> (&sums)[kWidth], Storage* target) {
    Pack pack;
    for (int i = 0; i < kWidth; ++i) pack.values[i] = Storage(sums[i]);
    *(Pack*)target = pack;
  }

  __device__ Accumulator<Storage> operator[](int i) const {
    return Accumulator<Storage>(values[i]);
  }

  __device__ void add_to(Accumulator<Storage> (&sums)[kWidth], Accumulator<Storage> weight) const {
    for (int i = 0; i < kWidth; ++i) sums[i] = std::fma(weight, (*this)[i], sums[i]);
  }
};

template <class Storage>
int get_pack_width(int64_t channels, const void* source, const void* target) {
  const bool is_aligned = (uintptr_t(source) | uintptr_t(target)) % 16 == 0;
  return is_aligned && channels % kMaxPackWidth<Storage> == 0 ? kMaxPackWidth<Storage> : 1;
}

// Every thread of a group computes the vector's address, so each should process several packs.
constexpr int kPacksPerThread = 4;

// Returns a power of two, at most the warp size. Four packs fill two 32-byte memory sectors.
inline int get_thread_group_size(int64_t pack_count) {
  int size = 1;
  while (size < 32 && size * (size < 4 ? 1 : kPacksPerThread) < pack_count) size *= 2;
  return size;
}

struct ThreadGroups {
  int64_t item_count;
  int size;  // threads per group

  __host__ __device__ int items_per_block() const { return kBlockSize / size; }
  __host__ __device__ int64_t block_count() const {
    return ceil_div(item_count, items_per_block());
  }
  __device__ int lane() const { return threadIdx.x & (size - 1); }
  __device__ int64_t get_item_index(int64_t block) const {
    return block * items_per_block() + threadIdx.x / size;
  }

  // A block processes a contiguous range of items, which read the same cells and so share its L1
  // cache.
  template <class Visit>
  __device__ void for_each_item(Visit visit) const {
    const int64_t iteration_count = ceil_div(block_count(), gridDim.x);
    const int64_t first = get_item_index(blockIdx.x * iteration_count);
    const int stride = items_per_block();
    for (int64_t item = first; item < first + iteration_count * stride && item < item_count;
         item += stride)
      visit(item);
  }
};

// Calls body(launcher, Storage()) for any of the four storage types.
template <class Body>
s2anet_error dispatch_storage(const s2anet_call* call, Body body) {
  if (call->dtype != S2ANET_FLOAT16 && call->dtype != S2ANET_BFLOAT16) return dispatch(call, body);
  Launcher launcher(*call);
  call->dtype == S2ANET_FLOAT16 ? body(launcher, __half()) : body(launcher, __nv_bfloat16());
  return launcher.get_error();
}

}  // namespace s2anet
