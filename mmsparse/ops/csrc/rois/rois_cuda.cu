#include "common/warp.cuh"
#include "rois/rois.h"

namespace mmsparse::cuda {
namespace {

__device__ __forceinline__ int lanes_before(unsigned lanes) {
  return __popc(lanes & ((1u << lane_index()) - 1));
}

// A block for each RoI. Its warps add their points in turn, which keeps the lists in order.
__global__ void roi_lists_kernel(const RoiListJob job) {
  const int roi = blockIdx.x;
  const Box box = job.rois.load(roi);
  for (int64_t first = 0; first < job.points_each; first += kBlock) {
    const int64_t point = first + threadIdx.x;
    const int cell = point < job.points_each ? job.cell_of(box, roi, point) : -1;
    if (!__syncthreads_or(cell >= 0)) continue;
    const unsigned alike = __match_any_sync(kAllLanes, cell);
    int* list = job.list_of(roi, max(cell, 0));
    for (int turn = 0; turn < kBlock / kWarp; ++turn) {
      if (turn == threadIdx.x / kWarp && cell >= 0) {
        const int count = list[0], rank = lanes_before(alike), room = job.length - 1 - count;
        __syncwarp(alike);
        if (rank < room) list[1 + count + rank] = int(point);
        if (!rank) list[0] = count + min(__popc(alike), room);
      }
      __syncthreads();
    }
  }
}

template <class T>
__global__ void roi_pool_kernel(const RoiPoolJob job) {
  const int64_t list = item_index() / job.channels;
  if (list < job.list_count()) job.pool<T>(list, int(item_index() % job.channels));
}

__global__ void roi_cells_kernel(const RoiPoolJob job, int* cell_of_point) {
  const int64_t list = item_index();
  if (list >= job.list_count()) return;
  for (int slot = 0; slot < job.count_of(list); ++slot)
    if (const int point = job.point_of(list, slot); point >= 0)
      cell_of_point[list / job.cells * job.points + point] = int(list % job.cells);
}

// Each point collects from the RoIs in order, so there are no atomics.
template <class T>
__global__ void roi_pool_backward_kernel(const RoiPoolJob job, const int* cell_of_point) {
  const int64_t point = item_index() / job.channels;
  if (point >= job.points) return;
  const int channel = int(item_index() % job.channels);
  T sum = 0;
  for (int64_t roi = 0; roi < job.rois; ++roi)
    if (const int cell = cell_of_point[roi * job.points + point]; cell >= 0)
      sum += job.share<T>(roi * job.cells + cell, int(point), channel);
  static_cast<T*>(job.features)[item_index()] = sum;
}

// A warp for each query.
template <class T>
__global__ void voxel_query_kernel(const VoxelQueryJob job) {
  const int64_t query = item_index() / kWarp;
  if (query >= job.queries) return;
  const auto window = job.window_of(query);
  int* out = job.out + query * job.slots;
  int found = 0, spare = 0;
  for (int first = 0; first < window.volume() && found < job.slots; first += kWarp) {
    const int cell = first + lane_index(), width = window.size[2];
    const int voxel = cell < window.volume() ? job.line_of(window, cell / width)[cell % width] : -1;
    const bool near = job.near<T>(query, voxel);
    const unsigned hits = lanes_where(near);
    if (hits && !found) spare = of_lane(voxel, first_lane(hits));
    if (const int slot = found + lanes_before(hits); near && slot < job.slots) out[slot] = voxel;
    found += __popc(hits);
  }
  for (int slot = found + lane_index(); slot < job.slots; slot += kWarp)
    out[slot] = slot ? spare : -1;
}

}  // namespace

void roi_lists(const Context& context, const RoiListJob& job) {
  fill_bytes(context, job.lists, 0, job.rois.count * job.ints_each() * sizeof(int));
  launch_items(context, roi_lists_kernel, job.rois.count * kBlock, job);
}

void roi_pool(const Context& context, const RoiPoolJob& job) {
  launch_items(context, job.wide ? roi_pool_kernel<double> : roi_pool_kernel<float>,
               job.list_count() * job.channels, job);
}

void roi_pool_backward(const Context& context, const RoiPoolJob& job, int* cell_of_point) {
  fill_bytes(context, cell_of_point, 0xff, int64_t(job.rois) * job.points * sizeof(int));
  launch_items(context, roi_cells_kernel, job.list_count(), job, cell_of_point);
  launch_items(context,
               job.wide ? roi_pool_backward_kernel<double> : roi_pool_backward_kernel<float>,
               int64_t(job.points) * job.channels, job, cell_of_point);
}

void voxel_query(const Context& context, const VoxelQueryJob& job) {
  launch_items(context, job.wide ? voxel_query_kernel<double> : voxel_query_kernel<float>,
               int64_t(job.queries) * kWarp, job);
}

}  // namespace mmsparse::cuda
