// Matches anchors to objects without the IoU matrix.
//
// Most GPUs are slow at float64, so pairs are ranked by an IoU in the input dtype, computed in the
// local frame of one box. Only each box's best match is recomputed in float64.
#include "prepared_boxes.cuh"

namespace s2anet {
namespace {

constexpr int kTileObjects = 8;  // a block compares this many objects with kBlockSize anchors
// An anchor below this fraction of an object's best IoU cannot tie for it. The margin is far larger
// than the float32 error.
constexpr float kCandidateFraction = 0.99f;

// The IoU in the high 32 bits and the complemented box index in the low 32 bits, so that the
// maximum is the highest IoU with the lowest index.
using PackedMatch = unsigned long long;
constexpr PackedMatch kNoMatch = 0;

__device__ inline PackedMatch pack_match(float iou, int64_t index) {
  return PackedMatch(__float_as_uint(iou)) << 32 | uint32_t(~index);
}
__device__ inline float unpack_iou(PackedMatch match) {
  return __uint_as_float(uint32_t(match >> 32));
}
__device__ inline int64_t unpack_index(PackedMatch match) { return uint32_t(~match); }

// The arrays hold the anchors of all images, then the objects of all images.
template <class T>
struct MatchState {
  const T *anchor_values, *object_values;
  int64_t image_count, anchors_per_image, objects_per_image;
  BasicBox<T>* approximate_boxes;
  FloatBounds* bounds;
  PackedMatch* best_matches;

  __host__ __device__ int64_t anchor_count() const { return image_count * anchors_per_image; }
  __host__ __device__ int64_t box_count() const {
    return anchor_count() + image_count * objects_per_image;
  }
  __host__ __device__ int64_t tile_count() const {
    return image_count * ceil_div(anchors_per_image, kBlockSize) *
           ceil_div(objects_per_image, kTileObjects);
  }
  __device__ Box load_exact_box(int64_t i) const {
    return Box(i < anchor_count() ? anchor_values + 5 * i
                                  : object_values + 5 * (i - anchor_count()));
  }
  __device__ int64_t get_index_in_image(int64_t object) const {
    return (object - anchor_count()) % objects_per_image;
  }

  // Calls visit(anchor, object) for the pairs within each image whose bounds intersect.
  template <class Visit>
  __device__ void for_each_intersecting_pair(Visit visit) const {
    const int64_t anchor_tiles = ceil_div(anchors_per_image, kBlockSize);
    // Tiles are ordered by object, so the padding at the end of each image's objects comes last.
    for (int64_t tile = blockIdx.x; tile < tile_count(); tile += gridDim.x) {
      const int64_t image = tile % image_count, tile_in_image = tile / image_count;
      // Coarse anchors come last and intersect the most objects, so they are scheduled first.
      const int64_t reverse_index = tile_in_image % anchor_tiles * kBlockSize + threadIdx.x;
      if (reverse_index >= anchors_per_image) continue;
      const int64_t i = (image + 1) * anchors_per_image - 1 - reverse_index;
      const int64_t end = anchor_count() + (image + 1) * objects_per_image;
      const int64_t first = end - objects_per_image + tile_in_image / anchor_tiles * kTileObjects;
      const FloatBounds anchor_bounds = bounds[i];
      for (int64_t j = first; j < first + kTileObjects && j < end; ++j)
        if (anchor_bounds.intersects(bounds[j])) visit(i, j);
    }
  }
};

template <class T>
S2ANET_KERNEL initialize_kernel(MatchState<T> state) {
  for (int64_t i = get_global_thread_index(); i < state.box_count(); i += get_grid_stride()) {
    const Box box = state.load_exact_box(i);
    state.approximate_boxes[i] = box.cast<T>();
    state.bounds[i] = to_float_bounds(box);
    state.best_matches[i] = kNoMatch;
  }
}

template <class T>
S2ANET_KERNEL rank_pairs_kernel(MatchState<T> state) {
  state.for_each_intersecting_pair([&](int64_t i, int64_t j) {
    const float iou =
        float(compute_overlap(state.approximate_boxes[i], state.approximate_boxes[j]));
    atomicMax(state.best_matches + i, pack_match(iou, j));
    atomicMax(state.best_matches + j, pack_match(iou, i));
  });
}

template <class T>
S2ANET_KERNEL write_best_matches_kernel(MatchState<T> state, double* object_max_ious, T* best_iou,
                                        int64_t* best_object, int64_t* low_quality_match) {
  for (int64_t i = get_global_thread_index(); i < state.box_count(); i += get_grid_stride()) {
    const PackedMatch match = state.best_matches[i];
    const double iou =
        match == kNoMatch
            ? 0
            : compute_overlap(state.load_exact_box(i), state.load_exact_box(unpack_index(match)));
    if (i < state.anchor_count()) {
      best_iou[i] = T(iou);
      best_object[i] = T(iou) > 0 ? state.get_index_in_image(unpack_index(match)) : -1;
      low_quality_match[i] = -1;
    } else {
      object_max_ious[i - state.anchor_count()] = iou;
    }
  }
}

template <class T>
S2ANET_KERNEL match_low_quality_kernel(MatchState<T> state, const double* object_max_ious,
                                       double tolerance, int64_t* low_quality_match) {
  const float fraction = kCandidateFraction - float(tolerance);
  state.for_each_intersecting_pair([&](int64_t i, int64_t j) {
    const T min_iou = unpack_iou(state.best_matches[j]) * fraction;
    const BasicBox<T> anchor = state.approximate_boxes[i], object = state.approximate_boxes[j];
    if (get_iou_upper_bound(anchor, object) < min_iou || compute_overlap(anchor, object) < min_iou)
      return;
    if (is_tied_for_best(state.load_exact_box(i), state.load_exact_box(j),
                         object_max_ious[j - state.anchor_count()], tolerance))
      atomicMax((long long*)low_quality_match + i, (long long)state.get_index_in_image(j));
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_match(const s2anet_call* call, int64_t image_count, const void* anchors,
                          int64_t anchor_count, const void* objects, int64_t object_count,
                          double tolerance, void* best_iou, int64_t* best_object,
                          int64_t* low_quality_match) {
  const int64_t count = image_count * (anchor_count + object_count);
  if (count > UINT32_MAX) return "more than 2^32 boxes";
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    const MatchState<T> state = {(const T*)anchors,
                                 (const T*)objects,
                                 image_count,
                                 anchor_count,
                                 object_count,
                                 launcher.allocate_from_workspace<BasicBox<T>>(count),
                                 launcher.allocate_from_workspace<FloatBounds>(count),
                                 launcher.allocate_from_workspace<PackedMatch>(count)};
    double* object_max_ious = launcher.allocate_from_workspace<double>(image_count * object_count);
    const int64_t block_count = ceil_div(count, kBlockSize);
    launcher.launch(initialize_kernel<T>, block_count, state);
    launcher.launch(rank_pairs_kernel<T>, state.tile_count(), state);
    launcher.launch(write_best_matches_kernel<T>, block_count, state, object_max_ious, (T*)best_iou,
                    best_object, low_quality_match);
    launcher.launch(match_low_quality_kernel<T>, state.tile_count(), state, object_max_ious,
                    tolerance, low_quality_match);
  });
}
