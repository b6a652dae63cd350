// The gradient of rotated IoU. s2anet/ops/reference/overlap.py is the reference implementation.
//
// When a box moves, the intersection gains the area swept by the segments of its sides that lie
// inside the other box. The gradient depends only on the lengths and midpoints of those segments,
// so it is finite even where sides coincide; there it is a one-sided derivative.
#pragma once

#include "rotated_box.h"

namespace s2anet {

// Clips [low, high] to the values of t for which |middle + t * step| <= limit.
S2ANET_INLINE void clip_to_slab(double middle, double step, double limit, double& low,
                                double& high) {
  if (step == 0) {
    if (std::fabs(middle) > limit) high = low;
    return;
  }
  const double t0 = (-limit - middle) / step, t1 = (limit - middle) / step;
  low = maximum(low, minimum(t0, t1));
  high = minimum(high, maximum(t0, t1));
}

// Writes the gradient of the intersection area with respect to the five values of `box`.
S2ANET_INLINE void compute_intersection_gradient(const Box& box, const Box& other,
                                                 double (&gradient)[5]) {
  const Pose<double> pose = get_pose_in_frame(other, box);
  for (int k = 0; k < 5; ++k) gradient[k] = 0;
  // The sides are visited clockwise. n is the outward normal, and t runs along n rotated by 90
  // degrees.
  double nx = pose.cos, ny = pose.sin, image_nx = box.cos, image_ny = box.sin;
  for (int side = 0; side < 4; ++side) {
    const double distance = side % 2 ? box.half_h : box.half_w;
    const double half_length = side % 2 ? box.half_w : box.half_h;
    double low = -half_length, high = half_length;
    clip_to_slab(pose.x + distance * nx, -ny, other.half_w, low, high);
    clip_to_slab(pose.y + distance * ny, nx, other.half_h, low, high);
    if (high > low) {
      const double length = high - low;
      gradient[0] += length * image_nx;
      gradient[1] += length * image_ny;
      gradient[2 + side % 2] += length / 2;
      gradient[4] -= length * (low + high) / 2;
    }
    const double old_nx = nx, old_image_nx = image_nx;
    nx = -ny, ny = old_nx;
    image_nx = -image_ny, image_ny = old_image_nx;
  }
}

// Applies the chain rule through the intersection area and the area of `box`.
template <class T>
S2ANET_INLINE void write_box_gradient(const Box& box, const Box& other, double grad_intersection,
                                      double grad_area, T* grad) {
  double gradient[5];
  compute_intersection_gradient(box, other, gradient);
  const double area_gradient[5] = {0, 0, 2 * box.half_h, 2 * box.half_w, 0};
  for (int k = 0; k < 5; ++k)
    grad[k] = T(grad_intersection * gradient[k] + grad_area * area_gradient[k]);
}

// Writes the gradients of one pair's overlap with respect to both boxes, multiplied by `grad`.
template <class T>
S2ANET_INLINE void compute_overlap_gradient(const T* values_a, const T* values_b, bool over_first,
                                            T grad, T* grad_a, T* grad_b) {
  const Box a(values_a), b(values_b);
  const double intersection_area = compute_intersection(a, b);
  if (!(intersection_area > 0)) {
    for (int k = 0; k < 5; ++k) grad_a[k] = grad_b[k] = 0;
    return;
  }
  const double denominator = over_first ? a.area : a.area + b.area - intersection_area;
  const double grad_denominator = -grad * (intersection_area / denominator) / denominator;
  const double grad_intersection = grad / denominator - (over_first ? 0 : grad_denominator);
  write_box_gradient(a, b, grad_intersection, grad_denominator, grad_a);
  write_box_gradient(b, a, grad_intersection, over_first ? 0 : grad_denominator, grad_b);
}

}  // namespace s2anet
