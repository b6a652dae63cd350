// Rotated-box geometry for IoU, assignment and NMS. s2anet/ops/reference/overlap.py is the
// reference implementation.
//
// In its local frame, a box is the axis-aligned rectangle |x| <= w/2, |y| <= h/2. Clamping the
// other box's outline to that rectangle gives a closed curve around the intersection, whose area is
// the integral of x dy. Every step is continuous in the inputs: there are no crossing points to
// find, sort or deduplicate, so collinear edges and shared corners are not special cases.
#pragma once

#include <cmath>
#include <cstdint>

#include "portable.h"

namespace s2anet {

template <class T>
S2ANET_INLINE T minimum(T a, T b) {
  return a < b ? a : b;
}
template <class T>
S2ANET_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}
template <class T>
S2ANET_INLINE T clamp(T v, T low, T high) {
  return minimum(maximum(v, low), high);
}
template <class T>
S2ANET_INLINE T clamp_to_unit(T v) {
  return clamp(v, T(0), T(1));
}

// An axis-aligned bounding box. The default is empty and intersects nothing.
struct Bounds {
  double left = HUGE_VAL, top = HUGE_VAL, right = -HUGE_VAL, bottom = -HUGE_VAL;

  S2ANET_INLINE bool intersects(const Bounds& other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) &
           (other.top <= bottom);
  }
  S2ANET_INLINE void extend(const Bounds& other) {
    *this = {minimum(left, other.left), minimum(top, other.top), maximum(right, other.right),
             maximum(bottom, other.bottom)};
  }
};

// A rotated box. One that is not finite, or has a side <= 0, has area 0 and overlaps nothing.
template <class Real>
struct BasicBox {
  Real x = 0, y = 0, half_w = 0, half_h = 0, cos = 1, sin = 0, area = 0;

  BasicBox() = default;

  template <class T>
  S2ANET_INLINE explicit BasicBox(const T* values) {
    const Real w = values[2], h = values[3], theta = values[4];
    if (!(w > 0 && h > 0 && std::isfinite(w * h + values[0] + values[1] + theta))) return;
    x = values[0], y = values[1];
    half_w = w / 2, half_h = h / 2;
    cos = std::cos(theta), sin = std::sin(theta);
    area = w * h;
  }

  template <class T>
  S2ANET_INLINE BasicBox<T> cast() const {
    BasicBox<T> box;
    box.x = T(x), box.y = T(y), box.half_w = T(half_w), box.half_h = T(half_h);
    box.cos = T(cos), box.sin = T(sin), box.area = T(area);
    return box;
  }

  S2ANET_INLINE Real half_extent_x() const {
    return half_w * std::fabs(cos) + half_h * std::fabs(sin);
  }
  S2ANET_INLINE Real half_extent_y() const {
    return half_w * std::fabs(sin) + half_h * std::fabs(cos);
  }

  S2ANET_INLINE bool contains(Real point_x, Real point_y) const {
    const Real dx = point_x - x, dy = point_y - y;
    return std::fabs(dx * cos + dy * sin) < half_w && std::fabs(dy * cos - dx * sin) < half_h;
  }

  S2ANET_INLINE Bounds bounds() const {
    if (area == 0) return {};
    return {x - half_extent_x(), y - half_extent_y(), x + half_extent_x(), y + half_extent_y()};
  }
};

// Every result that a kernel returns is computed in float64.
using Box = BasicBox<double>;

// Integrates x dy along a segment that is clamped to |x| <= half_w, |y| <= half_h.
template <class Real>
S2ANET_INLINE Real integrate_clamped_segment(Real x0, Real y0, Real x1, Real y1, Real half_w,
                                             Real half_h) {
  const Real from_y = clamp(y0, -half_h, half_h), to_y = clamp(y1, -half_h, half_h);
  const Real delta_y = y1 != y0 ? y1 - y0 : 1;
  const Real from_x = x0 + (x1 - x0) * clamp_to_unit((from_y - y0) / delta_y);
  const Real to_x = x0 + (x1 - x0) * clamp_to_unit((to_y - y0) / delta_y);

  const Real low = minimum(from_x, to_x), high = maximum(from_x, to_x);
  const Real delta_x = high != low ? high - low : 1;
  const Real left_fraction = clamp_to_unit((-half_w - low) / delta_x);
  const Real right_fraction = clamp_to_unit((high - half_w) / delta_x);
  const Real mean_inside = (clamp(low, -half_w, half_w) + clamp(high, -half_w, half_w)) / 2;
  const Real mean_x = (right_fraction - left_fraction) * half_w +
                      (1 - left_fraction - right_fraction) * mean_inside;
  return mean_x * (to_y - from_y);
}

// The center and orientation of a box in the local frame of another box.
template <class Real>
struct Pose {
  Real x, y, cos, sin;
};

template <class Real>
S2ANET_INLINE Pose<Real> get_pose_in_frame(const BasicBox<Real>& frame,
                                           const BasicBox<Real>& other) {
  const Real dx = other.x - frame.x, dy = other.y - frame.y;
  return {dx * frame.cos + dy * frame.sin, dy * frame.cos - dx * frame.sin,
          other.cos * frame.cos + other.sin * frame.sin,
          other.sin * frame.cos - other.cos * frame.sin};
}

template <class Real>
S2ANET_INLINE Real compute_intersection_in_frame(const BasicBox<Real>& frame,
                                                 const BasicBox<Real>& other) {
  const auto [x, y, cos, sin] = get_pose_in_frame(frame, other);

  // Separating axis test: disjoint boxes give exactly 0 instead of a rounding error.
  const Real c = std::fabs(cos), s = std::fabs(sin);
  if (std::fabs(x) >= frame.half_w + other.half_w * c + other.half_h * s ||
      std::fabs(y) >= frame.half_h + other.half_w * s + other.half_h * c ||
      std::fabs(x * cos + y * sin) >= other.half_w + frame.half_w * c + frame.half_h * s ||
      std::fabs(y * cos - x * sin) >= other.half_h + frame.half_w * s + frame.half_h * c)
    return 0;

  const Real ux = other.half_w * cos, uy = other.half_w * sin;
  const Real vx = -other.half_h * sin, vy = other.half_h * cos;
  const Real xs[5] = {x - ux - vx, x + ux - vx, x + ux + vx, x - ux + vx, x - ux - vx};
  const Real ys[5] = {y - uy - vy, y + uy - vy, y + uy + vy, y - uy + vy, y - uy - vy};
  Real edges[4];
  S2ANET_SIMD_LOOP
  for (int k = 0; k < 4; ++k)
    edges[k] =
        integrate_clamped_segment(xs[k], ys[k], xs[k + 1], ys[k + 1], frame.half_w, frame.half_h);
  return clamp((edges[0] + edges[2]) + (edges[1] + edges[3]), Real(0), frame.area);
}

// Returns the intersection area. It is computed in the smaller box's frame, which keeps the error
// small relative to both areas. The tie-breaks make the result bitwise symmetric in `a` and `b`.
template <class Real>
S2ANET_INLINE Real compute_intersection(const BasicBox<Real>& a, const BasicBox<Real>& b) {
  if (a.area == 0 || b.area == 0) return 0;
  const bool a_is_frame = a.area != b.area       ? a.area < b.area
                          : a.x != b.x           ? a.x < b.x
                          : a.y != b.y           ? a.y < b.y
                          : a.half_w != b.half_w ? a.half_w < b.half_w
                          : a.sin != b.sin       ? a.sin < b.sin
                                                 : a.cos < b.cos;
  const BasicBox<Real> frame = a_is_frame ? a : b, other = a_is_frame ? b : a;
  return compute_intersection_in_frame(frame, other);
}

// Returns the IoU or, with `over_first`, the intersection over the area of `a`.
template <class Real>
S2ANET_INLINE Real compute_overlap(const BasicBox<Real>& a, const BasicBox<Real>& b,
                                   bool over_first = false) {
  const Real intersection_area = compute_intersection(a, b);
  if (!(intersection_area > 0)) return 0;
  return minimum(intersection_area / (over_first ? a.area : a.area + b.area - intersection_area),
                 Real(1));
}

// Returns the highest IoU that two boxes with these areas can have.
template <class Real>
S2ANET_INLINE Real get_iou_upper_bound(const BasicBox<Real>& a, const BasicBox<Real>& b) {
  return minimum(a.area, b.area) / maximum(a.area, b.area);
}

// Whether the anchor's IoU equals the object's `max_iou` within the relative `tolerance`.
S2ANET_INLINE bool is_tied_for_best(const Box& anchor, const Box& object, double max_iou,
                                    double tolerance) {
  const double min_iou = max_iou * (1 - tolerance);
  return min_iou > 0 && get_iou_upper_bound(anchor, object) >= min_iou &&
         compute_overlap(anchor, object) >= min_iou;
}

// The IoU is rounded to T first, so that NMS compares exactly the value that the IoU op returns.
template <class T>
S2ANET_INLINE bool exceeds_iou_threshold(const Box& a, const Box& b, T threshold) {
  return T(compute_overlap(a, b)) > threshold;
}

}  // namespace s2anet
