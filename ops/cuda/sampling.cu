// Bilinear sampling of channel vectors from a channels-last feature map, and its gradients.
#include "sampling.h"
#include "thread_groups.cuh"

namespace s2anet {
namespace {

template <class T>
struct Sampler : ThreadGroups {
  s2anet_sampling shape;
  const T *points, *mask;

  Sampler(const s2anet_sampling& chunk, const void* xy, const void* scales, int group_size)
      : ThreadGroups{chunk.row_count * chunk.tap_count * chunk.groups, group_size},
        shape(chunk),
        points((const T*)xy),
        mask((const T*)scales) {}

  __device__ Sample<T> get_sample(int64_t index) const {
    const int64_t row = shape.first_row + index / (shape.tap_count * shape.groups);
    return Sample<T>(shape, points, mask, index, row / shape.rows_per_image, index % shape.groups);
  }
};

template <class Storage, int kWidth>
S2ANET_KERNEL gather_kernel(Sampler<Accumulator<Storage>> sampler,
                            const Storage* __restrict__ features, Storage* __restrict__ columns) {
  using T = Accumulator<Storage>;
  using Channels = Pack<Storage, kWidth>;
  const int64_t channels = sampler.shape.group_channels;
  sampler.for_each_item([&](int64_t index) {
    const Sample<T> sample = sampler.get_sample(index);
    for (int64_t c = sampler.lane() * kWidth; c < channels; c += sampler.size * kWidth) {
      Channels corners[4] = {};  // all four loads are issued before the first use
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (sample.offset[k] >= 0) corners[k] = Channels::load(features + sample.offset[k] + c);
      T sums[kWidth] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) corners[k].add_to(sums, sample.get_weight(k));
      Channels::store(sums, columns + index * channels + c);
    }
  });
}

// One channel per thread: atomic additions are scalar, and this keeps those of a warp coalesced.
template <class Storage>
S2ANET_KERNEL scatter_kernel(Sampler<Accumulator<Storage>> sampler, const Storage* grad_columns,
                             Accumulator<Storage>* grad_features) {
  using T = Accumulator<Storage>;
  const int64_t channels = sampler.shape.group_channels;
  sampler.for_each_item([&](int64_t index) {
    const Sample<T> sample = sampler.get_sample(index);
    for (int64_t c = sampler.lane(); c < channels; c += sampler.size) {
      const T grad = T(grad_columns[index * channels + c]);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (sample.offset[k] >= 0)
          atomicAdd(grad_features + sample.offset[k] + c, sample.get_weight(k) * grad);
    }
  });
}

template <class Storage, int kWidth>
S2ANET_KERNEL gather_backward_points_kernel(Sampler<Accumulator<Storage>> sampler,
                                            const Storage* features, const Storage* grad_columns,
                                            Accumulator<Storage>* grad_points,
                                            Accumulator<Storage>* grad_mask) {
  using T = Accumulator<Storage>;
  using Channels = Pack<Storage, kWidth>;
  __shared__ T partial_sums[4][kBlockSize];
  const int64_t channels = sampler.shape.group_channels;
  for (int64_t block = blockIdx.x; block < sampler.block_count(); block += gridDim.x) {
    // Idle thread groups repeat the last sample, because every thread must reach the barriers.
    const bool is_active = sampler.get_item_index(block) < sampler.item_count;
    const int64_t index = is_active ? sampler.get_item_index(block) : sampler.item_count - 1;
    const Sample<T> sample = sampler.get_sample(index);
    T dot[4] = {};
    for (int64_t c = sampler.lane() * kWidth; c < channels; c += sampler.size * kWidth) {
      const Channels grad = Channels::load(grad_columns + index * channels + c);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (sample.offset[k] < 0) continue;
        const Channels values = Channels::load(features + sample.offset[k] + c);
        for (int i = 0; i < kWidth; ++i) dot[k] = std::fma(values[i], grad[i], dot[k]);
      }
    }
    // Reduce over the thread group through shared memory.
    for (int k = 0; k < 4; ++k) partial_sums[k][threadIdx.x] = dot[k];
    __syncthreads();
    if (is_active && sampler.lane() == 0) {
      for (int lane = 1; lane < sampler.size; ++lane)
        for (int k = 0; k < 4; ++k) dot[k] += partial_sums[k][threadIdx.x + lane];
      sample.write_grads(dot, grad_points + 2 * index, grad_mask + index);
    }
    __syncthreads();
  }
}

template <class T>
S2ANET_KERNEL tap_points_kernel(const T* boxes, int64_t count, int rows, int columns, T stride,
                                T* points) {
  const int tap_count = rows * columns;
  for (int64_t item = get_global_thread_index(); item < count * tap_count;
       item += get_grid_stride()) {
    const T* box = boxes + item / tap_count * 5;
    const int tap = int(item % tap_count);
    compute_tap_point<T>(box, std::cos(box[4]), std::sin(box[4]),
                         get_tap_center<T>(tap % columns, columns),
                         get_tap_center<T>(tap / columns, rows), stride, points + 2 * item);
  }
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_gather(const s2anet_call* call, const s2anet_sampling* shape,
                           const void* features, const void* points, const void* mask,
                           void* columns) {
  return dispatch_storage(call, [&](Launcher& launcher, auto zero) {
    using Storage = decltype(zero);
    const int width = get_pack_width<Storage>(shape->group_channels, features, columns);
    const Sampler<Accumulator<Storage>> sampler(
        *shape, points, mask, get_thread_group_size(shape->group_channels / width));
    auto kernel = gather_kernel<Storage, 1>;
    if (width > 1) kernel = gather_kernel<Storage, kMaxPackWidth<Storage>>;
    launcher.launch(kernel, sampler.block_count(), sampler, (const Storage*)features,
                    (Storage*)columns);
  });
}

s2anet_error s2anet_scatter(const s2anet_call* call, const s2anet_sampling* shape,
                            const void* grad_columns, const void* points, const void* mask,
                            void* grad_features) {
  return dispatch_storage(call, [&](Launcher& launcher, auto zero) {
    using Storage = decltype(zero);
    const Sampler<Accumulator<Storage>> sampler(*shape, points, mask,
                                                get_thread_group_size(shape->group_channels));
    launcher.launch(scatter_kernel<Storage>, sampler.block_count(), sampler,
                    (const Storage*)grad_columns, (Accumulator<Storage>*)grad_features);
  });
}

s2anet_error s2anet_gather_backward_points(const s2anet_call* call, const s2anet_sampling* shape,
                                           const void* features, const void* points,
                                           const void* mask, const void* grad_columns,
                                           void* grad_points, void* grad_mask) {
  return dispatch_storage(call, [&](Launcher& launcher, auto zero) {
    using Storage = decltype(zero);
    using T = Accumulator<Storage>;
    const int width = get_pack_width<Storage>(shape->group_channels, features, grad_columns);
    const Sampler<T> sampler(*shape, points, mask,
                             get_thread_group_size(shape->group_channels / width));
    auto kernel = gather_backward_points_kernel<Storage, 1>;
    if (width > 1) kernel = gather_backward_points_kernel<Storage, kMaxPackWidth<Storage>>;
    launcher.launch(kernel, sampler.block_count(), sampler, (const Storage*)features,
                    (const Storage*)grad_columns, (T*)grad_points, (T*)grad_mask);
  });
}

s2anet_error s2anet_tap_points(const s2anet_call* call, const void* boxes, int64_t count,
                               int32_t rows, int32_t columns, double stride, void* points) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    launcher.launch(tap_points_kernel<T>, ceil_div(count * rows * columns, kBlockSize),
                    (const T*)boxes, count, rows, columns, T(stride), (T*)points);
  });
}
