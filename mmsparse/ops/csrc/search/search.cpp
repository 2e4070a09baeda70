#include "search/search.h"

#include "common/call.h"
#include "search/curves.h"

namespace mmsparse {
namespace {

constexpr int64_t kMaxPoints = 1'000'000'000;

bool is_wide(const Tensor& integers) { return integers.dtype == DType::Int64; }

// The clouds of `rows`, whose axes begin (N,) with an `offset` and (B, N) without.
Clouds read_clouds(const Call& call, const Tensor& rows, const char* name, const Tensor& offset) {
  call.expect_optional(name, offset, integer_type_of(offset.dtype), {kAny});
  const int64_t count = offset ? offset.shape[0] : rows.shape[0];
  const int64_t total = offset ? rows.shape[0] : rows.shape[0] * rows.shape[1];
  call.check(count <= kMaxPoints && total <= kMaxPoints, "there may be at most ", kMaxPoints,
             " points and as many clouds");
  call.check(count || !total, name, " is empty, but there are ", total, " rows");
  const Clouds clouds{int(count), int(total), bool(offset), is_wide(offset), offset.data};
  if (call.on_cuda() || !offset || !count) return clouds;
  for (int cloud = 0; cloud < count; ++cloud)
    call.check(clouds.stated_begin(cloud) <= clouds.stated_end(cloud), name,
               " must not fall, but goes from ", clouds.stated_begin(cloud), " to ",
               clouds.stated_end(cloud), " at cloud ", cloud);
  call.check(clouds.stated_end(clouds.count - 1) == total, name,
             " must end at the number of rows, ", total, ", but ends at ",
             clouds.stated_end(clouds.count - 1));
  return clouds;
}

Points read_points(const Call& call, const char* name, const Tensor& xyz, DType dtype,
                   const char* offset_name, const Tensor& offset) {
  if (offset)
    call.expect(name, xyz, dtype, {kAny, 3});
  else
    call.expect(name, xyz, dtype, {kAny, kAny, 3});
  return {dtype, xyz.data, read_clouds(call, xyz, offset_name, offset)};
}

void expect_same_clouds(const Call& call, const Clouds& points, const Clouds& other) {
  call.check(points.packed == other.packed, "give both offsets or neither");
  call.check(points.count == other.count, "the points are in ", points.count,
             " clouds, but results are asked for ", other.count);
}

// Completes `job` and runs it.
void search(Call& call, NeighbourJob job, const Tensor& xyz, const Tensor& offset,
            const Tensor& queries, const Tensor& query_offset, const Tensor& indices,
            const Tensor& distances) {
  const DType dtype = accumulator_of(xyz.dtype);
  job.points = read_points(call, "xyz", xyz, dtype,
                           job.ball ? "the running sum of xyz_batch_cnt" : "offset", offset);
  job.queries = read_points(
      call, "the queries", queries, dtype,
      job.ball ? "the running sum of center_xyz_batch_cnt" : "the queries' offset", query_offset);
  expect_same_clouds(call, job.points.clouds, job.queries.clouds);
  job.self = xyz.data == queries.data && xyz.numel() == queries.numel() &&
             offset.data == query_offset.data && offset.dtype == query_offset.dtype;

  const auto expect_slots = [&](const char* name, const Tensor& tensor, DType type, int64_t k) {
    if (offset) return call.expect(name, tensor, type, {queries.shape[0], k});
    call.expect(name, tensor, type, {queries.shape[0], queries.shape[1], k});
  };
  expect_slots("indices", indices, DType::Int32, kAny);
  job.k = call.at_most(indices.shape[indices.ndim - 1], kMaxPoints, "neighbours");
  if (distances) expect_slots("distances", distances, dtype, job.k);
  if (!indices.numel()) return;
  job.indices = indices.as<int>();
  job.measure = bool(distances);
  job.distances = distances.data;
  char* workspace =
      MMS_IF_CUDA(call, call.scratch(cuda::search_workspace_bytes(job.points)), nullptr);
  MMS_RUN_SIMD(call, find_neighbours, job, workspace);
}

}  // namespace

void nearest_neighbours(const Tensor& xyz, const Tensor& offset, const Tensor& queries,
                        const Tensor& query_offset, double spare_distance, const Tensor& indices,
                        const Tensor& distances) {
  Call call("knn", xyz);
  NeighbourJob job{};
  job.spare_distance = spare_distance;
  search(call, job, xyz, offset, queries, query_offset, indices, distances);
}

void ball_query(const Tensor& xyz, const Tensor& offset, const Tensor& queries,
                const Tensor& query_offset, double min_radius, double max_radius,
                const Tensor& indices) {
  Call call("ball_query", xyz);
  call.check(0 <= min_radius && min_radius < max_radius,
             "the radii must satisfy 0 <= min_radius < max_radius, got ", min_radius, " and ",
             max_radius);
  NeighbourJob job{};
  job.ball = true;
  job.min_radius = offset ? 0 : min_radius;  // as in mmcv
  job.max_radius = max_radius;
  search(call, job, xyz, offset, queries, query_offset, indices, {});
}

void furthest_points(const Tensor& xyz, const Tensor& offset, const Tensor& new_offset,
                     const Tensor& indices) {
  Call call("furthest_point_sample", xyz);
  const Points points = read_points(call, "xyz", xyz, accumulator_of(xyz.dtype), "offset", offset);
  if (new_offset)
    call.expect("indices", indices, DType::Int32, {kAny});
  else
    call.expect("indices", indices, DType::Int32, {kAny, kAny});
  const SamplingJob job{points, read_clouds(call, indices, "new_offset", new_offset),
                        indices.as<int>()};
  expect_same_clouds(call, points.clouds, job.picks);
  if (!job.picks.rows) return;
  call.check(points.clouds.rows > 0, "there are no points to pick from");
  char* workspace =
      MMS_IF_CUDA(call, call.scratch(cuda::sampling_workspace_bytes(points)), nullptr);
  MMS_RUN_SIMD(call, sample_furthest, job, workspace);
}

void curve_codes(const Tensor& coords, bool hilbert, bool swap_xy, int depth, const Tensor& codes) {
  Call call("serialize", coords);
  call.expect("coords", coords, integer_type_of(coords.dtype), {kAny, 3});
  call.expect("codes", codes, DType::Int64, {coords.shape[0]});
  call.check(depth >= 1 && depth <= kMaxCurveDepth, "depth must be from 1 to ", kMaxCurveDepth,
             ", got ", depth);
  const CurveJob job{
      call.rows(coords).capacity, depth, hilbert, swap_xy, is_wide(coords), coords.data,
      codes.as<int64_t>()};
  MMS_RUN_SIMD(call, curve_codes, job);
}

}  // namespace mmsparse
