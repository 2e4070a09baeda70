// The adjoint of gather_columns without a sort. A block takes one channel of a range of one cloud's
// points. Each warp adds its share of the edges into a copy of its own, so the order is fixed.
#include "common/cuda.cuh"
#include "grouping/jobs.h"

namespace mmsparse::cuda {
namespace {

constexpr int kSharedBytes = 48 << 10;
constexpr int kAtOnce = 8;  // edges that a thread has in flight
constexpr int kRound = 32 * kAtOnce;

struct Plan {
  int ranges, span, warps;

  explicit Plan(const ColumnJob& job) {
    const int room = kSharedBytes / size_of(accumulator_of(job.dtype));
    ranges = ceil_div(job.sources, room);
    span = ceil_div(job.sources, ranges);
    warps = std::clamp<int>(ceil_div(job.length * job.fan, kRound), 1,
                            std::min(room / span, kBlock / 32));
  }
};

// Adds each lane's value to sums[slot], unless its slot is -1.
template <class Sum>
__device__ __forceinline__ void add_in_lane_order(Sum* sums, int slot, Sum value) {
  const int lane = threadIdx.x % 32;
  const unsigned peers = __match_any_sync(kAllLanes, slot);
  // Lanes with one slot form a list, which pointer jumping sums into its head.
  int next = slot < 0 ? -1 : __ffs(peers & (~1u << lane)) - 1;
  while (__any_sync(kAllLanes, next >= 0)) {
    const Sum other = __shfl_sync(kAllLanes, value, next & 31);
    const int after = __shfl_sync(kAllLanes, next, next & 31);
    if (next >= 0) value += other, next = after;
  }
  if (slot >= 0 && __ffs(peers) - 1 == lane) sums[slot] += value;
  __syncwarp();
}

template <class T>
__global__ void __launch_bounds__(kBlock) scatter_kernel(const ColumnJob job, int span) {
  using Sum = Accumulator<T>;
  extern __shared__ __align__(8) char shared_bytes[];
  Sum* copies = reinterpret_cast<Sum*>(shared_bytes);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, cells = job.length * job.fan;
  const int first = blockIdx.y * span, count = min(span, job.sources - first);
  const int first_cell = blockIdx.x / job.channels * cells;
  const T* column = static_cast<const T*>(job.columns) + int64_t(blockIdx.x) * job.length;
  for (int i = threadIdx.x; i < warps * span; i += blockDim.x) copies[i] = 0;
  __syncthreads();
  for (int round = warp * kRound; round < cells; round += warps * kRound) {
    int slots[kAtOnce];
    Sum values[kAtOnce];
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int wanted = round + i * 32 + threadIdx.x % 32, cell = min(wanted, cells - 1);
      const int slot = unsigned(job.ids[first_cell + cell]) - first;
      slots[i] = wanted < cells && in_range(slot, count) ? slot : -1;
      values[i] = Sum(column[job.weighted ? cell / job.fan : cell]);
      if (job.weighted) values[i] *= static_cast<const Sum*>(job.weights)[first_cell + cell];
    }
    MMS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) add_in_lane_order(copies + warp * span, slots[i], values[i]);
  }
  __syncthreads();
  T* out = static_cast<T*>(job.features) + int64_t(blockIdx.x) * job.sources + first;
  for (int point = threadIdx.x; point < count; point += blockDim.x) {
    Sum sum = 0;
    for (int copy = 0; copy < warps; ++copy) sum += copies[copy * span + point];
    out[point] = T(sum);
  }
}

}  // namespace

bool scatters_directly(const Context& context, const ColumnJob& job) {
  if (job.stacked) return false;
  const Plan plan(job);
  const int64_t rounds = ceil_div(job.length * job.fan, kRound);
  const double blocks = double(job.groups) * job.channels * plan.ranges;
  return plan.ranges < 1 << 16 && rounds <= 256 * plan.warps &&
         blocks * (rounds + 1) <= 768 * context.multiprocessors;
}

void scatter_columns(const Context& context, const ColumnJob& job) {
  const Plan plan(job);
  dispatch_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    scatter_kernel<T>
        <<<dim3(job.groups * job.channels, plan.ranges), 32 * plan.warps,
           plan.warps * plan.span * sizeof(Accumulator<T>), stream_of(context)>>>(job, plan.span);
  });
}

}  // namespace mmsparse::cuda
