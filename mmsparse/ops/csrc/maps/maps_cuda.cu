#include "common/cuda.cuh"
#include "common/primitives.h"
#include "maps/maps.h"

namespace mmsparse::cuda {
namespace {

constexpr int kWarps = kBlock / 32;
static_assert(kPairRunRows == kBlock);

__global__ void transpose_kernel(const Table table, const Rows rows, int* out, int sources) {
  const unsigned cell = item_index(), volume = table.volume;
  if (cell / volume >= rows.live()) return;
  const int source = table.cells[cell];
  if (in_range(source, sources)) out[source * volume + cell % volume] = cell / volume;
}

// A block takes a run of rows and up to 32 offsets. It counts their pairs, or, once the counts
// have been summed, writes them.
template <bool kWrite>
__global__ void pair_kernel(const Table table, const Rows rows, const PairLists lists,
                            int* run_counts, int runs) {
  __shared__ int cells[kPairRunRows][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_row = blockIdx.x * kPairRunRows, first_offset = blockIdx.y * 32;
  const int live = rows.live(), offsets = min(32, table.volume - first_offset);
#pragma unroll 16
  for (int r = warp; r < kPairRunRows; r += kWarps) {
    const bool inside = lane < offsets && first_row + r < live;
    cells[r][lane] =
        inside ? table.cells[(first_row + r) * table.volume + first_offset + lane] : -1;
  }
  __syncthreads();
  for (int column = warp; column < offsets; column += kWarps) {
    const int k = first_offset + column;
    int* run = run_counts + k * runs + blockIdx.x;
    int next = kWrite ? *run : 0;
    if (kWrite && blockIdx.x == 0 && lane == 0) lists.starts[k] = next;
    MMS_UNROLL
    for (int r = lane; r < kPairRunRows; r += 32) {
      const int source = cells[r][column];
      const unsigned present = __ballot_sync(kAllLanes, source >= 0);
      const int place = next + __popc(present & ((1u << lane) - 1));
      if (kWrite && source >= 0 && place < lists.capacity)
        reinterpret_cast<int2*>(lists.pairs)[place] = {source, first_row + r};
      next += __popc(present);
    }
    if (!kWrite && lane == 0) *run = next;
  }
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) {
    int& total = run_counts[table.volume * runs];
    kWrite ? lists.starts[table.volume] = total : total = 0;
  }
}

}  // namespace

void transpose_table(const Context& context, const Table& table, const Rows& rows, int* out,
                     int sources) {
  fill_bytes(context, out, 0xff, int64_t(sources) * table.volume * sizeof(int));
  launch_items(context, transpose_kernel, table.rows * table.volume, table, rows, out, sources);
}

void pair_lists(const Context& context, const Table& table, const Rows& rows,
                const PairLists& lists, int* run_counts, void* scan_workspace) {
  const int runs = int(ceil_div(table.rows, kPairRunRows));
  if (!runs) return fill_bytes(context, lists.starts, 0, (table.volume + 1) * sizeof(int));
  const dim3 grid(runs, ceil_div(table.volume, 32));
  pair_kernel<false><<<grid, kBlock, 0, stream_of(context)>>>(table, rows, lists, run_counts, runs);
  exclusive_sum(context, run_counts, run_counts, table.volume * runs + 1, scan_workspace);
  pair_kernel<true><<<grid, kBlock, 0, stream_of(context)>>>(table, rows, lists, run_counts, runs);
}

}  // namespace mmsparse::cuda
