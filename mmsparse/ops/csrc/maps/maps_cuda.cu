#include "common/cuda.cuh"
#include "common/primitives.h"
#include "maps/maps.h"

namespace mmsparse::cuda {
namespace {

constexpr int kWarps = kBlock / 32;
static_assert(kPairRunRows == kBlock);

__global__ void transpose_kernel(const Table table, int* out, int sources) {
  const unsigned cell = item_index(), volume = table.volume;
  if (cell / volume >= table.rows) return;
  const int source = table.cells[cell];
  if (in_range(source, sources)) out[source * volume + cell % volume] = cell / volume;
}

// A block takes a run of rows and up to 32 offsets. It counts their pairs, or, once the counts
// have been summed, writes them.
template <bool kWrite>
__global__ void pair_kernel(const Table table, const PairLists lists, int* run_counts, int runs) {
  __shared__ int cells[kPairRunRows][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_row = blockIdx.x * kPairRunRows, first_offset = blockIdx.y * 32;
  const int offsets = min(32, table.volume - first_offset);
#pragma unroll 16
  for (int r = warp; r < kPairRunRows; r += kWarps) {
    const bool inside = lane < offsets && first_row + r < table.rows;
    cells[r][lane] = inside ? table.cells[(first_row + r) * table.volume + first_offset + lane] : -1;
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

// A tile pays for every offset that any of its rows uses. So rows are sorted by their set of
// offsets, with the rarest as the top bit and in Gray-code order, where neighbours differ least.
// Every block estimates the same rarities from the same sample of rows.
__global__ void order_key_kernel(const OrderJob job, int mask_bits, int segments) {
  __shared__ int sampled[kWarps][32];
  __shared__ int by_rarity[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int volume = job.table.volume, live = job.rows.live(), used = min(volume, 32);
  const int offset = lane * volume / used;
  int hits = 0;
#pragma unroll 16
  for (int i = 0; i < 32; ++i) {
    const int row = int64_t(warp * 32 + i) * live / kBlock;
    hits += lane < used && row < live && job.table.cells[row * volume + offset] >= 0;
  }
  sampled[warp][lane] = hits;
  __syncthreads();
  if (warp == 0) {
    for (int other = 1; other < kWarps; ++other) hits += sampled[other][lane];
    const int own = lane < used ? hits * 32 + lane : INT_MAX - lane;
    int rank = 0;
    for (int other = 0; other < 32; ++other) rank += __shfl_sync(kAllLanes, own, other) < own;
    by_rarity[rank] = offset;
  }
  __syncthreads();

  const int own_offset = lane < mask_bits ? by_rarity[mask_bits - 1 - lane] : -1;
  const int segment_rows = max(1, int(ceil_div(live, segments)));
  for (int first = (blockIdx.x * kWarps + warp) * 32; first < job.table.rows; first += gridDim.x * kBlock) {
    int cells[32];
    MMS_UNROLL
    for (int i = 0; i < 32; ++i)
      cells[i] = own_offset >= 0 && first + i < live ? job.table.cells[(first + i) * volume + own_offset] : -1;
    uint32_t key = 0;
    MMS_UNROLL
    for (int i = 0; i < 32; ++i) {
      const uint32_t mask = __ballot_sync(kAllLanes, cells[i] >= 0);
      if (i == lane) key = mask;
    }
    for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;
    const int row = first + lane;
    if (row >= job.table.rows) continue;
    // Rows not in use stay at the end, since the sort is stable.
    job.keys[row] = row < live ? uint32_t(row / segment_rows) << mask_bits | key : ~0u;
    job.row_ids[row] = row;
  }
}

}  // namespace

void transpose_table(const Context& context, const Table& table, int* out, int sources) {
  fill_bytes(context, out, 0xff, int64_t(sources) * table.volume * sizeof(int));
  launch_items(context, transpose_kernel, table.rows * table.volume, table, out, sources);
}

void pair_lists(const Context& context, const Table& table, const PairLists& lists, int* run_counts,
                void* scan_workspace) {
  const int runs = int(ceil_div(table.rows, kPairRunRows));
  if (!runs) return fill_bytes(context, lists.starts, 0, (table.volume + 1) * sizeof(int));
  const dim3 grid(runs, ceil_div(table.volume, 32));
  pair_kernel<false><<<grid, kBlock, 0, stream_of(context)>>>(table, lists, run_counts, runs);
  exclusive_sum(context, run_counts, run_counts, table.volume * runs + 1, scan_workspace);
  pair_kernel<true><<<grid, kBlock, 0, stream_of(context)>>>(table, lists, run_counts, runs);
}

void row_order(const Context& context, const OrderJob& job) {
  const int segments = std::min<int64_t>(256, ceil_div(job.table.rows, job.segment_rows));
  int segment_bits = 0;
  while (1 << segment_bits < segments) ++segment_bits;
  // The sort takes a pass for each 8 bits, and the commonest offsets matter least.
  const int mask_bits = std::min(job.table.volume, segments > 1 ? std::min(27, 32 - segment_bits) : 24);
  const int blocks = std::min<int64_t>(ceil_div(job.table.rows, kBlock), 4 * context.multiprocessors);
  order_key_kernel<<<blocks, kBlock, 0, stream_of(context)>>>(job, mask_bits, segments);
  sort_pairs(context, job.keys, job.row_ids, job.sorted_keys, job.order, job.table.rows,
             mask_bits + segment_bits, job.sort_workspace);
}

}  // namespace mmsparse::cuda
