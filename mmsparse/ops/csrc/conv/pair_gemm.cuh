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
__device__ __forceinline__ void plan_splits(const PairGemm& gemm, PairGemmShared<Core>& shared,
                                            int split) {
  // A partial sum should cost less than the gathers behind it.
  constexpr int kLeastChunks = std::max(2, std::max(256, 4 * Core::kOutputs) / Core::kPairs);
  const int lane = threadIdx.x, volume = gemm.job.result.volume;
  const auto chunks_of = [&](int k) {
    return k < volume ? (gemm.job.lists.count(k) + Core::kPairs - 1u) / Core::kPairs : 0u;
  };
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
    if (split >= first && split < first + turns)
      shared.offset = k, shared.turn = split - first, shared.turns = turns;
    before += __shfl_sync(kAllLanes, end, 31);
  }
}

// A thread's share in copying kChannels channels of one side of a chunk's pairs. It takes every
// kPairStep-th pair and every eighth segment, so that its places in a stage are constants apart.
template <class Core, int kChannels, bool kGrad>
struct Gatherer {
  static constexpr int kValues = 16 / sizeof(typename Core::T), kSegments = kChannels / kValues;
  static constexpr int kRowThreads = std::min(kSegments, 8),
                       kPairStep = Core::kThreads / kRowThreads;
  static constexpr int kOwnPairs = (Core::kPairs + kPairStep - 1) / kPairStep;
  static_assert(Core::kPairs % kPairStep == 0 || kOwnPairs == 1);
  const Matrix& matrix;
  const char* from;
  uint32_t to, own_index;
  int channels_left;

  static __device__ __forceinline__ int place(int pair, int segment) {
    return kGrad ? Core::grad_place(pair, segment) : Core::feature_place(pair, segment);
  }

  __device__ Gatherer(const Matrix& matrix, int first_channel, int side, const char* stages)
      : matrix(matrix) {
    const int pair = threadIdx.x / kRowThreads, segment = threadIdx.x % kRowThreads,
              channel = first_channel + segment * kValues;
    from = opaque(static_cast<const char*>(matrix.data) + channel * sizeof(typename Core::T));
    to = opaque(shared_address(stages) + place(pair, segment));
    own_index = opaque(2 * (pair % Core::kPairs) + side);
    channels_left = opaque(pair < Core::kPairs ? matrix.channels - channel : 0);
  }

  __device__ __forceinline__ void read(const int2* pairs, int (&rows)[kOwnPairs]) const {
    MMS_UNROLL
    for (int i = 0; i < kOwnPairs; ++i)
      rows[i] = reinterpret_cast<const int*>(pairs + i * kPairStep)[own_index];
  }

  // Channels past the last may hold anything: their sums are dropped.
  __device__ __forceinline__ void copy(const int (&rows)[kOwnPairs], int stage) const {
    MMS_UNROLL
    for (int i = 0; i < kOwnPairs; ++i) {
      const char* row = row_address(from, rows[i], matrix.channels * sizeof(typename Core::T));
      MMS_UNROLL
      for (int segment = 0; segment < kSegments; segment += kRowThreads)
        if (segment * kValues < channels_left)
          copy_segment(to + stage + place(i * kPairStep, segment) - place(0, 0), row + segment * 16,
                       in_range(rows[i], matrix.rows));
    }
  }
};

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, Core::kBlocks)
    pair_gemm_kernel(const __grid_constant__ PairGemm gemm, int input_tiles, int tiles) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<PairGemmShared<Core>*>(shared_bytes);
  const WeightGradJob& job = gemm.job;
  const int split = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  const int first_output = tile / input_tiles * Core::kOutputs,
            first_input = tile % input_tiles * Core::kInputs;
  if (threadIdx.x < 32) plan_splits<Core>(gemm, shared, split);
  __syncthreads();
  if (!shared.turns) return;

  const int skipped = shared.turn * Core::kPairs, step = shared.turns * Core::kPairs;
  const int count = job.lists.count(shared.offset) - skipped, chunks = (count - 1) / step + 1;
  const int2* pairs =
      reinterpret_cast<const int2*>(job.lists.pairs) + job.lists.start(shared.offset) + skipped;
  // Indices travel twice as far ahead as the rows that they name.
  constexpr int kIndexLead = 2 * kLookAhead<Core>;
  static_assert(kIndexLead <= kPairRing);
  const auto fetch_indices = [&](uint32_t chunk) {
    MMS_UNROLL
    for (int first = 0; first < Core::kPairs; first += Core::kThreads) {
      const int pair = first + threadIdx.x;
      if (pair >= Core::kPairs || chunk >= chunks) return;
      int2* to = &shared.pairs[chunk % kPairRing][pair];
      if (chunk * step + pair < count)
        copy_pair(to, pairs + chunk * step + pair);
      else
        *to = {-1, -1};
    }
  };
  MMS_UNROLL
  for (int chunk = 0; chunk < kLookAhead<Core>; ++chunk) fetch_indices(chunk);
  commit_copies();
  wait_copies<0>();
  __syncthreads();

  Core core(shared.stages);
  const Gatherer<Core, Core::kOutputs, true> grad(job.grad, first_output, !job.swapped,
                                                  shared.stages);
  const Gatherer<Core, Core::kInputs, false> features(job.features, first_input, job.swapped,
                                                      shared.stages);
  run_pipeline(core, chunks, [&](uint32_t chunk, int stage) {
    int grad_rows[grad.kOwnPairs], feature_rows[features.kOwnPairs];
    grad.read(shared.pairs[chunk % kPairRing], grad_rows);
    features.read(shared.pairs[chunk % kPairRing], feature_rows);
    grad.copy(grad_rows, stage);
    features.copy(feature_rows, stage);
    fetch_indices(chunk + kLookAhead<Core>);
    return true;
  });

  using Sum = Accumulator<typename Core::T>;
  const int inputs = job.features.channels, outputs = job.grad.channels;
  Sum* partial = static_cast<Sum*>(gemm.partials) + int64_t(split) * outputs * inputs;
  core.for_each_two(shared.stages, [&](int output, int input, Sum first, Sum second) {
    if (first_output + output < outputs && first_input + input < inputs)
      store_pack(partial + ((first_output + output) * inputs + first_input + input),
                 Pack<Sum, 2>{{first, second}});
  });
}

template <class Core>
PairGemmKernel pair_gemm_kernel_for(const Context& context, const WeightGradJob& job) {
  const int volume = job.result.volume;
  const int64_t tiles =
      ceil_div(job.grad.channels, Core::kOutputs) * ceil_div(job.features.channels, Core::kInputs);
  const int resident =
      std::clamp<int>(context.shared_bytes / sizeof(PairGemmShared<Core>), 1, Core::kBlocks);
  const int64_t wave = int64_t(resident) * context.multiprocessors;
  // Each offset rounds its share up, so there should be several splits for each, in whole waves.
  // With few pairs, the partial sums of a wide layer cost more than uneven shares do.
  const int each = job.lists.capacity < 10'000 * int64_t(context.multiprocessors) ? 2 : 4;
  const int64_t wanted = std::min(each * volume, volume + 128);
  const int splits = int(std::max(wanted, round_up(wanted * tiles, wave) / tiles));
  return {splits, [](const Context& context, const PairGemm& gemm) {
            const int input_tiles = int(ceil_div(gemm.job.features.channels, Core::kInputs));
            const int tiles = int(ceil_div(gemm.job.grad.channels, Core::kOutputs)) * input_tiles;
            launch_with_shared<pair_gemm_kernel<Core>>(context, gemm.splits * tiles, Core::kThreads,
                                                       sizeof(PairGemmShared<Core>), gemm,
                                                       input_tiles, tiles);
          }};
}

}  // namespace mmsparse::cuda
