// A tile pays for every offset that any of its rows uses, so rows are sorted by their set of
// offsets. One cooperative kernel makes the keys and radix-sorts each segment of rows, since a
// library sort takes a dozen launches.
#include <cooperative_groups.h>

#include "common/cuda.cuh"
#include "maps/maps.h"

namespace mmsparse::cuda {
namespace {

constexpr int kWarps = 32, kThreads = kWarps * 32, kDigits = kOrderDigits;
constexpr int kKeyBits = 24, kPasses = kKeyBits / 8;

// From the top, each bit of a key says whether a group of offsets holds any neighbour. A group is a
// mask over `offsets` columns, which are spread evenly over the table's.
struct KeyRule {
  int offsets, passes;
  uint32_t groups[kKeyBits];
};

// A 3x3x3 kernel is described from coarse to fine, so that its first byte alone is of use. For any
// other, a group is one offset.
KeyRule key_rule(const OrderJob& job) {
  const int volume = job.table.volume, offsets = volume == 27 ? 27 : std::min(volume, kKeyBits);
  KeyRule rule{offsets, std::min(job.passes, (std::min(offsets, kKeyBits) + 7) / 8), {}};
  uint32_t* next = rule.groups;
  if (volume != 27) {
    for (int offset = 0; offset < offsets; ++offset) *next++ = 1u << offset;
    return rule;
  }
  uint32_t planes[3][3] = {}, axial = 0;  // planes[axis][place along it]
  for (int offset = 0; offset < 27; ++offset) {
    const int z = offset / 9, y = offset / 3 % 3, x = offset % 3;
    planes[0][z] |= 1 << offset, planes[1][y] |= 1 << offset, planes[2][x] |= 1 << offset;
    if ((z == 1) + (y == 1) + (x == 1) == 2) axial |= 1 << offset;
  }
  for (const auto& axis : planes) *next++ = axis[0], *next++ = axis[2];  // the faces
  *next++ = planes[0][1], *next++ = (planes[0][0] | planes[0][2]) & ~axial;
  for (const int axis : {1, 0, 2})  // the edges between each two axes' faces
    for (const int corner : {0b00, 0b11, 0b01, 0b10})
      *next++ = planes[axis][corner / 2 * 2] & planes[(axis + 1) % 3][corner % 2 * 2];
  for (const int axis : {1, 2})
    *next++ = planes[axis][0] & axial, *next++ = planes[axis][2] & axial;
  return rule;
}

struct Shared {
  int counts[kWarps][kDigits];
  int before[kDigits], total[kDigits], warp_totals[kDigits / 32];
};

// An item is a key above a row. Keys are ranked as a Gray code, so that adjacent ones differ least.
template <class Visit>
__device__ __forceinline__ void make_items(const OrderJob& job, const KeyRule& rule, int begin,
                                           int end, Visit visit) {
  const int lane = threadIdx.x % 32, volume = job.table.volume;
  const int* column = job.table.cells + min(lane, rule.offsets - 1) * volume / rule.offsets;
  for (int first = begin; first < end; first += 32) {
    int cells[32];
    MMS_UNROLL
    for (int i = 0; i < 32; ++i) cells[i] = __ldg(column + min(first + i, end - 1) * volume);
    uint32_t mask = 0, key = 0;
    MMS_UNROLL
    for (int i = 0; i < 32; ++i) {
      const uint32_t present = __ballot_sync(kAllLanes, cells[i] >= 0);
      if (i == lane) mask = present;
    }
    MMS_UNROLL
    for (int bit = 0; bit < kKeyBits; ++bit)
      if (mask & rule.groups[bit]) key |= 1 << (kKeyBits - 1 - bit);
    for (int shift = 1; shift < kKeyBits; shift *= 2) key ^= key >> shift;
    if (first + lane < end) visit(first + lane, uint64_t(key) << 32 | uint32_t(first + lane));
  }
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
    shared.before[digit] = shared.total[digit] = 0;
  }
  cooperative_groups::this_grid().sync();
  constexpr int kReaders = kDigits / 4;  // of one block's counts
  const int own = blockIdx.x % segment_blocks, first_digit = threadIdx.x % kReaders * 4;
  const int* counts = job.block_counts + (blockIdx.x - own) * kDigits + first_digit;
  int before[4] = {}, totals[4] = {};
#pragma unroll 9
  for (int block = threadIdx.x / kReaders; block < segment_blocks; block += kThreads / kReaders) {
    const auto four = load_pack<4>(counts + block * kDigits);
    MMS_UNROLL
    for (int i = 0; i < 4; ++i) totals[i] += four[i], before[i] += block < own ? four[i] : 0;
  }
  MMS_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (before[i]) atomicAdd(shared.before + first_digit + i, before[i]);
    if (totals[i]) atomicAdd(shared.total + first_digit + i, totals[i]);
  }
  __syncthreads();
  const int total = shared.total[digit];
  int through = total;
  MMS_UNROLL
  for (int width = 1; width < 32; width *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through, width);
    if (digit % 32 >= width) through += earlier;
  }
  if (share == 0 && digit % 32 == 31) shared.warp_totals[digit / 32] = through;
  __syncthreads();
  for (int group = 0; group < digit / 32; ++group) through += shared.warp_totals[group];
  const int start = segment_start + through - total + shared.before[digit];
  MMS_UNROLL
  for (int warp = share; warp < kWarps; warp += kThreads / kDigits)
    shared.counts[warp][digit] += start;
  __syncthreads();
}

// Each warp owns a run of places, and keeps the order of its items, so the sort is stable.
__global__ void __launch_bounds__(kThreads, 1)
    row_order_kernel(const OrderJob job, const __grid_constant__ KeyRule rule, int segment_blocks) {
  __shared__ Shared shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, live = job.rows.live();
  const int run = (live + gridDim.x * kWarps - 1) / (gridDim.x * kWarps);
  const int begin = min(live, (blockIdx.x * kWarps + warp) * run), end = min(live, begin + run);
  const int segment_start = (blockIdx.x - blockIdx.x % segment_blocks) * kWarps * run;
  uint64_t *from = job.items, *to = job.items + job.table.rows;
  int* places = shared.counts[warp];
  const int first_pass = kPasses - rule.passes;
#pragma unroll 1
  for (int pass = first_pass; pass < kPasses; ++pass) {
    const auto digit_of = [&](uint64_t item) {
      return int(item >> (32 + 8 * pass)) & (kDigits - 1);
    };
    for (int digit = lane; digit < kDigits; digit += 32) places[digit] = 0;
    __syncwarp();
    if (pass == first_pass) {
      make_items(job, rule, begin, end, [&](int i, uint64_t item) {
        from[i] = item;
        atomicAdd(places + digit_of(item), 1);
      });
    } else {
#pragma unroll 4
      for (int i = begin + lane; i < end; i += 32) atomicAdd(places + digit_of(from[i]), 1);
    }
    uint64_t next = begin + lane < end ? from[begin + lane] : 0;
    __syncthreads();
    find_places(job, segment_blocks, segment_start, shared);
    for (int first = begin; first < end; first += 32) {
      const bool inside = first + lane < end;
      const uint64_t item = next;
      if (first + 32 + lane < end) next = from[first + 32 + lane];
      const int digit = digit_of(item);
      uint32_t alike = __ballot_sync(kAllLanes, inside);
      MMS_UNROLL
      for (int bit = 1; bit < kDigits; bit *= 2)
        alike &= __ballot_sync(kAllLanes, digit & bit) ^ (digit & bit ? 0 : kAllLanes);
      const int place = places[digit] + __popc(alike & ((1u << lane) - 1));
      __syncwarp();
      if (inside && alike >> lane == 1) places[digit] = place + 1;
      __syncwarp();
      if (inside && pass + 1 < kPasses) to[place] = item;
      if (inside && pass + 1 == kPasses) job.order[place] = int(item);
    }
    if (pass + 1 < kPasses) cooperative_groups::this_grid().sync();
    uint64_t* const sorted = to;
    to = from, from = sorted;
  }
}

}  // namespace

void row_order(const Context& context, const OrderJob& job) {
  const int blocks = std::min<int64_t>(context.multiprocessors, ceil_div(job.table.rows, kThreads));
  const int segments = std::min<int64_t>(blocks, ceil_div(job.table.rows, job.segment_rows));
  int segment_blocks = blocks / segments;
  KeyRule rule = key_rule(job);
  void* arguments[] = {const_cast<OrderJob*>(&job), &rule, &segment_blocks};
  cudaLaunchCooperativeKernel(row_order_kernel, segments * segment_blocks, kThreads, arguments, 0,
                              stream_of(context));
}

}  // namespace mmsparse::cuda
