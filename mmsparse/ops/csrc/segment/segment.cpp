#include "segment/segment.h"

#include <algorithm>

#include "common/call.h"

namespace mmsparse {
namespace {

Grouping read_grouping(const Call& call, const Tensor& ids, const Tensor& order,
                       const Tensor& starts) {
  call.expect("the segment ids", ids, DType::Int32, {kAny});
  call.expect("order", order, DType::Int32, {ids.shape[0]});
  call.expect("starts", starts, DType::Int32, {kAny});
  call.check(starts.shape[0] >= 2, "starts needs two entries more than there are segments");
  return {ids.as<int>(), order.as<int>(), starts.as<int>(), call.rows(ids).capacity,
          call.rows(starts).capacity - 2};
}

int read_channels(const Call& call, const Tensor& matrix) {
  call.check(matrix.ndim == 2 && matrix.shape[1] <= kMaxChannels,
             "features must have shape (N, C), with at most ", kMaxChannels, " channels");
  return int(matrix.shape[1]);
}

// On a GPU, short segments share a block, and long ones are cut so as to fill every multiprocessor.
void choose_pieces(const Call& call, SweepJob& job) {
  constexpr int kThreads = 256, kRowsAThread = 8;
  job.span = 256;
  if (call.on_cuda()) {
    const int packs = int(ceil_div(job.channels * size_of(job.dtype), 16));
    const int typical = job.members / std::max(job.count, 1);
    job.slots = std::max(1, std::min(typical / kRowsAThread, kThreads / std::max(packs, 1)));
    const int share = int(ceil_div(job.members, 8 * call.context().multiprocessors));
    job.span = int(round_up(std::max(128, std::min(share, 64 * job.slots)), 4 * job.slots));
  }
  job.chunks = int(ceil_div(job.members, job.span));
}

// `like` gives the type and the channels.
SweepJob plan(const Call& call, const Tensor& ids, const Tensor& order, const Tensor& starts,
              const Tensor& like) {
  SweepJob job{read_grouping(call, ids, order, starts)};
  job.dtype = call.floating("features", like);
  job.pitch = job.channels = read_channels(call, like);
  choose_pieces(call, job);
  return job;
}

void* member_rows(const Call& call, const SweepJob& job, const char* name, const Tensor& tensor) {
  call.expect(name, tensor, job.dtype, {job.members, job.channels});
  return tensor.data;
}

void* segment_rows(const Call& call, const SweepJob& job, const char* name, const Tensor& tensor) {
  call.expect(name, tensor, job.dtype, {job.count, job.channels});
  return tensor.data;
}

void* segment_pairs(const Call& call, const SweepJob& job, const char* name, const Tensor& tensor) {
  call.expect(name, tensor, accumulator_of(job.dtype), {2, job.count, job.channels});
  return tensor.data;
}

void run(Call& call, SweepJob& job, Sweep sweep) {
  if (!job.channels) return;
  job.sweep = sweep;
  if (sweep != Sweep::Spread && !job.partials && job.chunks > 1)
    job.partials =
        call.scratch(4 * int64_t(job.chunks) * job.channels * size_of(accumulator_of(job.dtype)));
  MMS_RUN_SIMD(call, sweep_segments, job);
}

GatherJob plan_gather(const Call& call, Combine combine, const Tensor& source, const Tensor& ids,
                      const Tensor& out) {
  GatherJob job{combine, call.floating("features", source)};
  job.pitch = job.channels = read_channels(call, source);
  call.expect("features", source, job.dtype, {kAny, kAny});
  job.rows = call.rows(ids).capacity;
  job.sources = call.rows(source).capacity;
  job.fan = 1;
  job.ids = ids.as<int>();
  job.source = source.data;
  job.out = out.data;
  return job;
}

void run(Call& call, const GatherJob& job) {
  if (job.rows && job.channels) MMS_RUN_SIMD(call, gather_rows, job);
}

}  // namespace

void group_segments(const Tensor& ids, const Tensor& order, const Tensor& starts) {
  Call call("Segments", ids);
  const Grouping job = read_grouping(call, ids, order, starts);
  void* workspace = call.scratch(
      MMS_IF_CUDA(call, cuda::segment_workspace_bytes(job), cpu::segment_workspace_bytes(job)));
  MMS_RUN(call, group_segments, job, workspace);
}

void segment_reduce(const Tensor& ids, const Tensor& order, const Tensor& starts, const Tensor& x,
                    const std::string& reduction, const Tensor& result, const Tensor& winners) {
  Call call("segment_reduce", x);
  SweepJob job = plan(call, ids, order, starts, x);
  call.expect_strided("features", x, job.dtype);
  call.check(
      x.shape[0] == job.members && (x.numel() == 0 || job.channels == 1 || x.strides[1] == 1),
      "features must have ", job.members, " contiguous rows");
  call.check(reduction == "sum" || reduction == "mean" || reduction == "max", "the reduction '",
             reduction, "' is unknown");
  call.expect_optional("winners", winners, DType::Int32, {job.count, job.channels});
  job.x = x.data;
  if (job.members > 1) job.pitch = x.strides[0];
  job.result = segment_rows(call, job, "result", result);
  job.winners = winners.as<int>();
  job.average = reduction == "mean";
  run(call, job, reduction == "max" ? Sweep::Max : Sweep::Sum);
}

void segment_reduce_backward(const Tensor& ids, const Tensor& order, const Tensor& starts,
                             const Tensor& grad, bool average, const Tensor& winners,
                             const Tensor& grad_x) {
  Call call("segment_reduce backward", grad);
  SweepJob job = plan(call, ids, order, starts, grad);
  call.expect_optional("winners", winners, DType::Int32, {job.count, job.channels});
  job.given = segment_rows(call, job, "grad", grad);
  job.out = member_rows(call, job, "grad_x", grad_x);
  job.winners = winners.as<int>();
  job.average = average;
  run(call, job, Sweep::Spread);
}

void segment_broadcast(const Tensor& ids, const Tensor& rows, const Tensor& x,
                       const std::string& op, const Tensor& out) {
  Call call("segment_broadcast", rows);
  const bool joins = op == "concatenate", copies = joins || op == "copy";
  call.check(copies || op == "add" || op == "multiply", "the op '", op, "' is unknown");
  call.expect("the segment ids", ids, DType::Int32, {kAny});
  const Combine combine = copies ? Combine::Copy : op == "add" ? Combine::Add : Combine::Multiply;
  GatherJob job = plan_gather(call, combine, rows, ids, out);
  if (op != "copy") call.expect("features", x, job.dtype, {job.rows, joins ? kAny : job.channels});
  if (joins) job.pitch += read_channels(call, x);
  call.expect("out", out, job.dtype, {job.rows, job.pitch});
  if (joins) {
    GatherJob own = job;
    own.ids = nullptr;
    own.source = x.data;
    own.sources = job.rows;
    own.channels = int(x.shape[1]);
    run(call, own);
    if (job.rows) job.out = out.as<char>() + own.channels * size_of(job.dtype);
  }
  if (!copies) job.x = x.data;
  run(call, job);
}

void segment_multiply_backward(const Tensor& ids, const Tensor& order, const Tensor& starts,
                               const Tensor& grad, const Tensor& rows, const Tensor& x,
                               const Tensor& grad_rows, const Tensor& grad_x) {
  Call call("segment_broadcast backward", x);
  SweepJob job = plan(call, ids, order, starts, x);
  job.x = member_rows(call, job, "grad", grad);
  job.y = member_rows(call, job, "features", x);
  job.out = member_rows(call, job, "grad_x", grad_x);
  job.given = segment_rows(call, job, "rows", rows);
  job.result = segment_rows(call, job, "grad_rows", grad_rows);
  run(call, job, Sweep::ProductGrad);
}

void instance_norm(const Tensor& ids, const Tensor& order, const Tensor& starts, const Tensor& x,
                   const Tensor& gamma, const Tensor& beta, double eps, const Tensor& out,
                   const Tensor& statistics) {
  Call call("instance_norm", x);
  SweepJob job = plan(call, ids, order, starts, x);
  job.x = member_rows(call, job, "features", x);
  job.out = member_rows(call, job, "out", out);
  job.statistics = segment_pairs(call, job, "statistics", statistics);
  job.gamma = call.channel_vector("weight", gamma, job.channels);
  job.beta = call.channel_vector("bias", beta, job.channels);
  job.eps = eps;
  run(call, job, Sweep::Moments);
  run(call, job, Sweep::Norm);
}

void instance_norm_backward(const Tensor& ids, const Tensor& order, const Tensor& starts,
                            const Tensor& x, const Tensor& grad, const Tensor& gamma,
                            const Tensor& statistics, const Tensor& grad_x, const Tensor& sums) {
  Call call("instance_norm backward", x);
  SweepJob job = plan(call, ids, order, starts, x);
  job.x = member_rows(call, job, "features", x);
  job.y = member_rows(call, job, "grad", grad);
  job.out = member_rows(call, job, "grad_x", grad_x);
  job.statistics = segment_pairs(call, job, "statistics", statistics);
  job.sums = segment_pairs(call, job, "sums", sums);
  job.gamma = call.channel_vector("weight", gamma, job.channels);
  run(call, job, Sweep::NormSums);
  run(call, job, Sweep::NormGrad);
}

void weighted_gather(const Tensor& source, const Tensor& rows, const Tensor& weights,
                     const Tensor& out) {
  Call call("weighted_gather", source);
  call.expect("rows", rows, DType::Int32, {kAny, kAny});
  call.check(rows.shape[1] <= kMaxVolume, "rows may have at most ", kMaxVolume, " columns");
  GatherJob job = plan_gather(call, Combine::Weigh, source, rows, out);
  job.fan = int(rows.shape[1]);
  call.expect("weights", weights, accumulator_of(job.dtype), {job.rows, job.fan});
  call.expect("out", out, job.dtype, {job.rows, job.channels});
  job.weights = weights.data;
  run(call, job);
}

void weighted_scatter(const Tensor& ids, const Tensor& order, const Tensor& starts, const Tensor& x,
                      const Tensor& weights, const Tensor& result) {
  Call call("weighted_scatter", x);
  SweepJob job = plan(call, ids, order, starts, x);
  call.expect("values", x, job.dtype, {kAny, job.channels});
  call.expect("weights", weights, accumulator_of(job.dtype), {x.shape[0], kAny});
  call.check(weights.numel() == job.members, "weights must have one entry for each id");
  job.x = x.data;
  job.weights = weights.data;
  job.fan = int(weights.shape[1]);
  job.result = segment_rows(call, job, "result", result);
  run(call, job, Sweep::WeightedSum);
}

}  // namespace mmsparse
