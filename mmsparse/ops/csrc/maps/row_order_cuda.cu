// A tile pays for every offset that any of its rows uses, so rows are sorted by their set of
// offsets. One cooperative kernel makes the keys and radix-sorts each segment of rows, since a
// library sort takes a dozen launches.
#include <cooperative_groups.h>

#include "common/cuda.cuh"
#include "maps/maps.h"

namespace mmsparse::cuda {
namespace {

constexpr int kWarps = 32, kThreads = kWarps * 32, kDigits = kOrderDigits;
constexpr int kSampledRows = 256;

struct Shared {
  int counts[kWarps][kDigits];
  int before[kThreads / kDigits][kDigits], total[kThreads / kDigits][kDigits];
  int by_rarity[32];
};

// Every block ranks the same (up to 32) offsets on the same sample of rows.
__device__ __forceinline__ void rank_offsets(const OrderJob& job, int live, Shared& shared) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, volume = job.table.volume,
            used = min(volume, 32);
  const int offset = lane * volume / used;
  int hits = 0;
  MMS_UNROLL
  for (int i = 0; i < kSampledRows / kWarps; ++i) {
    const int row = int64_t(i * kWarps + warp) * live / kSampledRows;
    hits += lane < used && row < live && job.table.cells[row * volume + offset] >= 0;
  }
  shared.counts[warp][lane] = hits;
  __syncthreads();
  if (warp == 0) {
    for (int other = 1; other < kWarps; ++other) hits += shared.counts[other][lane];
    const int own = lane < used ? hits * 32 + lane : INT_MAX - lane;
    int rank = 0;
    for (int other = 0; other < 32; ++other) rank += __shfl_sync(kAllLanes, own, other) < own;
    shared.by_rarity[rank] = offset;
  }
  __syncthreads();
}

// From the top, a key says which faces of a 3x3x3 kernel hold any neighbour, and then which offsets
// do, rarest first. It is ranked as a Gray code, so that adjacent keys differ least.
__device__ __forceinline__ void make_keys(const OrderJob& job, int begin, int end,
                                          const Shared& shared) {
  const int lane = threadIdx.x % 32, volume = job.table.volume, used = min(volume, 32);
  const int offset = shared.by_rarity[max(used - 1 - lane, 0)];
  const int place[3] = {offset / 9, offset / 3 % 3, offset % 3};
  uint32_t faces[6];
  MMS_UNROLL
  for (int face = 0; face < 6; ++face)
    faces[face] = __ballot_sync(kAllLanes, place[face / 2] == face % 2 * 2);
  for (int first = begin; first < end; first += 32) {
    uint32_t mask = 0;
    MMS_UNROLL
    for (int half = 0; half < 32; half += 16) {
      int cells[16];
      MMS_UNROLL
      for (int i = 0; i < 16; ++i)
        cells[i] = __ldg(job.table.cells + (min(first + half + i, end - 1) * volume + offset));
      MMS_UNROLL
      for (int i = 0; i < 16; ++i) {
        const uint32_t present = __ballot_sync(kAllLanes, lane < used && cells[i] >= 0);
        if (half + i == lane) mask = present;
      }
    }
    uint32_t key = mask;
    if (volume == 27) {
      key >>= 1;  // the commonest offset makes room
      MMS_UNROLL
      for (int face = 0; face < 6; ++face)
        key |= uint32_t((mask & faces[face]) != 0) << (31 - face);
    }
    for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;
    if (first + lane < end) job.items[first + lane] = uint64_t(key) << 32 | uint32_t(first + lane);
  }
  __syncwarp();
}

// Turns each warp's count of a digit into the place where its first such item goes.
__device__ __forceinline__ void find_places(const OrderJob& job, int segment_blocks,
                                            int segment_start, Shared& shared) {
  const int digit = threadIdx.x % kDigits, share = threadIdx.x / kDigits;
  if (share == 0) {
    int running = 0;
    MMS_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      const int count = shared.counts[warp][digit];
      shared.counts[warp][digit] = running;
      running += count;
    }
    job.block_counts[blockIdx.x * kDigits + digit] = running;
  }
  cooperative_groups::this_grid().sync();
  const int own = blockIdx.x % segment_blocks;
  const int* counts = job.block_counts + (blockIdx.x - own) * kDigits + digit;
  int before = 0, total = 0;
#pragma unroll 11
  for (int block = share; block < segment_blocks; block += kThreads / kDigits) {
    const int count = __ldcg(counts + block * kDigits);
    total += count;
    before += block < own ? count : 0;
  }
  shared.before[share][digit] = before, shared.total[share][digit] = total;
  __syncthreads();
  before = total = 0;
  MMS_UNROLL
  for (int other = 0; other < kThreads / kDigits; ++other)
    before += shared.before[other][digit], total += shared.total[other][digit];
  int through = total;
  MMS_UNROLL
  for (int width = 1; width < 32; width *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through, width);
    if (digit % 32 >= width) through += earlier;
  }
  __syncthreads();
  if (digit % 32 == 31) shared.total[share][digit / 32] = through;
  __syncthreads();
  for (int group = 0; group < digit / 32; ++group) through += shared.total[share][group];
  const int start = segment_start + through - total + before;
  MMS_UNROLL
  for (int warp = share; warp < kWarps; warp += kThreads / kDigits)
    shared.counts[warp][digit] += start;
  __syncthreads();
}

// Each warp owns a run of places, and keeps the order of its items, so the sort is stable.
__global__ void __launch_bounds__(kThreads, 1)
    row_order_kernel(const OrderJob job, int segment_blocks) {
  __shared__ Shared shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, live = job.rows.live();
  const int run = (live + gridDim.x * kWarps - 1) / (gridDim.x * kWarps);
  const int begin = min(live, (blockIdx.x * kWarps + warp) * run), end = min(live, begin + run);
  const int segment_start = (blockIdx.x - blockIdx.x % segment_blocks) * kWarps * run;
  rank_offsets(job, live, shared);
  make_keys(job, begin, end, shared);

  const int passes = (min(job.table.volume, 32) + 7) / 8;
  uint64_t *from = job.items, *to = job.items + job.table.rows;
  int* places = shared.counts[warp];
  for (int pass = 0; pass < passes; ++pass) {
    const auto digit_of = [&](uint64_t item) {
      return int(item >> (32 + 8 * pass)) & (kDigits - 1);
    };
    for (int digit = lane; digit < kDigits; digit += 32) places[digit] = 0;
    __syncwarp();
#pragma unroll 4
    for (int i = begin + lane; i < end; i += 32) atomicAdd(places + digit_of(from[i]), 1);
    __syncthreads();
    find_places(job, segment_blocks, segment_start, shared);
    for (int first = begin; first < end; first += 32) {
      const bool inside = first + lane < end;
      const uint64_t item = inside ? from[first + lane] : 0;
      const int digit = digit_of(item);
      uint32_t alike = __ballot_sync(kAllLanes, inside);
      MMS_UNROLL
      for (int bit = 1; bit < kDigits; bit *= 2)
        alike &= __ballot_sync(kAllLanes, digit & bit) ^ (digit & bit ? 0 : kAllLanes);
      const int place = places[digit] + __popc(alike & ((1u << lane) - 1));
      __syncwarp();
      if (inside && alike >> lane == 1) places[digit] = place + 1;
      __syncwarp();
      if (inside && pass + 1 < passes) to[place] = item;
      if (inside && pass + 1 == passes) job.order[place] = int(item);
    }
    if (pass + 1 < passes) cooperative_groups::this_grid().sync();
    uint64_t* const sorted = to;
    to = from, from = sorted;
  }
}

}  // namespace

void row_order(const Context& context, const OrderJob& job) {
  const int blocks = std::min<int64_t>(context.multiprocessors, ceil_div(job.table.rows, kThreads));
  const int segments = std::min<int64_t>(blocks, ceil_div(job.table.rows, job.segment_rows));
  int segment_blocks = blocks / segments;
  void* arguments[] = {const_cast<OrderJob*>(&job), &segment_blocks};
  cudaLaunchCooperativeKernel(row_order_kernel, segments * segment_blocks, kThreads, arguments, 0,
                              stream_of(context));
}

}  // namespace mmsparse::cuda
