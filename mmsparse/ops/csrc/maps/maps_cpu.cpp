#include <algorithm>
#include <numeric>

#include "common/cpu.h"
#include "maps/maps.h"

namespace mmsparse::cpu {

// Pairs are counted for each offset in each run of this many rows.
constexpr int kPairRunRows = 256;

void transpose_table(const Context& context, const Table& table, const Rows& rows, int* out,
                     int sources) {
  const int volume = table.volume;
  fill_bytes(context, out, 0xff, int64_t(sources) * volume * sizeof(int));
  parallel_for(context, rows.live(), 4096, [&](int begin, int end) {
    for (int row = begin; row < end; ++row)
      for (int k = 0; k < volume; ++k) {
        const int source = table.cells[row * volume + k];
        if (in_range(source, sources)) out[source * volume + k] = row;
      }
  });
}

int64_t pair_count_words(const Context&, const Table& table) {
  return ceil_div(table.rows, kPairRunRows) * table.volume + 1;
}

void pair_lists(const Context& context, const Table& table, const Rows& rows,
                const PairLists& lists, int* run_counts) {
  const int volume = table.volume, runs = int(ceil_div(rows.live(), kPairRunRows));
  parallel_for(context, rows.live(), kPairRunRows, [&](int begin, int end) {
    for (int k = 0; k < volume; ++k) {
      int count = 0;
      for (int row = begin; row < end; ++row) count += table.cells[row * volume + k] >= 0;
      run_counts[k * runs + begin / kPairRunRows] = count;
    }
  });
  run_counts[volume * runs] = 0;
  std::exclusive_scan(run_counts, run_counts + volume * runs + 1, run_counts, 0);
  for (int k = 0; k <= volume; ++k) lists.starts[k] = run_counts[k * runs];
  parallel_for(context, rows.live(), kPairRunRows, [&](int begin, int end) {
    for (int k = 0; k < volume; ++k) {
      const int* run = run_counts + k * runs + begin / kPairRunRows;
      const int stop = std::min(run[1], lists.capacity);
      for (int row = begin, next = run[0]; next < stop && row < end; ++row) {
        const int source = table.cells[row * volume + k];
        lists.pairs[next] = {source, row};
        next += source >= 0;
      }
    }
  });
}

}  // namespace mmsparse::cpu
