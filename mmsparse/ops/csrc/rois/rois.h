// What the second stage of a detector reads: the points in the cells of its proposed boxes (RoIs),
// and the voxels around its grid points.
#pragma once

#include "boxes/box.h"
#include "common/context.h"

namespace mmsparse {

// A list is a count, then that many points in rising order, then zeros.
struct RoiListJob {
  Reals points;  // (samples, points_each, 3)
  BoxRows rois;  // (samples, rois_each, 7)
  int points_each, rois_each, cells_x, cells_y, cells_z, length;
  int* lists;  // (samples, rois_each, cells_x, cells_y, cells_z, length)

  MMS_INLINE int64_t ints_each() const { return int64_t(cells_x) * cells_y * cells_z * length; }
  static MMS_INLINE int cell_along(double from_face, double side, int cells) {
    const double cell = from_face / side * cells;
    return cell >= cells ? cells - 1 : cell > 0 ? int(cell) : 0;
  }
  // The cell of a point of the RoI's own sample, or -1.
  MMS_INLINE int cell_of(const Box& box, int64_t roi, int64_t point) const {
    const int64_t at = 3 * (roi / rois_each * points_each + point);
    const double x = points[at], y = points[at + 1], z = points[at + 2];
    if (!box.holds(x, y, z)) return -1;
    const double dx = x - box.x, dy = y - box.y;
    const int i = cell_along(dx * box.cosine + dy * box.sine + box.half_w, 2 * box.half_w, cells_x);
    const int j = cell_along(dy * box.cosine - dx * box.sine + box.half_h, 2 * box.half_h, cells_y);
    return (i * cells_y + j) * cells_z + cell_along(z - box.z, box.height, cells_z);
  }
  MMS_INLINE int* list_of(int64_t roi, int cell) const {
    return lists + roi * ints_each() + int64_t(cell) * length;
  }
};

// Pools the features of each list, or sends the gradient of that back to the points.
struct RoiPoolJob {
  const int* lists;  // (rois, cells, length)
  int rois, cells, length, points, channels;
  bool wide;
  void* features;  // (points, channels), or their gradient
  void* pooled;    // (rois, cells, channels), or its gradient
  int* winners;    // shaped like `pooled`, for a maximum. Null asks for the mean

  MMS_INLINE int64_t list_count() const { return int64_t(rois) * cells; }
  MMS_INLINE int count_of(int64_t list) const {
    return greater(lesser(lists[list * length], length - 1), 0);
  }
  // A point of a list, or -1 if it is out of range.
  MMS_INLINE int point_of(int64_t list, int slot) const {
    const int point = lists[list * length + 1 + slot];
    return in_range(point, points) ? point : -1;
  }

  template <class T>
  MMS_INLINE void pool(int64_t list, int channel) const {
    const int count = count_of(list);
    T result = 0;
    int winner = -1;
    for (int slot = 0; slot < count; ++slot) {
      const int point = point_of(list, slot);
      if (point < 0) continue;
      const T value = static_cast<const T*>(features)[int64_t(point) * channels + channel];
      if (!winners)
        result += value;
      else if (winner < 0 || (result == result && !(value <= result)))  // NaN is the largest
        result = value, winner = point;
    }
    if (winners) winners[list * channels + channel] = winner;
    static_cast<T*>(pooled)[list * channels + channel] =
        winners || !count ? result : result / count;
  }
  // What a point of a list gets of that list's gradient.
  template <class T>
  MMS_INLINE T share(int64_t list, int point, int channel) const {
    const T grad = static_cast<const T*>(pooled)[list * channels + channel];
    if (!winners) return grad / count_of(list);
    return winners[list * channels + channel] == point ? grad : 0;
  }
};

struct VoxelQueryJob {
  const void *xyz, *centres;  // (voxels, 3) and (queries, 3)
  bool wide;
  const int* coords;  // (queries, 4), as batch, z, y, x
  const int* table;   // (samples, depth, height, width)
  int voxels, queries, slots;
  int shape[4], reach[3];
  double radius;
  int* out;  // (queries, slots)

  // The cells around a query that lie in the grid, as z, y and x.
  struct Window {
    int sample, first[3], size[3];
    MMS_INLINE int volume() const { return size[0] * size[1] * size[2]; }
  };
  MMS_INLINE Window window_of(int64_t query) const {
    Window window{coords[4 * query]};
    if (!in_range(window.sample, shape[0])) return {};
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t middle = coords[4 * query + 1 + axis];
      const int64_t first = greater<int64_t>(middle - reach[axis], 0);
      const int64_t end = lesser<int64_t>(middle + reach[axis] + 1, shape[1 + axis]);
      if (first >= end) return {};
      window.first[axis] = int(first), window.size[axis] = int(end - first);
    }
    return window;
  }
  // Where a line of the window along x starts in the table.
  MMS_INLINE const int* line_of(const Window& window, int line) const {
    const int z = window.first[0] + line / window.size[1];
    const int y = window.first[1] + line % window.size[1];
    return table + ((int64_t(window.sample) * shape[1] + z) * shape[2] + y) * shape[3] +
           window.first[2];
  }
  template <class T>
  MMS_INLINE bool near(int64_t query, int voxel) const {
    if (!in_range(voxel, voxels)) return false;
    const T *a = static_cast<const T*>(centres) + 3 * query,
            *b = static_cast<const T*>(xyz) + 3 * int64_t(voxel);
    return squared(a[0] - b[0]) + squared(a[1] - b[1]) + squared(a[2] - b[2]) <= squared(T(radius));
  }

 private:
  // Rounded by itself, so that every device judges a distance alike.
#ifdef __CUDA_ARCH__
  static __device__ float squared(float x) { return __fmul_rn(x, x); }
  static __device__ double squared(double x) { return __dmul_rn(x, x); }
#else
  template <class T>
  static T squared(T x) {
    return x * x;
  }
#endif
};

// clang-format off
MMS_LAUNCHERS(
    void roi_lists(const Context&, const RoiListJob& job);
    void roi_pool(const Context&, const RoiPoolJob& job);
    // On CUDA `cell_of_point` is (rois, points) of scratch.
    void roi_pool_backward(const Context&, const RoiPoolJob& job, int* cell_of_point);
    void voxel_query(const Context&, const VoxelQueryJob& job);)
// clang-format on

void roi_lists(const Tensor& points, const Tensor& rois, const Tensor& lists);
// Below, `lists` is (rois, X, Y, Z, length), and no point is in two lists of one RoI.
void roi_pool(const Tensor& lists, const Tensor& features, const Tensor& pooled,
              const Tensor& winners);
void roi_pool_backward(const Tensor& lists, const Tensor& grad_features, const Tensor& grad,
                       const Tensor& winners);
void voxel_query(const Tensor& xyz, const Tensor& centres, const Tensor& coords,
                 const Tensor& table, int64_t reach_z, int64_t reach_y, int64_t reach_x,
                 double radius, const Tensor& out);

template <class Module>
void bind_rois(Module& module) {
  module.def("roi_lists", &roi_lists);
  module.def("roi_pool", &roi_pool);
  module.def("roi_pool_backward", &roi_pool_backward);
  module.def("voxel_query", &voxel_query);
}

}  // namespace mmsparse
