// Finds, for each point and class, the first box that contains the point, with one thread per
// point.
#include "prepared_boxes.cuh"

namespace s2anet {
namespace {

struct ProblemShape {
  int64_t image_count, point_count, box_count, class_count;
};

template <class T>
S2ANET_KERNEL find_enclosing_boxes_kernel(ProblemShape shape, const T* points,
                                          PreparedBoxes prepared, const int64_t* labels,
                                          int32_t* indices) {
  for (int64_t i = get_global_thread_index(); i < shape.image_count * shape.point_count;
       i += get_grid_stride()) {
    const int64_t first_box = i / shape.point_count * shape.box_count;
    const T* point = points + 2 * (i % shape.point_count);
    const double x = point[0], y = point[1];
    const FloatBounds query = {float(x), float(y), float(x), float(y)};
    // In descending order, the lowest index is written last.
    for (int64_t j = first_box + shape.box_count - 1; j >= first_box; --j) {
      if (!query.intersects(prepared.bounds[j]) || !prepared.boxes[j].contains(x, y)) continue;
      if (labels[j] >= 0 && labels[j] < shape.class_count)
        indices[i * shape.class_count + labels[j]] = int32_t(j - first_box);
    }
  }
}

}  // namespace
}  // namespace s2anet

using namespace s2anet;

s2anet_error s2anet_find_enclosing_boxes(const s2anet_call* call, int64_t image_count,
                                         const void* points, int64_t point_count, const void* boxes,
                                         const int64_t* labels, int64_t box_count,
                                         int64_t class_count, int32_t* indices) {
  return dispatch(call, [&](Launcher& launcher, auto zero) {
    using T = decltype(zero);
    const ProblemShape shape = {image_count, point_count, box_count, class_count};
    const PreparedBoxes prepared = prepare_boxes<T>(launcher, boxes, image_count * box_count);
    launcher.fill_with_minus_one(indices, image_count * point_count * class_count);
    launcher.launch(find_enclosing_boxes_kernel<T>, ceil_div(image_count * point_count, kBlockSize),
                    shape, (const T*)points, prepared, labels, indices);
  });
}
