#include "common/cuda.cuh"
#include "common/warp.cuh"
#include "maps/fill.cuh"
#include "maps/maps.h"

namespace mmsparse::cuda {
namespace {

constexpr int kWarps = kBlock / 32;

__global__ void transpose_kernel(const Table table, const Rows rows, int* out, int sources) {
  const unsigned cell = item_index(), volume = table.volume;
  if (cell / volume >= rows.live()) return;
  const int source = table.cells[cell];
  if (in_range(source, sources)) out[source * volume + cell % volume] = cell / volume;
}

// The sum of `value` over this lane and those before it.
__device__ __forceinline__ int running_sum(int value) {
  MMS_UNROLL
  for (int width = 1; width < 32; width *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, width);
    if (lane_index() >= width) value += below;
  }
  return value;
}

constexpr int kPairWarps = 16, kPairOffsets = 27;

struct PairShared {
  int cells[kPairWarps][32 * kPairOffsets];
  int warp_counts[kPairWarps][32], totals[kPairWarps][32], earlier[kPairWarps];
};

// A warp takes a run of rows and up to kPairOffsets offsets. One launch counts their pairs, and the
// next writes them. `counts` is (offset groups, blocks, 1 + kPairWarps, 32): the pairs of a block,
// then those that come before each of its warps.
template <bool kWrite>
__global__ void __launch_bounds__(kPairWarps * 32, 2)
    pair_kernel(const Table table, const Rows rows, const PairLists lists, int* counts) {
  extern __shared__ __align__(16) char shared_bytes[];
  auto& shared = *reinterpret_cast<PairShared*>(shared_bytes);
  constexpr int kPitch = (1 + kPairWarps) * 32;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, live = rows.live();
  const int first_offset = blockIdx.y * kPairOffsets;
  const int offsets = min(kPairOffsets, table.volume - first_offset);
  const int run = (live + gridDim.x * kPairWarps * 32 - 1) / (gridDim.x * kPairWarps * 32) * 32;
  const int begin = min(live, (blockIdx.x * kPairWarps + warp) * run), end = min(live, begin + run);
  int* own_counts = counts + (blockIdx.y * gridDim.x + blockIdx.x) * kPitch;
  const int* column = table.cells + first_offset + min(lane, offsets - 1);
  int held[32];  // offset `lane` of some rows, and past the last that one again
  const auto load_rows = [&](int first_row) {
    MMS_UNROLL
    for (int r = 0; r < 32; ++r)
      held[r] = __ldg(column + min(first_row + r, end - 1) * table.volume);
  };
  if (begin < end) load_rows(begin);

  int next = 0;  // for offset `lane`
  if constexpr (kWrite) {
    int before = 0, total = 0, earlier = 0;
    const int first_block = blockIdx.y * gridDim.x;
#pragma unroll 6
    for (int block = warp; block < first_block + gridDim.x; block += kPairWarps) {
      const int count = counts[block * kPitch + lane];
      (block < first_block ? earlier : total) += count;
      before += in_range(block - first_block, blockIdx.x) ? count : 0;
    }
    next = own_counts[(1 + warp) * 32 + lane];
    earlier = warp_reduce(earlier, [](int a, int b) { return a + b; });
    shared.warp_counts[warp][lane] = before, shared.totals[warp][lane] = total;
    if (lane == 0) shared.earlier[warp] = earlier;
    __syncthreads();
    total = earlier = 0;
    MMS_UNROLL
    for (int other = 0; other < kPairWarps; ++other) {
      next += shared.warp_counts[other][lane];
      total += shared.totals[other][lane], earlier += shared.earlier[other];
    }
    const int start = earlier + running_sum(total) - total;
    const bool ends_table = first_offset + offsets == table.volume;
    if (blockIdx.x + warp == 0 && lane < offsets + ends_table)
      lists.starts[first_offset + lane] = start;
    next += start;
  }

  for (int first_row = begin; first_row < end; first_row += 32) {
    if (first_row > begin) load_rows(first_row);
    if constexpr (kWrite) {
      int* cells = shared.cells[warp];
      __syncwarp();
      MMS_UNROLL
      for (int r = 0; r < 32; ++r)
        if (lane < offsets) cells[r * kPairOffsets + lane] = held[r];
      __syncwarp();
      const int starts = next;
      MMS_UNROLL
      for (int k = 0; k < kPairOffsets; ++k) {
        if (k % 9 == 0 && k >= offsets) break;
        const int source = cells[lane * kPairOffsets + k];
        const bool pairs = source >= 0 && first_row + lane < end && k < offsets;
        const unsigned present = lanes_where(pairs);
        const int place = of_lane(starts, k) + __popc(present & ((1u << lane) - 1));
        if (pairs && place < lists.capacity)
          reinterpret_cast<int2*>(lists.pairs)[place] = {source, first_row + lane};
        if (lane == k) next += __popc(present);
      }
    } else {
      MMS_UNROLL
      for (int r = 0; r < 32; ++r) next += held[r] >= 0 && r < end - first_row && lane < offsets;
    }
  }

  if constexpr (!kWrite) {
    shared.warp_counts[warp][lane] = next;
    __syncthreads();
    int before = 0;
    for (int other = 0; other < warp; ++other) before += shared.warp_counts[other][lane];
    own_counts[(1 + warp) * 32 + lane] = before;
    if (warp == kPairWarps - 1) own_counts[lane] = before + next;
  }
}

dim3 pair_grid(const Context& context, const Table& table) {
  const int groups = int(ceil_div(table.volume, kPairOffsets));
  const int most = std::max(1, 2 * context.multiprocessors / groups);
  return dim3(std::clamp<int>(ceil_div(table.rows, kPairWarps * 32), 1, most), groups);
}

// A block takes a tile, and a lane an offset of each of its warp's rows.
__global__ void tile_lists_kernel(const Table table, const Rows rows, const int* order,
                                  const TileLists lists) {
  constexpr int kWarpRows = kTileRows / kWarps, kSlices = kTileRows / kSliceRows;
  __shared__ int cells[kMostListedOffsets][kTileRows + 4];
  __shared__ uint32_t warp_masks[kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, live = rows.live();
  const int place = blockIdx.x * kTileRows + warp * kWarpRows + lane % kWarpRows;
  const int own_row = place < live ? order[place] : -1;
  int sources[kWarpRows], most = -1;
  MMS_UNROLL
  for (int r = 0; r < kWarpRows; ++r) {
    const int row = of_lane(own_row, r);
    sources[r] =
        lane < table.volume && in_range(row, live) ? table.cells[row * table.volume + lane] : -1;
  }
  MMS_UNROLL
  for (int r = 0; r < kWarpRows; ++r) most = max(most, sources[r]);
  MMS_UNROLL
  for (int r = 0; r < kWarpRows; r += 4)
    if (lane < table.volume)
      *reinterpret_cast<int4*>(&cells[lane][warp * kWarpRows + r]) = {
          sources[r], sources[r + 1], sources[r + 2], sources[r + 3]};
  const uint32_t warp_mask = lanes_where(most >= 0);
  if (lane == 0) warp_masks[warp] = warp_mask;
  __syncthreads();
  uint32_t mask = 0, slice_mask = 0;
  MMS_UNROLL
  for (int other = 0; other < kWarps; ++other) {
    mask |= warp_masks[other];
    if (other * kWarpRows / kSliceRows == threadIdx.x) slice_mask |= warp_masks[other];
  }
  if (threadIdx.x < kSlices) lists.masks[blockIdx.x * kSlices + threadIdx.x] = slice_mask;
  int* to = lists.sources + int64_t(blockIdx.x) * table.volume * kTileRows;
  for (int k = warp; k < table.volume; k += kWarps)
    for (int first = lane * 4; mask >> k & 1 && first < kTileRows; first += 128)
      store_pack(to + __popc(mask & ((1u << k) - 1)) * kTileRows + first,
                 load_pack<4>(cells[k] + first));
}

}  // namespace

void transpose_table(const Context& context, const Table& table, const Rows& rows, int* out,
                     int sources) {
  fill_empty(context, out, int64_t(sources) * table.volume * sizeof(int));
  launch_items(context, transpose_kernel, table.rows * table.volume, table, rows, out, sources);
}

int64_t pair_count_words(const Context& context, const Table& table) {
  const dim3 grid = pair_grid(context, table);
  return int64_t(grid.x) * grid.y * (1 + kPairWarps) * 32;
}

void pair_lists(const Context& context, const Table& table, const Rows& rows,
                const PairLists& lists, int* counts) {
  const dim3 grid = pair_grid(context, table);
  launch_with_shared<pair_kernel<false>>(context, grid, kPairWarps * 32, sizeof(PairShared), table,
                                         rows, lists, counts);
  launch_with_shared<pair_kernel<true>>(context, grid, kPairWarps * 32, sizeof(PairShared), table,
                                        rows, lists, counts);
}

void tile_lists(const Context& context, const Table& table, const Rows& rows, const int* order,
                const TileLists& lists) {
  launch_items(context, tile_lists_kernel, ceil_div(table.rows, kTileRows) * kBlock, table, rows,
               order, lists);
}

}  // namespace mmsparse::cuda
