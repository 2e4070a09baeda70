#include "voxels/voxels.h"

#include <algorithm>
#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

constexpr int kMaxPoints = 1 << 29;  // a table of four entries a point is indexed in 32 bits

Cloud read_cloud(const Call& call, const Tensor& points, const Triple& low, const Triple& size,
                 const Extents& extents) {
  call.expect("points", points, accumulator_of(points.dtype), {kAny, kAny});
  call.check(points.shape[1] >= 3, "points must start with x, y and z, got ", points.shape[1],
             " columns");
  call.check(points.shape[0] < kMaxPoints, points.shape[0], " points are more than the limit of ",
             kMaxPoints - 1);
  Cloud cloud{
      points.data, points.dtype == DType::Float64, int(points.shape[0]), points.shape[1], {}};
  for (int axis = 0; axis < 3; ++axis) {
    call.check(extents[axis] >= 1 && extents[axis] <= kMaxGridExtent, "the grid must have 1 to ",
               kMaxGridExtent, " cells an axis, got ", extents[axis]);
    cloud.grid.low[axis] = low[axis];
    cloud.grid.size[axis] = size[axis];
    cloud.grid.extent[axis] = extents[axis];
  }
  return cloud;
}

Reduction read_reduction(const std::string& name) {
  if (name == "pad") return Reduction::Pad;
  if (name == "sum") return Reduction::Sum;
  if (name == "mean") return Reduction::Mean;
  if (name == "max") return Reduction::Max;
  fail("the reduction '", name, "' is unknown");
}

}  // namespace

void voxel_cells(const Tensor& points, const Triple& low, const Triple& size,
                 const Extents& extents, const Tensor& out) {
  Call call("voxelization", points);
  const Cloud cloud = read_cloud(call, points, low, size, extents);
  call.expect("out", out, DType::Int32, {cloud.count, 3});
  MMS_RUN(call, voxel_cells, cloud, out.as<int>());
}

void group_points(const Tensor& points, const Tensor& batch_index, const Triple& low,
                  const Triple& size, const Extents& extents, int64_t samples, int64_t max_points,
                  int64_t max_voxels, const Tensor& coords, const Tensor& starts,
                  const Tensor& counts, const Tensor& members, const Tensor& total) {
  Call call("voxelize", points);
  GroupJob job{};
  job.cloud = read_cloud(call, points, low, size, extents);
  const int64_t count = job.cloud.count;
  job.batch_index = batch_index.data;
  job.wide_index = batch_index.dtype == DType::Int64;
  call.expect_optional("batch_index", batch_index, integer_type_of(batch_index.dtype), {count});
  call.check(samples >= 0 && samples <= kMaxVoxelSamples, "batch_size must be 0 to ",
             kMaxVoxelSamples, ", got ", samples);
  call.check(max_points >= 1 && max_voxels >= 1, "max_points and max_voxels must be positive");
  job.samples = int(samples);
  job.max_points = int(std::min(max_points, count));
  job.max_voxels = int(std::min(max_voxels, count));
  const int64_t room = std::min(count, samples * job.max_voxels);
  call.expect("coords", coords, DType::Int32, {room, 4});
  call.expect("starts", starts, DType::Int32, {room});
  call.expect("counts", counts, DType::Int32, {room});
  call.expect("members", members, DType::Int32, {count});
  call.expect("total", total, DType::Int32, {1});
  job.coords = {coords.as<int>(), 4};
  job.starts = starts.as<int>();
  job.counts = counts.as<int>();
  job.members = members.as<int>();
  job.total = total.as<int>();
  void* workspace = call.scratch(
      MMS_IF_CUDA(call, cuda::grouping_workspace_bytes(job), cpu::grouping_workspace_bytes(job)));
  MMS_RUN(call, group_points, job, workspace);
}

void reduce_groups(const Tensor& features, const Tensor& members, const Tensor& starts,
                   const Tensor& counts, const Tensor& total, const std::string& reduction,
                   const Tensor& out, const Tensor& argmax) {
  Call call("reduce_groups", features);
  const DType dtype = accumulator_of(features.dtype);
  call.expect("features", features, dtype, {kAny, kAny});
  call.expect("members", members, DType::Int32, {kAny});
  call.expect("starts", starts, DType::Int32, {kAny});
  const int64_t rows = starts.shape[0], channels = features.shape[1];
  call.expect("counts", counts, DType::Int32, {rows});
  call.expect_optional("argmax", argmax, DType::Int64, {rows, channels});
  ReduceJob job{};
  job.reduction = read_reduction(reduction);
  if (job.reduction == Reduction::Pad)
    call.expect("out", out, dtype, {rows, kAny, channels});
  else
    call.expect("out", out, dtype, {rows, channels});
  call.check(channels <= INT_MAX / 2 && out.shape[1] <= INT_MAX / 2, "the rows are too wide");
  job.features = features.data;
  job.wide = dtype == DType::Float64;
  job.points = call.rows(features).capacity;
  job.channels = int(channels);
  job.members = members.as<int>();
  job.starts = starts.as<int>();
  job.counts = counts.as<int>();
  job.member_count = call.rows(members).capacity;
  job.rows = call.rows(starts, total);
  job.slots = job.reduction == Reduction::Pad ? int(out.shape[1]) : 1;
  job.out = out.data;
  job.argmax = argmax.as<int64_t>();
  if (out.numel()) MMS_RUN(call, reduce_groups, job);
}

}  // namespace mmsparse
