#include "assignment/assignment.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

// The work grows with the larger side and with the square of the smaller.
constexpr int kMaxPairs = 1 << 12;
constexpr int kMaxSide = 1 << 20;

}  // namespace

void linear_assignment(const Tensor& costs, const Tensor& counts, const Tensor& out) {
  Call call("linear_assignment", costs);
  AssignmentJob job{};
  call.expect("costs", costs, accumulator_of(costs.dtype), {kAny, kAny, kAny});
  job.samples = call.at_most(costs.shape[0], INT_MAX, "samples");
  job.rows = call.at_most(costs.shape[1], kMaxSide, "rows");
  job.columns = call.at_most(costs.shape[2], kMaxSide, "columns");
  const int pairs = call.at_most(lesser(job.rows, job.columns), kMaxPairs, "pairs");
  call.expect_optional("counts", counts, DType::Int32, {job.samples});
  call.expect("out", out, DType::Int64, {job.samples, job.rows});
  if (!out.numel()) return;
  job.costs = {costs.data, costs.dtype == DType::Float64};
  job.counts = counts.as<int>();
  job.out = out.as<int64_t>();
  job.places = call.scratch<AssignmentPlace>(int64_t(job.samples) * greater(job.rows, job.columns));
  job.seekers = call.scratch<AssignmentSeeker>(int64_t(job.samples) * pairs);
  MMS_RUN(call, linear_assignment, job);
}

}  // namespace mmsparse
