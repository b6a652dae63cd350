// Greedy NMS. Classes are independent, so they run in parallel.
#include "box_index.h"

namespace s2anet {
namespace {

double get_interval_overlap(double radius_a, double radius_b, double distance) {
  return minimum(radius_a + radius_b - std::fabs(distance), 2 * minimum(radius_a, radius_b));
}

// Upper bound: the intersection of two boxes is at most that of their bounds. At a high threshold
// this avoids most exact IoU computations.
bool is_bounded_below_threshold(const Box& a, const Box& b, double threshold) {
  const double max_intersection =
      get_interval_overlap(a.half_extent_x(), b.half_extent_x(), a.x - b.x) *
      get_interval_overlap(a.half_extent_y(), b.half_extent_y(), a.y - b.y);
  // The factor 0.999 is a margin for rounding errors.
  return max_intersection < 0.999 * threshold * (a.area + b.area - max_intersection);
}

// Lower bound: the intersection is at least that of `a` with a box that has the orientation of `a`
// and is scaled to fit inside `b`. At a low threshold this avoids most exact IoU computations.
bool is_bounded_above_threshold(const Box& a, const Box& b, double threshold) {
  const auto [x, y, cos, sin] = get_pose_in_frame(a, b);
  const double c = std::fabs(cos), s = std::fabs(sin);
  const double scale =
      minimum(b.half_w / (b.half_w * c + b.half_h * s), b.half_h / (b.half_w * s + b.half_h * c));
  const double min_intersection =
      maximum(get_interval_overlap(a.half_w, scale * b.half_w, x), 0.0) *
      maximum(get_interval_overlap(a.half_h, scale * b.half_h, y), 0.0);
  return min_intersection > (1.001 * threshold + 1e-6) * (a.area + b.area - min_intersection);
}

// Returns the shrunken bounds that another box's bounds must intersect for the IoU to exceed
// `threshold`. They may be inverted (left > right).
Bounds get_query_bounds(const Box& box, double threshold) {
  const double min_intersection = 0.999 * maximum(threshold, 0.0) * box.area;
  const double x = box.half_extent_x() - min_intersection / (2 * box.half_extent_y());
  const double y = box.half_extent_y() - min_intersection / (2 * box.half_extent_x());
  return {box.x - x, box.y - y, box.x + x, box.y + y};
}

template <class T>
void suppress_one_class(const Box* boxes, int64_t count, T threshold, uint8_t* keep) {
  const BoxIndex index(boxes, count);
  std::fill(keep, keep + count, 1);
  for (int64_t i = 0; i < count; ++i) {
    if (!keep[i] || boxes[i].area == 0) continue;
    index.for_each_intersecting(get_query_bounds(boxes[i], threshold), [&](int64_t j) {
      if (!((j > i) & keep[j]) || is_bounded_below_threshold(boxes[i], boxes[j], threshold)) return;
      if (is_bounded_above_threshold(boxes[i], boxes[j], threshold) ||
          exceeds_iou_threshold(boxes[i], boxes[j], threshold))
        keep[j] = 0;
    });
  }
}

template <class T>
void suppress_all_classes(const T* values, const int64_t* labels, int64_t count, T threshold,
                          uint8_t* keep) {
  const std::vector<Box> boxes = load_boxes(values, count);
  // A thread handles the classes that start in its range, which balances the load by box count.
  parallel_for(count, 256, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; ++first) {
      if (first > 0 && labels[first] == labels[first - 1]) continue;
      const int64_t last = std::upper_bound(labels + first, labels + count, labels[first]) - labels;
      suppress_one_class(boxes.data() + first, last - first, threshold, keep + first);
    }
  });
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_nms(const s2anet_call* call, const void* boxes, const int64_t* labels,
                        int64_t count, double threshold, uint8_t* keep) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    suppress_all_classes((const T*)boxes, labels, count, T(threshold), keep);
  });
}
