// The weight gradient: for each offset, grad[rows]^T @ features[sources] over its list of pairs.
// Blocks are shared out to the offsets in proportion to their pairs. The blocks of an offset take
// its chunks in turn, so all blocks sweep the rows together and share the L2 cache. Each writes a
// partial sum of its own, so there are no atomics.
//
// A Core holds the sums, lays out a stage and multiplies it.
#pragma once

#include "conv/conv.h"
#include "conv/pipeline.cuh"

namespace mmsparse::cuda {

// Features and gradients must have rows of whole, aligned 16-byte segments.
struct PairGemm {
  WeightGradJob job;
  int splits;         // blocks for each tile of the result, all offsets together
  int* first_splits;  // (volume + 1,), written by the kernel
  void* partials;     // (splits, grad channels, feature channels), of the accumulator type
};

struct PairGemmKernel {
  int splits;
  void (*launch)(const Context&, const PairGemm&);
};
PairGemmKernel choose_pair_gemm_mma(const Context& context, const WeightGradJob& job);
PairGemmKernel choose_pair_gemm_wgmma(const Context& context, const WeightGradJob& job);

constexpr int kPairRing = 8;  // chunks of pair indices in shared memory

template <class Core>
struct PairGemmShared {
  char stages[Core::kStages * Core::kStageBytes];
  int2 pairs[kPairRing][Core::kPairs];
  int offset, turn, turns;
};

__device__ __forceinline__ int warp_sum(int value) {
#if MMS_AMPERE
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int width = 16; width; width /= 2) value += __shfl_xor_sync(kAllLanes, value, width);
  return value;
#endif
}

// One warp finds the fewest chunks a block that the splits allow, and so this block's offset.
template <class Core>
__device__ __forceinline__ void plan_splits(const PairGemm& gemm, PairGemmShared<Core>& shared, int split) {
  // A partial sum should cost less than the gathers behind it.
  constexpr int kLeastChunks = std::max(2, std::max(256, 4 * Core::kOutputs) / Core::kPairs);
  const int lane = threadIdx.x, volume = gemm.job.result.volume;
  const auto chunks_of = [&](int k) { return k < volume ? (gemm.job.lists.count(k) + Core::kPairs - 1u) / Core::kPairs : 0u; };
  const uint32_t own_chunks = chunks_of(lane);
  const auto splits_at = [&](uint32_t quota) {
    int splits = (own_chunks + quota - 1) / quota;
    for (int k = lane + 32; k < volume; k += 32) splits += (chunks_of(k) + quota - 1) / quota;
    return warp_sum(splits);
  };
  const uint32_t total = splits_at(1);
  uint32_t low = max(uint32_t(kLeastChunks), total / gemm.splits);
  uint32_t high = max(low, total / (gemm.splits - volume) + 1);
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    splits_at(middle) <= gemm.splits ? high = middle : low = middle + 1;
  }
  if (lane == 0) shared.turns = 0;
  __syncwarp();
  for (int base = 0, before = 0; base <= volume; base += 32) {
    const int k = base + lane, turns = (chunks_of(k) + low - 1) / low;
    int end = turns;
    for (int width = 1; width < 32; width *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, width);
      if (lane >= width) end += earlier;
    }
    const int first = before + end - turns;
    if (blockIdx.x == 0 && k <= volume) gemm.first_splits[k] = min(max(first, 0), gemm.splits);
    if (split >= first && split < first + turns) shared.offset = k, shared.turn = split - first, shared.turns = turns;
    before += __shfl_sync(kAllLanes, end, 31);
  }
}

// Copies kChannels channels of the rows that `row_of` names, for one chunk.
template <class Core, int kChannels, class RowOf, class PlaceOf>
__device__ __forceinline__ void gather_chunk(const Matrix& matrix, int first_channel, RowOf row_of, PlaceOf place_of) {
  using T = typename Core::T;
  constexpr int kValues = 16 / sizeof(T), kSegments = kChannels / kValues;
  // Threads keep their segment from row to row, so a row's share of them is a power of two.
  constexpr int kRowThreads = kSegments % 8 == 0 && (kSegments & (kSegments - 1)) ? 8 : kSegments;
  constexpr int kStep = Core::kThreads / kRowThreads;
  const uint32_t row_bytes = matrix.channels * sizeof(T);
  const int first_segment = threadIdx.x % kRowThreads;
  const char* from = static_cast<const char*>(matrix.data) + (first_channel * sizeof(T) + first_segment * 16);
  MMS_UNROLL
  for (int p = 0; p < Core::kPairs; p += kStep) {
    const int pair = p + threadIdx.x / kRowThreads;
    if (Core::kPairs % kStep && pair >= Core::kPairs) break;
    const int row = row_of(pair);
    const bool present = in_range(row, matrix.rows);
    MMS_UNROLL
    for (int s = 0; s < kSegments; s += kRowThreads)
      // Channels past the last may hold anything: their sums are dropped.
      if (first_channel + (first_segment + s) * kValues < matrix.channels)
        copy_segment(place_of(pair, first_segment + s), from + uint64_t(uint32_t(present ? row : 0)) * row_bytes + s * 16, present);
  }
}

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kBlocks)
    pair_gemm_kernel(const __grid_constant__ PairGemm gemm, int input_tiles, int tiles) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<PairGemmShared<Core>*>(shared_bytes);
  const WeightGradJob& job = gemm.job;
  const int split = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  const int first_output = tile / input_tiles * Core::kOutputs, first_input = tile % input_tiles * Core::kInputs;
  if (threadIdx.x < 32) plan_splits<Core>(gemm, shared, split);
  __syncthreads();
  if (!shared.turns) return;

  const int skipped = shared.turn * Core::kPairs, step = shared.turns * Core::kPairs;
  const int count = job.lists.count(shared.offset) - skipped, chunks = (count - 1) / step + 1;
  const int2* pairs = reinterpret_cast<const int2*>(job.lists.pairs) + job.lists.start(shared.offset) + skipped;
  // Indices travel twice as far ahead as the rows that they name.
  constexpr int kIndexLead = 2 * kLookAhead<Core>;
  static_assert(kIndexLead <= kPairRing && Core::kPairs <= Core::kThreads);
  const auto fetch_indices = [&](int chunk) {
    if (threadIdx.x >= Core::kPairs || chunk >= chunks) return;
    int2* to = &shared.pairs[chunk % kPairRing][threadIdx.x];
    if (chunk * step + int(threadIdx.x) < count)
      copy_pair(to, pairs + chunk * step + threadIdx.x);
    else
      *to = {-1, -1};
  };
  MMS_UNROLL
  for (int chunk = 0; chunk < kLookAhead<Core>; ++chunk) fetch_indices(chunk);
  commit_copies();
  wait_copies<0>();
  __syncthreads();

  Core core;
  run_pipeline(core, shared.stages, chunks, [&](int chunk, char* stage) {
    const int* indices = reinterpret_cast<const int*>(shared.pairs[chunk % kPairRing]);
    gather_chunk<Core, Core::kOutputs>(job.grad, first_output, [&](int pair) { return indices[2 * pair + !job.swapped]; },
                                       [&](int pair, int segment) { return stage + Core::grad_place(pair, segment); });
    gather_chunk<Core, Core::kInputs>(job.features, first_input, [&](int pair) { return indices[2 * pair + job.swapped]; },
                                      [&](int pair, int segment) { return stage + Core::feature_place(pair, segment); });
    fetch_indices(chunk + kLookAhead<Core>);
    return true;
  });

  using Sum = Accumulator<typename Core::T>;
  const int inputs = job.features.channels, outputs = job.grad.channels;
  Sum* partial = static_cast<Sum*>(gemm.partials) + int64_t(split) * outputs * inputs;
  core.for_each_two(shared.stages, [&](int output, int input, Sum first, Sum second) {
    if (first_output + output < outputs && first_input + input < inputs)
      store_pack(partial + ((first_output + output) * inputs + first_input + input), Pack<Sum, 2>{{first, second}});
  });
}

inline int sweep_waves() { const char* text = getenv("MMS_WAVES"); return text ? atoi(text) : 0; }

template <class Core>
PairGemmKernel pair_gemm_kernel_for(const Context& context, const WeightGradJob& job) {
  const int volume = job.result.volume;
  const int64_t tiles = ceil_div(job.grad.channels, Core::kOutputs) * ceil_div(job.features.channels, Core::kInputs);
  const int resident = std::clamp<int>(context.shared_bytes / sizeof(PairGemmShared<Core>), 1, Core::kBlocks);
  const int64_t wave = int64_t(resident) * context.multiprocessors;
  // Each offset rounds its share up, so there should be several splits for each, in whole waves.
  const int64_t wanted = std::min(4 * volume, volume + 128);
  const int splits = sweep_waves() ? std::max<int>(volume + 1, sweep_waves() * wave / tiles) : int(std::max(wanted, round_up(wanted * tiles, wave) / tiles));
  return {splits, [](const Context& context, const PairGemm& gemm) {
            const int input_tiles = int(ceil_div(gemm.job.features.channels, Core::kInputs));
            const int tiles = int(ceil_div(gemm.job.grad.channels, Core::kOutputs)) * input_tiles;
            launch_with_shared<pair_gemm_kernel<Core>>(context, gemm.splits * tiles, Core::kThreads,
                                                       sizeof(PairGemmShared<Core>), gemm, input_tiles, tiles);
          }};
}

}  // namespace mmsparse::cuda
