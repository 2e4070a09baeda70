// What kernels derive from a neighbour table: (rows, volume) int32 cells, each a source row or -1.
#pragma once

#include "common/context.h"

namespace mmsparse {

struct Table {
  const int* cells;
  int rows, volume;
};

struct Pair {
  int source, row;
};

// The pairs of offset k are pairs[starts[k] : starts[k + 1]], by ascending row.
struct PairLists {
  Pair* pairs;
  int capacity;
  int* starts;  // (volume + 1,)

  MMS_INLINE int start(int k) const {
    return starts[k] < 0 ? 0 : starts[k] < capacity ? starts[k] : capacity;
  }
  MMS_INLINE int count(int k) const {
    return start(k + 1) > start(k) ? start(k + 1) - start(k) : 0;
  }
};

constexpr int kSliceRows = 64, kTileRows = 128, kMostListedOffsets = 27;

// A table in the form that a convolution reads: in tiles of ordered rows, each with only the
// offsets that it uses.
struct TileLists {
  int* sources;     // (tiles, volume, kTileRows): a tile's offsets in use, then unwritten room
  uint32_t* masks;  // (tiles, kTileRows / kSliceRows): the offsets that each slice of a tile uses

  static int64_t words(const Table& table) {
    return ceil_div(table.rows, kTileRows) * (table.volume * kTileRows + kTileRows / kSliceRows);
  }
};

constexpr int kOrderDigits = 256;

struct OrderJob {
  Table table;
  Rows rows;
  int segment_rows;   // rows are sorted within segments this long, to keep gathers in the L2 cache
  int passes;         // the most bytes of a key to sort by
  int* order;         // places past the rows in use are left alone
  uint64_t* items;    // scratch, (2, rows)
  int* block_counts;  // scratch, (multiprocessors, kOrderDigits)
};

// clang-format off
MMS_LAUNCHERS(
    void transpose_table(const Context&, const Table& table, const Rows& rows, int* out,
                         int sources);
    int64_t pair_count_words(const Context&, const Table& table);
    void pair_lists(const Context&, const Table& table, const Rows& rows, const PairLists& lists,
                    int* counts);)
// clang-format on
namespace cuda {
void row_order(const Context&, const OrderJob& job);
void tile_lists(const Context&, const Table& table, const Rows& rows, const int* order,
                const TileLists& lists);
}  // namespace cuda

class Call;
Table read_table(const Call& call, const char* name, const Tensor& table);
PairLists read_pair_lists(const Call& call, const Tensor& pairs, const Tensor& starts,
                          int64_t volume);
TileLists read_tile_lists(const Call& call, const Tensor& tiles, const Table& table);

void transpose_table(const Tensor& table, const Tensor& count, const Tensor& out);
void pair_lists(const Tensor& table, const Tensor& count, const Tensor& pairs,
                const Tensor& starts);
void row_order(const Tensor& table, const Tensor& count, int segment_rows, int passes,
               const Tensor& order);
void tile_lists(const Tensor& table, const Tensor& count, const Tensor& order, const Tensor& tiles);

template <class Module>
void bind_maps(Module& module) {
  module.def("transpose_table", &transpose_table);
  module.def("pair_lists", &pair_lists);
  module.def("row_order", &row_order);
  module.def("tile_lists", &tile_lists);
}

}  // namespace mmsparse
