// Grouping points into voxels, and turning each group into a row of features.
#pragma once

#include <array>
#include <string>

#include "common/context.h"
#include "coords/site_index.h"

namespace mmsparse {

constexpr int kMaxGridExtent = 1 << 24;  // float counts cells exactly up to here
constexpr int kMaxVoxelSamples = 1 << 16;

using Cell = Site<4>;  // batch, z, y, x

struct Grid {
  float low[3], size[3];
  int extent[3];  // x, y, z

  // All -1 for a point outside the grid. A reciprocal in place of the division would move points
  // that lie on a border.
  template <class T>
  MMS_INLINE Cell cell_of(const T* point, int sample) const {
    const T x = (point[0] - T(low[0])) / T(size[0]), y = (point[1] - T(low[1])) / T(size[1]),
            z = (point[2] - T(low[2])) / T(size[2]);
    const bool inside = (x >= 0) & (x < T(extent[0])) & (y >= 0) & (y < T(extent[1])) & (z >= 0) &
                        (z < T(extent[2]));
    return inside ? Cell{{sample, int(z), int(y), int(x)}} : Cell{{-1, -1, -1, -1}};
  }
};

struct Cloud {
  const void* points;  // (count, channels), starting with x, y, z
  bool wide;
  int count;
  int64_t channels;
  Grid grid;

  MMS_INLINE Cell cell(int point, int sample) const {
    return wide ? grid.cell_of(static_cast<const double*>(points) + point * channels, sample)
                : grid.cell_of(static_cast<const float*>(points) + point * channels, sample);
  }
  MMS_INLINE void write_zyx(int point, int* out) const {
    const Cell found = cell(point, 0);
    MMS_UNROLL
    for (int j = 0; j < 3; ++j) out[int64_t(point) * 3 + j] = found.at[j + 1];
  }
};

// Voxel v holds the points members[starts[v]], and so on, counts[v] in all, in rising order.
struct GroupJob {
  Cloud cloud;
  const void* batch_index;  // optional, (points,)
  bool wide_index;
  int samples, max_points, max_voxels;
  Coords coords;  // these three have room for min(points, samples * max_voxels) voxels
  int *starts, *counts;
  int* members;  // (points,)
  int* total;    // the number of voxels, or -1 if the batch index falls or is out of range

  MMS_INLINE int64_t sample_of(int point) const {
    if (!batch_index) return 0;
    return wide_index ? static_cast<const int64_t*>(batch_index)[point]
                      : static_cast<const int*>(batch_index)[point];
  }

  // Called for 0 to `points` inclusive, this fills firsts[0 to samples inclusive] with the first
  // point of each sample. False where the batch index is at fault.
  MMS_INLINE bool mark_samples(int point, int* firsts) const {
    const bool last = point == cloud.count;
    const int64_t before = point ? sample_of(point - 1) : -1,
                  own = last ? samples : sample_of(point);
    if (own < before || (point && before < 0) || (!last && (own < 0 || own >= samples)))
      return false;
    if (own > before)
      for (int64_t sample = before + 1; sample <= own; ++sample) firsts[sample] = point;
    return true;
  }
};

enum class Reduction { Pad, Sum, Mean, Max };

struct ReduceJob {
  const void* features;  // (points, channels)
  bool wide;
  int points, channels;
  const int *members, *starts, *counts;
  int member_count;
  Rows rows;
  Reduction reduction;
  int slots;        // for Pad
  void* out;        // (rows, channels), or (rows, slots, channels) for Pad
  int64_t* argmax;  // optional, for Max: the first point that attains it

  MMS_INLINE int count_of(int row) const {
    const int start = starts[row], count = counts[row];
    return in_range(start, member_count) && count > 0 && count <= member_count - start ? count : 0;
  }
  // Null for a member that is out of range.
  template <class T>
  MMS_INLINE const T* member(int row, int slot) const {
    const int point = members[starts[row] + slot];
    return in_range(point, points) ? static_cast<const T*>(features) + int64_t(point) * channels
                                   : nullptr;
  }

  // Channels [first, first + W) of a row. Sums are in double and in point order, so that crowded
  // voxels stay accurate and every device gives the same bits.
  template <class T, int W>
  MMS_INLINE void add_up(int row, int first) const {
    const int count = count_of(row);
    double sums[W] = {};
    for (int slot = 0; slot < count; ++slot) {
      const T* from = member<T>(row, slot);
      if (!from) continue;
      MMS_UNROLL
      for (int j = 0; j < W; ++j) sums[j] += from[first + j];
    }
    if (reduction == Reduction::Mean && count > 1) {
      MMS_UNROLL
      for (int j = 0; j < W; ++j) sums[j] /= count;
    }
    MMS_UNROLL
    for (int j = 0; j < W; ++j)
      static_cast<T*>(out)[int64_t(row) * channels + first + j] = T(sums[j]);
  }

  // NaN wins, as in torch.max.
  template <class T, int W>
  MMS_INLINE void take_max(int row, int first) const {
    const int count = count_of(row);
    T best[W] = {};
    int where[W] = {};
    for (int slot = 0; slot < count; ++slot) {
      const T* from = member<T>(row, slot);
      if (!from) continue;
      const int point = members[starts[row] + slot];
      if (slot == 0) {
        for (int j = 0; j < W; ++j) best[j] = from[first + j], where[j] = point;
        continue;
      }
#ifndef __CUDACC__
#pragma omp simd
#endif
      for (int j = 0; j < W; ++j) {
        const T value = from[first + j];
        const bool better = !(value <= best[j]) & (best[j] == best[j]);
        best[j] = better ? value : best[j];
        where[j] = better ? point : where[j];
      }
    }
    const int64_t at = int64_t(row) * channels + first;
    for (int j = 0; j < W; ++j) static_cast<T*>(out)[at + j] = best[j];
    if (argmax)
      for (int j = 0; j < W; ++j) argmax[at + j] = where[j];
  }

  template <class T, int W>
  MMS_INLINE void reduce(int row, int first) const {
    reduction == Reduction::Max ? take_max<T, W>(row, first) : add_up<T, W>(row, first);
  }
};

// clang-format off
MMS_LAUNCHERS(
    void voxel_cells(const Context&, const Cloud& cloud, int* out);
    int64_t grouping_workspace_bytes(const GroupJob& job);
    void group_points(const Context&, const GroupJob& job, void* workspace);
    void reduce_groups(const Context&, const ReduceJob& job);)
// clang-format on

using Triple = std::array<float, 3>;
using Extents = std::array<int, 3>;

void voxel_cells(const Tensor& points, const Triple& low, const Triple& size,
                 const Extents& extents, const Tensor& out);
void group_points(const Tensor& points, const Tensor& batch_index, const Triple& low,
                  const Triple& size, const Extents& extents, int64_t samples, int64_t max_points,
                  int64_t max_voxels, const Tensor& coords, const Tensor& starts,
                  const Tensor& counts, const Tensor& members, const Tensor& total);
// `reduction` is pad, sum, mean or max. Rows past `total`, if that is given, are left unwritten.
void reduce_groups(const Tensor& features, const Tensor& members, const Tensor& starts,
                   const Tensor& counts, const Tensor& total, const std::string& reduction,
                   const Tensor& out, const Tensor& argmax);

template <class Module>
void bind_voxels(Module& module) {
  module.def("voxel_cells", &voxel_cells);
  module.def("group_points", &group_points);
  module.def("reduce_groups", &reduce_groups);
}

}  // namespace mmsparse
