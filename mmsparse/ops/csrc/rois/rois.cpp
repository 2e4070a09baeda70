#include "rois/rois.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

constexpr int kMaxCells = 1024;  // along an axis, so that a box's cells have 32-bit numbers
constexpr int kMaxReach = 511;   // and so have a window's

RoiPoolJob pool_job(const Call& call, const Tensor& lists, const Tensor& features,
                    const Tensor& pooled, const Tensor& winners) {
  RoiPoolJob job{};
  call.expect("lists", lists, DType::Int32, {kAny, kAny, kAny, kAny, kAny});
  call.expect("features", features, accumulator_of(features.dtype), {kAny, kAny});
  const int64_t* shape = lists.shape;
  call.check(shape[4] > 0, "each list needs room for its count");
  job.channels = call.at_most(features.shape[1], kMaxChannels, "channels");
  const Shape cells = {shape[0], shape[1], shape[2], shape[3], job.channels};
  call.expect("the pooled features", pooled, features.dtype, cells);
  call.expect_optional("winners", winners, DType::Int32, cells);
  job.rois = call.at_most(shape[0], INT_MAX, "boxes");
  job.cells = 1;
  for (int axis = 1; axis < 4; ++axis)
    job.cells *= call.at_most(shape[axis], kMaxCells, "cells along an axis");
  job.length = call.at_most(shape[4], INT_MAX, "points in a cell");
  job.points = call.at_most(features.shape[0], INT_MAX, "points");
  job.wide = features.dtype == DType::Float64;
  job.lists = lists.as<int>();
  job.features = features.data;
  job.pooled = pooled.data;
  job.winners = winners.as<int>();
  return job;
}

}  // namespace

void roi_lists(const Tensor& points, const Tensor& rois, const Tensor& lists) {
  Call call("roi_lists", points);
  RoiListJob job{};
  call.expect("points", points, accumulator_of(points.dtype), {kAny, kAny, 3});
  call.expect("boxes", rois, accumulator_of(rois.dtype), {points.shape[0], kAny, 7});
  call.expect("lists", lists, DType::Int32, {rois.shape[0], rois.shape[1], kAny, kAny, kAny, kAny});
  if (!lists.numel()) return;
  job.points = {points.data, points.dtype == DType::Float64};
  job.rois = {{rois.data, rois.dtype == DType::Float64},
              call.at_most(rois.numel() / 7, INT_MAX, "boxes"),
              7,
              true};
  job.points_each = call.at_most(points.shape[1], INT_MAX, "points");
  job.rois_each = int(rois.shape[1]);
  job.cells_x = call.at_most(lists.shape[2], kMaxCells, "cells along an axis");
  job.cells_y = call.at_most(lists.shape[3], kMaxCells, "cells along an axis");
  job.cells_z = call.at_most(lists.shape[4], kMaxCells, "cells along an axis");
  job.length = call.at_most(lists.shape[5], INT_MAX, "points in a cell");
  job.lists = static_cast<int*>(call.to_fill(lists));
  MMS_RUN(call, roi_lists, job);
}

void roi_pool(const Tensor& lists, const Tensor& features, const Tensor& pooled,
              const Tensor& winners) {
  Call call("roi_pool", features);
  const RoiPoolJob job = pool_job(call, lists, features, pooled, winners);
  if (pooled.numel()) MMS_RUN(call, roi_pool, job);
}

void roi_pool_backward(const Tensor& lists, const Tensor& grad_features, const Tensor& grad,
                       const Tensor& winners) {
  Call call("roi_pool_backward", grad_features);
  const RoiPoolJob job = pool_job(call, lists, grad_features, grad, winners);
  if (!grad_features.numel()) return;
  int* cell_of_point = call.on_cuda() ? call.scratch<int>(int64_t(job.rois) * job.points) : nullptr;
  MMS_RUN(call, roi_pool_backward, job, cell_of_point);
}

void voxel_query(const Tensor& xyz, const Tensor& centres, const Tensor& coords,
                 const Tensor& table, int64_t reach_z, int64_t reach_y, int64_t reach_x,
                 double radius, const Tensor& out) {
  Call call("voxel_query", xyz);
  VoxelQueryJob job{};
  call.expect("xyz", xyz, accumulator_of(xyz.dtype), {kAny, 3});
  call.expect("center_xyz", centres, xyz.dtype, {kAny, 3});
  call.expect("center_coords", coords, DType::Int32, {centres.shape[0], 4});
  call.expect("table", table, DType::Int32, {kAny, kAny, kAny, kAny});
  call.expect("out", out, DType::Int32, {centres.shape[0], kAny});
  call.check(radius >= 0, "radius must be 0 or more, got ", radius);
  const int64_t reach[] = {reach_z, reach_y, reach_x};
  for (int axis = 0; axis < 3; ++axis) {
    call.check(reach[axis] >= 0 && reach[axis] <= kMaxReach, "max_range must be from 0 to ",
               kMaxReach, ", got ", reach[axis]);
    job.reach[axis] = int(reach[axis]);
  }
  for (int axis = 0; axis < 4; ++axis)
    job.shape[axis] = call.at_most(table.shape[axis], INT_MAX, "cells along an axis");
  job.voxels = call.at_most(xyz.shape[0], INT_MAX, "voxels");
  job.queries = call.at_most(centres.shape[0], INT_MAX, "centres");
  job.slots = call.at_most(out.shape[1], INT_MAX / 2, "neighbours");
  job.xyz = xyz.data;
  job.centres = centres.data;
  job.wide = xyz.dtype == DType::Float64;
  job.coords = coords.as<int>();
  job.table = table.as<int>();
  job.radius = radius;
  job.out = out.as<int>();
  if (out.numel()) MMS_RUN(call, voxel_query, job);
}

}  // namespace mmsparse
