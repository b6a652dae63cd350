// Matches anchors to objects in linear memory: two passes replace the IoU matrix.
#include <atomic>

#include "box_index.h"

namespace s2anet {
namespace {

// An anchor's best object so far: the highest IoU after rounding to T, with ties to the lowest
// index.
template <class T>
struct BestObject {
  T iou = 0;
  int64_t index = -1;

  void update(double value, int64_t object_index) {
    if (T(value) > iou || (T(value) == iou && object_index < index))
      iou = T(value), index = object_index;
  }
};

void update_maximum(std::atomic<double>& max_iou, double value) {
  double current = max_iou.load(std::memory_order_relaxed);
  while (value > current &&
         !max_iou.compare_exchange_weak(current, value, std::memory_order_relaxed)) {
  }
}

// Anchors are ordered from fine to coarse levels, and coarse ones intersect many more objects.
// Assigning chunks round-robin balances the load between threads.
template <class Visit>
void for_each_anchor(int64_t count, Visit visit) {
  constexpr int64_t kChunkSize = 32, kTaskCount = 64;
  parallel_for(kTaskCount, count < 1024 ? kTaskCount : 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      for (int64_t first = task * kChunkSize; first < count; first += kTaskCount * kChunkSize)
        for (int64_t i = first; i < std::min(first + kChunkSize, count); ++i) visit(i);
  });
}

template <class T>
void match_image(const std::vector<Box>& anchors, const std::vector<Box>& objects, double tolerance,
                 T* best_iou, int64_t* best_object, int64_t* low_quality_match) {
  const BoxIndex index(objects.data(), objects.size());
  std::vector<std::atomic<double>> object_max_ious(objects.size());
  for (auto& max_iou : object_max_ious) max_iou = 0;

  for_each_anchor(anchors.size(), [&](int64_t i) {
    BestObject<T> best;
    index.for_each_intersecting(anchors[i].bounds(), [&](int64_t j) {
      const double iou = compute_overlap(anchors[i], objects[j]);
      update_maximum(object_max_ious[j], iou);
      best.update(iou, j);
    });
    best_iou[i] = best.iou;
    best_object[i] = best.index;
  });

  for_each_anchor(anchors.size(), [&](int64_t i) {
    int64_t last_match = -1;
    index.for_each_intersecting(anchors[i].bounds(), [&](int64_t j) {
      if (j > last_match && is_tied_for_best(anchors[i], objects[j], object_max_ious[j], tolerance))
        last_match = j;
    });
    low_quality_match[i] = last_match;
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_match(const s2anet_call* call, int64_t image_count, const void* anchors,
                          int64_t anchor_count, const void* objects, int64_t object_count,
                          double tolerance, void* best_iou, int64_t* best_object,
                          int64_t* low_quality_match) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    for (int64_t image = 0; image < image_count; ++image) {
      const int64_t first = image * anchor_count;
      match_image(load_boxes((const T*)anchors + 5 * first, anchor_count),
                  load_boxes((const T*)objects + 5 * image * object_count, object_count), tolerance,
                  (T*)best_iou + first, best_object + first, low_quality_match + first);
    }
  });
}
