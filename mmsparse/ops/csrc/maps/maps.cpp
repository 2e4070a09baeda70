#include "maps/maps.h"

#include "common/call.h"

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

TileLists read_tile_lists(const Call& call, const Tensor& tiles, const Table& table) {
  call.check(table.volume <= kMostListedOffsets, "tiles list at most ", kMostListedOffsets,
             " offsets");
  call.expect("tiles", tiles, DType::Int32, {TileLists::words(table)});
  call.check(uintptr_t(tiles.data) % 16 == 0, "tiles must be aligned to 16 bytes");
  return {tiles.as<int>(), tiles.as<uint32_t>() + round_up(table.rows, kTileRows) * table.volume};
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
  int* counts = call.scratch<int>(MMS_IF_CUDA(call, cuda::pair_count_words(call.context(), cells),
                                              cpu::pair_count_words(call.context(), cells)));
  const Rows rows = call.rows(table, count);
  MMS_RUN(call, pair_lists, cells, rows, lists, counts);
}

void row_order(const Tensor& table, const Tensor& count, int segment_rows, int passes,
               const Tensor& order) {
  Call call("row_order", table);
  call.check(call.on_cuda(), "only CUDA kernels order their rows");
  call.check(segment_rows >= 1024, "segments must have at least 1024 rows");
  call.check(passes >= 1, "a sort takes at least one pass");
  OrderJob job{read_table(call, "table", table), call.rows(table, count), segment_rows, passes,
               order.as<int>()};
  call.expect("order", order, DType::Int32, {job.table.rows});
  if (!job.table.rows) return;
  const int64_t items = 2 * int64_t(job.table.rows);
  job.items = call.scratch<uint64_t>(items + call.context().multiprocessors * kOrderDigits / 2);
  job.block_counts = reinterpret_cast<int*>(job.items + items);
  MMS_RUN_CUDA(call, row_order, job);
}

void tile_lists(const Tensor& table, const Tensor& count, const Tensor& order,
                const Tensor& tiles) {
  Call call("tile_lists", table);
  call.check(call.on_cuda(), "only CUDA kernels work in tiles");
  const Table cells = read_table(call, "table", table);
  call.expect("order", order, DType::Int32, {cells.rows});
  const TileLists lists = read_tile_lists(call, tiles, cells);
  const Rows rows = call.rows(table, count);
  MMS_RUN_CUDA(call, tile_lists, cells, rows, order.as<int>(), lists);
}

}  // namespace mmsparse
