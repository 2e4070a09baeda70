#include "grouping/grouping.h"

#include <algorithm>

#include "common/call.h"
#include "grouping/jobs.h"

namespace mmsparse {
namespace {

constexpr int64_t kMaxCount = (1 << 29) - 4;  // of points or edges; twice this is a Segments' limit

// The product of `sizes`, which kernels count in 32 bits.
int count_of(const Call& call, const char* what, Shape sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) {
    call.check(size <= kMaxCount && count * size <= kMaxCount, "there may be at most ", kMaxCount,
               " ", what);
    count *= size;
  }
  return int(count);
}

void* output(const Call& call, const char* name, const Tensor& tensor, DType dtype, Shape shape) {
  call.expect(name, tensor, dtype, shape);
  return call.to_fill(tensor);
}

// Where to write the gradient of `input`, or null if there is nothing to write.
void* gradient(const Call& call, const char* name, const Tensor& tensor, const Tensor& input) {
  if (!tensor) return nullptr;
  call.expect_contiguous(name, tensor, input.dtype);
  call.check(
      tensor.ndim == input.ndim && std::equal(input.shape, input.shape + input.ndim, tensor.shape),
      name, " must have the shape of its input");
  return call.to_fill(tensor);
}

// A contiguous tensor, so that scratch memory can go through the entry points of segment.h.
Tensor view(const Call& call, const void* data, DType dtype, Shape shape) {
  Tensor tensor{const_cast<void*>(data), int(shape.size()), call.context().device, dtype};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; stride *= tensor.shape[axis--])
    tensor.strides[axis] = stride;
  return tensor;
}

Tensor borrow(Call& call, DType dtype, Shape shape) {
  Tensor tensor = view(call, nullptr, dtype, shape);
  tensor.data = call.scratch(tensor.numel() * size_of(dtype));
  call.to_fill(tensor);
  return tensor;
}

struct Sorted {
  Tensor ids, order, starts;

  Sorted(Call& call, const Tensor& ids, int count) : ids(ids) {
    const int64_t members = ids.shape[0];
    int* both = call.scratch<int>(members + count + 2);
    order = view(call, both, DType::Int32, {members});
    starts = view(call, both + members, DType::Int32, {count + 2});
    group_segments(ids, order, starts);
  }
  Grouping grouping() const {
    return {ids.as<int>(), order.as<int>(), starts.as<int>(), int(ids.shape[0]),
            int(starts.shape[0] - 2)};
  }
};

void check_total(const Call& call, const char* name, const Tensor& counts, int rows) {
  int64_t total = 0;
  for (int64_t cloud = 0; cloud < counts.shape[0]; total += counts.as<int>()[cloud++])
    call.check(counts.as<int>()[cloud] >= 0, name, " must not be negative");
  call.check(total == rows, name, " adds up to ", total, ", but there are ", rows, " rows");
}

ColumnJob plan_columns(Call& call, const Tensor& features, const Tensor& indices,
                       const Tensor& weights, const Tensor& feature_counts,
                       const Tensor& index_counts, const Tensor& columns) {
  ColumnJob job{call.floating("features", features)};
  job.stacked = bool(feature_counts);
  job.weighted = bool(weights);
  const bool flat = job.stacked || (indices.ndim == 2 && !job.weighted);
  const int64_t groups = job.stacked ? kAny : features.shape[0];
  if (job.stacked)
    call.expect("features", features, job.dtype, {kAny, kAny});
  else
    call.expect("features", features, job.dtype, {kAny, kAny, kAny});
  if (flat)
    call.expect("indices", indices, DType::Int32, {groups, kAny});
  else
    call.expect("indices", indices, DType::Int32, {groups, kAny, kAny});
  const int64_t* shape = indices.shape;
  const int64_t last = flat ? 1 : shape[2];
  count_of(call, "indices", {shape[0], shape[1], std::max<int64_t>(last, 1)});
  count_of(call, "points", {features.shape[0], job.stacked ? 1 : features.shape[2]});
  job.groups = int(shape[0]);
  job.channels = call.at_most(features.shape[1], kMaxChannels, "channels");
  job.length = count_of(call, "indices", {shape[1], job.weighted ? 1 : last});
  job.fan = job.weighted ? int(last) : 1;
  job.sources = int(features.shape[job.stacked ? 0 : 2]);
  job.clouds = job.groups;
  if (flat || job.weighted)
    call.expect("columns", columns, job.dtype, {job.groups, job.channels, job.length});
  else
    call.expect("columns", columns, job.dtype, {job.groups, job.channels, shape[1], last});
  if (job.weighted) {
    call.check(!job.stacked, "the stacked form takes no weights");
    call.expect("weight", weights, accumulator_of(job.dtype), {shape[0], shape[1], last});
  }
  if (job.stacked) {
    call.expect("features_batch_cnt", feature_counts, DType::Int32, {kAny});
    call.expect("indices_batch_cnt", index_counts, DType::Int32, {feature_counts.shape[0]});
    job.clouds = count_of(call, "clouds", {feature_counts.shape[0]});
    job.source_counts = feature_counts.as<int>();
    job.group_counts = index_counts.as<int>();
    if (!call.on_cuda()) {
      check_total(call, "features_batch_cnt", feature_counts, job.sources);
      check_total(call, "indices_batch_cnt", index_counts, job.groups);
    }
  }
  job.ids = indices.as<int>();
  job.weights = weights.data;
  job.features = features.data;
  job.columns = columns.data;
  if (!call.on_cuda())
    job.strips = call.scratch(int64_t(call.context().threads) * (job.sources + 1) * kStripBytes);
  return job;
}

NeighbourJob plan_neighbours(const Call& call, const Tensor& source, const Tensor& idx) {
  const int channels = call.channels(source);
  call.expect("idx", idx, DType::Int32, {kAny, kAny});
  count_of(call, "indices", {idx.shape[0], idx.shape[1]});
  return {source.dtype,      int(idx.shape[0]),
          int(idx.shape[1]), count_of(call, "points", {source.shape[0]}),
          channels,          idx.as<int>(),
          source.data};
}

Sorted edges_by_source(Call& call, const NeighbourJob& job) {
  return {call, view(call, job.idx, DType::Int32, {job.queries * job.fan}), job.sources};
}

AggregateJob plan_aggregate(const Call& call, const Tensor& value, const Tensor& position,
                            const Tensor& weight, const Tensor& idx, const Tensor& statistics) {
  AggregateJob job{plan_neighbours(call, value, idx)};
  call.expect("position", position, job.dtype, {job.queries, job.fan, job.channels});
  call.expect("weight", weight, job.dtype, {job.queries, job.fan, kAny});
  job.groups = call.at_most(weight.shape[2], kMaxChannels, "groups");
  call.check(job.groups <= job.channels && (job.groups || !job.channels), "weight must have 1 to ",
             job.channels, " channels, got ", job.groups);
  call.expect_optional("statistics", statistics, accumulator_of(job.dtype),
                       {2, job.queries, job.groups});
  job.softmax = bool(statistics);
  job.position = position.data;
  job.weight = weight.data;
  job.statistics = statistics.data;
  return job;
}

AssignJob plan_assign(const Call& call, const Tensor& scores, const Tensor& points,
                      const Tensor& centres, const Tensor& idx) {
  const DType dtype = call.floating("scores", scores);
  call.expect("scores", scores, dtype, {kAny, kAny, kAny, kAny});
  const int64_t *edges = scores.shape, *sizes = points.shape;
  call.expect("point_features", points, dtype, {edges[0], kAny, edges[3], kAny});
  call.expect("center_features", centres, dtype, {sizes[0], sizes[1], sizes[2], sizes[3]});
  call.expect("knn_idx", idx, DType::Int32, {edges[0], edges[1], edges[2]});
  count_of(call, "indices", {edges[0], edges[1], edges[2]});
  count_of(call, "points", {sizes[0], sizes[1]});
  return {dtype,
          int(edges[0]),
          int(sizes[1]),
          int(edges[1]),
          int(edges[2]),
          call.at_most(sizes[2], kMaxChannels, "matrices"),
          call.at_most(sizes[3], kMaxChannels, "channels"),
          idx.as<int>(),
          scores.data,
          points.data,
          centres.data};
}

Tensor rows_of_edges(Call& call, const ColumnJob& job) {
  const Tensor rows =
      borrow(call, job.dtype, {int64_t(job.groups) * job.length, round_up(job.channels, kRowPack)});
  if (rows.numel()) MMS_RUN_SIMD(call, edge_rows, job, rows.data);
  return rows;
}

}  // namespace

void gather_columns(const Tensor& features, const Tensor& indices, const Tensor& weights,
                    const Tensor& feature_counts, const Tensor& index_counts,
                    const Tensor& columns) {
  Call call("grouping", features);
  const ColumnJob job =
      plan_columns(call, features, indices, weights, feature_counts, index_counts, columns);
  if (call.to_fill(columns)) MMS_RUN_SIMD(call, gather_columns, job);
}

void scatter_columns(const Tensor& features, const Tensor& indices, const Tensor& weights,
                     const Tensor& feature_counts, const Tensor& index_counts,
                     const Tensor& columns) {
  Call call("grouping backward", features);
  const ColumnJob job =
      plan_columns(call, features, indices, weights, feature_counts, index_counts, columns);
  if (!call.to_fill(features)) return;
  if (MMS_IF_CUDA(call, cuda::scatters_directly(call.context(), job), true))
    return MMS_RUN_SIMD(call, scatter_columns, job);

  const int points = int(features.numel() / job.channels);
  const Tensor rows = rows_of_edges(call, job), ids = borrow(call, DType::Int32, {indices.numel()});
  const Tensor sums = borrow(call, job.dtype, {points, rows.shape[1]});
  MMS_RUN_CUDA(call, edge_sources, job, ids.as<int>());
  const Sorted edges(call, ids, points);
  if (job.weighted)
    weighted_scatter(ids, edges.order, edges.starts, rows,
                     view(call, weights.data, weights.dtype, {rows.shape[0], job.fan}), sums);
  else
    segment_reduce(ids, edges.order, edges.starts, rows, "sum", sums, {});
  MMS_RUN_CUDA(call, point_columns, job, sums.data);
}

void neighbour_rows(const Tensor& own, const Tensor& source, const Tensor& idx, const Tensor& out) {
  Call call(own ? "vector_subtract" : "gather_rows", source);
  SubtractJob job{plan_neighbours(call, source, idx), bool(own), own.data};
  call.expect_optional("own", own, job.dtype, {job.queries, job.channels});
  job.out = output(call, "out", out, job.dtype, {job.queries, job.fan, job.channels});
  if (out.numel()) MMS_RUN_SIMD(call, subtract_rows, job);
}

void scatter_rows(const Tensor& rows, const Tensor& idx, const Tensor& sums) {
  Call call("gather_rows backward", sums);
  const NeighbourJob job = plan_neighbours(call, sums, idx);
  call.expect("grad", rows, job.dtype, {job.queries, job.fan, job.channels});
  if (!call.to_fill(sums)) return;
  if (!call.on_cuda())
    return call.run_cpu([&] {
      MMS_PICK_SIMD(call.context().isa, scatter_rows)(call.context(), job, rows.data, sums.data);
    });
  const Sorted edges = edges_by_source(call, job);
  segment_reduce(edges.ids, edges.order, edges.starts,
                 view(call, rows.data, job.dtype, {idx.numel(), job.channels}), "sum", sums, {});
}

void vector_aggregate(const Tensor& value, const Tensor& position, const Tensor& weight,
                      const Tensor& idx, const Tensor& statistics, const Tensor& out) {
  Call call("vector_aggregate", value);
  AggregateJob job = plan_aggregate(call, value, position, weight, idx, statistics);
  job.out = output(call, "out", out, job.dtype, {job.queries, job.channels});
  if (out.numel()) MMS_RUN_SIMD(call, aggregate, job);
}

void vector_aggregate_backward(const Tensor& value, const Tensor& position, const Tensor& weight,
                               const Tensor& idx, const Tensor& statistics, const Tensor& grad,
                               const Tensor& grad_value, const Tensor& grad_position,
                               const Tensor& grad_weight) {
  Call call("vector_aggregate backward", value);
  AggregateJob job = plan_aggregate(call, value, position, weight, idx, statistics);
  call.expect("grad", grad, job.dtype, {job.queries, job.channels});
  job.out = grad.data;
  job.grad_source = gradient(call, "grad_value", grad_value, value);
  job.grad_position = gradient(call, "grad_position", grad_position, position);
  job.grad_weight = gradient(call, "grad_weight", grad_weight, weight);
  if (job.grad_source && call.on_cuda()) job.edges = edges_by_source(call, job).grouping();
  if (job.channels) MMS_RUN_SIMD(call, aggregate_backward, job);
}

void assign_score_withk_forward(const Tensor& scores, const Tensor& points, const Tensor& centres,
                                const Tensor& idx, const Tensor& out) {
  Call call("assign_score_withk", scores);
  AssignJob job = plan_assign(call, scores, points, centres, idx);
  job.out = output(call, "out", out, job.dtype, {job.batch, job.channels, job.centres, job.fan});
  if (out.numel()) MMS_RUN_SIMD(call, assign_scores, job);
}

void assign_score_withk_backward(const Tensor& scores, const Tensor& points, const Tensor& centres,
                                 const Tensor& idx, const Tensor& grad, const Tensor& grad_scores,
                                 const Tensor& grad_points, const Tensor& grad_centres) {
  Call call("assign_score_withk backward", scores);
  AssignJob job = plan_assign(call, scores, points, centres, idx);
  call.expect("grad", grad, job.dtype, {job.batch, job.channels, job.centres, job.fan});
  job.grad_scores = gradient(call, "grad_scores", grad_scores, scores);
  job.grad_points = gradient(call, "grad_point_features", grad_points, points);
  job.grad_centres = gradient(call, "grad_center_features", grad_centres, centres);
  if (!job.grad_scores && !job.grad_points && !job.grad_centres) return;

  ColumnJob columns{job.dtype, job.batch, job.channels, job.centres * job.fan};
  columns.columns = grad.data;
  const Tensor rows = rows_of_edges(call, columns);
  job.grad_rows = rows.data;
  job.pitch = int(rows.shape[1]);
  const int members = job.fan ? job.edges() + job.batch * job.centres : 0;
  const Tensor ids = borrow(call, DType::Int32, {members});
  job.grouping.members = members;
  MMS_RUN_SIMD(call, assign_segments, job, ids.as<int>());
  job.grouping = Sorted(call, ids, 2 * job.batch * job.sources).grouping();
  MMS_RUN_SIMD(call, assign_scores_backward, job);
}

}  // namespace mmsparse
