#include <algorithm>

#include "common/cpu.h"
#include "rois/rois.h"

namespace mmsparse::cpu {
namespace {

DType type_of(bool wide) { return wide ? DType::Float64 : DType::Float32; }

template <class T>
void query_voxels(const VoxelQueryJob& job, int64_t query) {
  const auto window = job.window_of(query);
  int* out = job.out + query * job.slots;
  int found = 0;
  for (int line = 0; line < window.size[0] * window.size[1]; ++line) {
    const int* voxels = job.line_of(window, line);
    for (int x = 0; x < window.size[2]; ++x) {
      if (!job.near<T>(query, voxels[x])) continue;
      out[found++] = voxels[x];
      if (found == job.slots) return;
    }
  }
  std::fill(out + found, out + job.slots, found ? out[0] : 0);
  if (!found) out[0] = -1;
}

}  // namespace

void roi_lists(const Context& context, const RoiListJob& job) {
  parallel_for(context, job.rois.count, 1, [&](int64_t roi, int64_t) {
    std::fill_n(job.list_of(roi, 0), job.ints_each(), 0);
    const Box box = job.rois.load(roi);
    for (int point = 0; point < job.points_each; ++point) {
      const int cell = job.cell_of(box, roi, point);
      if (cell < 0) continue;
      int* list = job.list_of(roi, cell);
      if (list[0] + 1 < job.length) list[++list[0]] = point;
    }
  });
}

void roi_pool(const Context& context, const RoiPoolJob& job) {
  dispatch_cpu_floating(type_of(job.wide), [&](auto zero) {
    parallel_for(context, job.list_count(), 1024, [&](int64_t begin, int64_t end) {
      for (int64_t list = begin; list < end; ++list)
        for (int channel = 0; channel < job.channels; ++channel)
          job.pool<decltype(zero)>(list, channel);
    });
  });
}

// Boxes overlap, so threads share out the channels and not the lists.
void roi_pool_backward(const Context& context, const RoiPoolJob& job, int*) {
  dispatch_cpu_floating(type_of(job.wide), [&](auto zero) {
    using T = decltype(zero);
    T* sums = static_cast<T*>(job.features);
    fill_bytes(context, sums, 0, int64_t(job.points) * job.channels * sizeof(T));
    parallel_for(context, job.channels, 32, [&](int64_t begin, int64_t end) {
      for (int64_t list = 0; list < job.list_count(); ++list)
        for (int slot = 0; slot < job.count_of(list); ++slot) {
          const int point = job.point_of(list, slot);
          if (point < 0) continue;
          for (int channel = int(begin); channel < end; ++channel)
            sums[int64_t(point) * job.channels + channel] += job.share<T>(list, point, channel);
        }
    });
  });
}

void voxel_query(const Context& context, const VoxelQueryJob& job) {
  dispatch_cpu_floating(type_of(job.wide), [&](auto zero) {
    parallel_for(context, job.queries, 256, [&](int64_t begin, int64_t end) {
      for (int64_t query = begin; query < end; ++query) query_voxels<decltype(zero)>(job, query);
    });
  });
}

}  // namespace mmsparse::cpu
