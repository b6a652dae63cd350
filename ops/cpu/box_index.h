// A spatial index for finding the boxes whose bounds intersect a query.
#pragma once

#include <algorithm>
#include <vector>

#include "rotated_box.h"
#include "runtime.h"

namespace s2anet {

template <class T>
std::vector<Box> load_boxes(const T* values, int64_t count) {
  std::vector<Box> boxes(count);
  parallel_for(count, 2048, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) boxes[i] = Box(values + 5 * i);
  });
  return boxes;
}

// A bounding volume hierarchy, split at the median center along the longer axis. Unlike a grid it
// has no cell size to tune, so it suits boxes of very different sizes.
class BoxIndex {
 public:
  BoxIndex(const Box* boxes, int64_t count) {
    std::vector<Center> centers;
    centers.reserve(count);
    for (int64_t i = 0; i < count; ++i)
      if (boxes[i].area > 0) centers.push_back({{to_float(boxes[i].x), to_float(boxes[i].y)}, i});
    entries_.resize(centers.size());
    build_subtree(boxes, centers, 0, centers.size());
  }

  // Calls visit(i) for each box whose bounds intersect `query`, in unspecified order.
  template <class Visit>
  void for_each_intersecting(const Bounds& query, Visit visit) const {
    for (size_t node_index = 0; node_index < nodes_.size();) {
      const Node& node = nodes_[node_index];
      if (!node.bounds.intersects(query)) {
        node_index = node.subtree_end;
        continue;
      }
      if (++node_index != node.subtree_end) continue;
      int64_t hits[kLeafSize];  // collected first, to avoid branch mispredictions
      size_t count = 0;
      for (size_t entry = node.begin; entry < node.end; ++entry) {
        hits[count] = entries_[entry].box_index;
        count += entries_[entry].bounds.intersects(query);
      }
      for (size_t k = 0; k < count; ++k) visit(hits[k]);
    }
  }

 private:
  static constexpr size_t kLeafSize = 16;

  struct Entry {
    Bounds bounds;
    int64_t box_index;
  };

  // Centers affect only the tree's shape, so float32 suffices and makes partitioning faster.
  struct Center {
    float position[2];
    int64_t box_index;
  };
  static float to_float(double value) { return float(clamp(value, -1e30, 1e30)); }

  // Nodes are stored in depth-first order, so traversal needs no stack.
  struct Node {
    Bounds bounds;
    size_t begin, end, subtree_end;
  };

  // Partitions [begin, end) near its median along `axis` and returns the split. The loop is
  // branchless because the boxes are unordered.
  static Center* partition_at_median(Center* begin, Center* end, int axis) {
    const size_t count = end - begin;
    float sample[7];
    for (int k = 0; k < 7; ++k) sample[k] = begin[count * (2 * k + 1) / 14].position[axis];
    std::nth_element(sample, sample + 3, sample + 7);
    Center* middle = begin;
    for (Center* next = begin; next < end; ++next) {
      const bool is_lower = next->position[axis] < sample[3];
      std::swap(*middle, *next);
      middle += is_lower;
    }
    if (size_t(std::min(middle - begin, end - middle)) > count / 8) return middle;
    std::nth_element(
        begin, middle = begin + count / 2, end,  // bounds the depth
        [axis](const Center& a, const Center& b) { return a.position[axis] < b.position[axis]; });
    return middle;
  }

  Bounds build_subtree(const Box* boxes, std::vector<Center>& centers, size_t begin, size_t end) {
    const size_t node_index = nodes_.size();
    nodes_.push_back({});
    Bounds bounds;
    if (end - begin <= kLeafSize) {
      for (size_t entry = begin; entry < end; ++entry) {
        entries_[entry] = {boxes[centers[entry].box_index].bounds(), centers[entry].box_index};
        bounds.extend(entries_[entry].bounds);
      }
    } else {
      Bounds center_bounds;
      for (size_t entry = begin; entry < end; entry += (end - begin) / kLeafSize) {
        const auto [x, y] = centers[entry].position;
        center_bounds.extend({x, y, x, y});
      }
      const int axis =
          center_bounds.right - center_bounds.left < center_bounds.bottom - center_bounds.top;
      const size_t middle =
          partition_at_median(&centers[begin], centers.data() + end, axis) - centers.data();
      bounds = build_subtree(boxes, centers, begin, middle);
      bounds.extend(build_subtree(boxes, centers, middle, end));
    }
    nodes_[node_index] = {bounds, begin, end, nodes_.size()};
    return bounds;
  }

  std::vector<Entry> entries_;
  std::vector<Node> nodes_;
};

}  // namespace s2anet
