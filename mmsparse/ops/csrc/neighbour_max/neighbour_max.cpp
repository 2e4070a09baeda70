#include "neighbour_max/neighbour_max.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {

void neighbour_max(const Tensor& features, const Tensor& rows, const Tensor& offsets,
                   const Tensor& weight, const Tensor& bias, const Tensor& out,
                   const Tensor& winners) {
  Call call("neighbour_max", features);
  NeighbourMaxJob job{};
  job.channels = call.channels(features);
  job.dtype = features.dtype;
  job.sources = call.at_most(features.shape[0], INT_MAX, "points");
  call.expect("rows", rows, DType::Int32, {kAny, kAny});
  job.queries = call.at_most(rows.shape[0], INT_MAX, "centres");
  job.slots = call.at_most(rows.shape[1], INT_MAX, "neighbours");
  call.check(job.slots > 0, "each centre needs at least one slot in rows");
  const DType wide = accumulator_of(job.dtype);
  call.expect("offsets", offsets, wide, {job.queries, job.slots, 3});
  call.expect("weight", weight, wide, {job.channels, 3});
  call.expect("bias", bias, wide, {job.channels});
  call.expect("out", out, job.dtype, {job.queries, job.channels});
  call.expect_optional("winners", winners, DType::Int32, {job.queries, job.channels});
  job.features = features.data;
  job.rows = rows.as<int>();
  job.offsets = offsets.data;
  job.weight = weight.data;
  job.bias = bias.data;
  job.out = out.data;
  job.winners = winners.as<int>();
  if (out.numel()) MMS_RUN(call, neighbour_max, job);
}

}  // namespace mmsparse
