#include "attention/stratified.h"

#include "common/call.h"

namespace mmsparse {
namespace {

constexpr const char* kOp = "stratified_pairs";

WindowPoints read_points(const Call& call, const Tensor& xyz, int64_t count) {
  call.expect("xyz", xyz, accumulator_of(xyz.dtype), {count, 3});
  return {xyz.data, xyz.dtype == DType::Float64, call.rows(xyz).capacity};
}

StratifiedJob read_windows(const Call& call, const Tensor& windows, const Tensor& order,
                           const Tensor& starts) {
  call.expect("windows", windows, DType::Int32, {kAny});
  const int count = call.rows(windows).capacity / 2, entries = 2 * count;
  call.expect("order", order, DType::Int32, {entries});
  call.expect("starts", starts, DType::Int32, {entries + 2});
  return {count, windows.as<int>(), {nullptr, order.as<int>(), starts.as<int>(), entries, entries}};
}

}  // namespace

void stratified_cells(const Tensor& xyz, const Tensor& ends, const Tensor& sampled, double side,
                      bool shifted, const Tensor& cells, const Tensor& listed,
                      const Tensor& fault) {
  Call call(kOp, xyz);
  const WindowPoints points = read_points(call, xyz, kAny);
  call.expect("offset", ends, DType::Int32, {kAny});
  call.expect("sampled", sampled, DType::Int32, {kAny});
  call.expect("cells", cells, DType::Int32, {2 * points.count, 4});
  call.expect("listed", listed, DType::UInt8, {2 * points.count});
  call.expect("fault", fault, DType::Int64, {1});
  const WindowCellJob job{points,
                          call.rows(ends).capacity,
                          call.rows(sampled).capacity,
                          ends.as<int>(),
                          sampled.as<int>(),
                          side,
                          shifted ? 0.5 : 0,
                          cells.as<int>(),
                          listed.as<uint8_t>(),
                          fault.as<int64_t>()};
  MMS_RUN_SIMD(call, stratified_cells, job);
}

void count_stratified_pairs(const Tensor& windows, const Tensor& order, const Tensor& starts,
                            const Tensor& counts) {
  Call call(kOp, windows);
  StratifiedJob job = read_windows(call, windows, order, starts);
  call.expect("counts", counts, DType::Int64, {job.count});
  job.counts = counts.as<int64_t>();
  MMS_RUN_SIMD(call, stratified_pairs, job, false);
}

void list_stratified_pairs(const Tensor& windows, const Tensor& order, const Tensor& starts,
                           const Tensor& offsets, const Tensor& xyz, double side, double step,
                           int length, const Tensor& queries, const Tensor& keys,
                           const Tensor& bins) {
  Call call(kOp, windows);
  StratifiedJob job = read_windows(call, windows, order, starts);
  job.points = read_points(call, xyz, job.count);
  call.expect("offsets", offsets, DType::Int32, {job.count + 1});
  call.expect("queries", queries, DType::Int32, {kAny});
  job.pairs = call.rows(queries).capacity;
  call.expect("keys", keys, DType::Int32, {job.pairs});
  call.expect("rel_idx", bins, DType::Int32, {job.pairs, 3});
  call.check(length > 0, "the tables need a bin");
  job.offsets = offsets.as<int>();
  job.length = length;
  // The last term keeps rounding from putting an offset that starts a bin into the one before.
  job.origin = (2 * side - 1e-4) * 1e5 + 1e-6;
  job.inverse_step = 1 / (step * 1e5);
  job.queries = queries.as<int>();
  job.keys = keys.as<int>();
  job.bins = bins.as<int>();
  MMS_RUN_SIMD(call, stratified_pairs, job, true);
}

}  // namespace mmsparse
