#include "maps/maps.h"

#include "common/call.h"
#include "common/primitives.h"

namespace mmsparse {

Table read_table(const Call& call, const char* name, const Tensor& table) {
  call.expect(name, table, DType::Int32, {kAny, kAny});
  const int volume = call.kernel_volume(table.shape[1]);
  call.check(table.numel() <= kMaxTableSize, name, " has more than ", kMaxTableSize, " cells");
  return {table.as<int>(), call.rows(table).capacity, volume};
}

PairLists read_pair_lists(const Call& call, const Tensor& pairs, const Tensor& starts,
                          int64_t volume) {
  call.expect("pairs", pairs, DType::Int32, {kAny, 2});
  call.expect("starts", starts, DType::Int32, {volume + 1});
  call.check(pairs.shape[0] <= kMaxTableSize, "there are more than ", kMaxTableSize, " pairs");
  call.check(uintptr_t(pairs.data) % sizeof(Pair) == 0, "pairs must be aligned to 8 bytes");
  return {pairs.as<Pair>(), int(pairs.shape[0]), starts.as<int>()};
}

void transpose_table(const Tensor& table, const Tensor& count, const Tensor& out) {
  Call call("transpose_table", table);
  const Table cells = read_table(call, "table", table);
  call.expect("out", out, DType::Int32, {kAny, cells.volume});
  const int sources = read_table(call, "out", out).rows;
  const Rows rows = call.rows(table, count);
  MMS_RUN(call, transpose_table, cells, rows, out.as<int>(), sources);
}

void pair_lists(const Tensor& table, const Tensor& count, const Tensor& pairs,
                const Tensor& starts) {
  Call call("pair_lists", table);
  const Table cells = read_table(call, "table", table);
  const PairLists lists = read_pair_lists(call, pairs, starts, cells.volume);
  const int counts = int(ceil_div(cells.rows, kPairRunRows) * cells.volume + 1);
  const int64_t count_bytes = round_up(counts * sizeof(int), 256);
  char* scratch =
      call.scratch(count_bytes + MMS_IF_CUDA(call, cuda::scan_workspace_bytes(counts), 0));
  const Rows rows = call.rows(table, count);
  MMS_RUN(call, pair_lists, cells, rows, lists, reinterpret_cast<int*>(scratch),
          scratch + count_bytes);
}

void row_order(const Tensor& table, const Tensor& count, int segment_rows, const Tensor& order) {
  Call call("row_order", table);
  call.check(call.on_cuda(), "only CUDA kernels order their rows");
  call.check(segment_rows >= 1024, "segments must have at least 1024 rows");
  OrderJob job{read_table(call, "table", table), call.rows(table, count), segment_rows,
               order.as<int>()};
  call.expect("order", order, DType::Int32, {job.table.rows});
  if (!job.table.rows) return;
  const int64_t items = 2 * int64_t(job.table.rows);
  job.items = call.scratch<uint64_t>(items + call.context().multiprocessors * kOrderDigits / 2);
  job.block_counts = reinterpret_cast<int*>(job.items + items);
  MMS_RUN_CUDA(call, row_order, job);
}

}  // namespace mmsparse
