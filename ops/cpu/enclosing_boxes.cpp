// Finds, for each point and class, the first box that contains the point.
#include <algorithm>

#include "box_index.h"

using namespace s2anet;

s2anet_error s2anet_find_enclosing_boxes(const s2anet_call* call, int64_t image_count,
                                         const void* points, int64_t point_count, const void* boxes,
                                         const int64_t* labels, int64_t box_count,
                                         int64_t class_count, int32_t* indices) {
  return dispatch(call, [&](auto zero) {
    using T = decltype(zero);
    std::fill_n(indices, image_count * point_count * class_count, -1);
    for (int64_t image = 0; image < image_count; ++image) {
      const auto image_boxes = load_boxes((const T*)boxes + 5 * image * box_count, box_count);
      const BoxIndex index(image_boxes.data(), box_count);
      parallel_for(point_count, 4096, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const double x = ((const T*)points)[2 * i], y = ((const T*)points)[2 * i + 1];
          index.for_each_intersecting({x, y, x, y}, [&](int64_t j) {
            const int64_t label = labels[image * box_count + j];
            if (label < 0 || label >= class_count || !image_boxes[j].contains(x, y)) return;
            int32_t& lowest_index = indices[(image * point_count + i) * class_count + label];
            if (lowest_index < 0 || j < lowest_index) lowest_index = int32_t(j);
          });
        }
      });
    }
  });
}
