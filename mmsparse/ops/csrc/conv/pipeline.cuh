// The loop that both CUDA convolution kernels run: gather chunks ahead into a ring of stages in
// shared memory, and multiply each once it has arrived.
#pragma once

#include "conv/ptx.cuh"

namespace mmsparse::cuda {

// A core whose products are done when its call returns.
struct SyncCore {
  static constexpr bool kAsync = false;
  static constexpr int kInFlight = 0;
};

// How many chunks are fetched ahead of the one being multiplied.
template <class Core>
constexpr int kLookAhead = Core::kStages - 1 - Core::kInFlight;

// fetch(chunk, stage) starts a chunk's copies, and says whether this warp needs to multiply it.
// A stage is named by its offset in bytes.
template <class Core, class Fetch>
__device__ __forceinline__ void run_pipeline(Core& core, int chunks, Fetch fetch) {
  constexpr int kAhead = kLookAhead<Core>;
  static_assert(kAhead >= 1);
  const auto next = [](int stage) {
    return stage == (Core::kStages - 1) * Core::kStageBytes ? 0 : stage + Core::kStageBytes;
  };
  uint32_t needed = 0;  // bit 0 is for the chunk being multiplied
#pragma unroll 1
  for (int chunk = 0; chunk < kAhead; ++chunk) {
    if (chunk < chunks) needed |= fetch(chunk, chunk * Core::kStageBytes) << chunk;
    commit_copies();
  }
  int reading = 0, writing = kAhead * Core::kStageBytes;
  if constexpr (Core::kAsync) Core::pin(core.sums[0]);
#pragma unroll 1
  for (int chunk = kAhead; chunk < chunks + kAhead; ++chunk, needed >>= 1) {
    const bool multiplies = !Core::kSkips || needed & 1;
    wait_copies<kAhead - 1>();
    if constexpr (Core::kAsync) Core::publish_copies();
    __syncthreads();
    if (Core::kAsync && multiplies) core.multiply(reading);
    if (chunk < chunks) needed |= fetch(chunk, writing) << kAhead;
    commit_copies();
    if constexpr (!Core::kAsync) {
      if (multiplies) core.multiply(reading);
    } else if (Core::kInFlight && multiplies) {
      Core::template wait_products<Core::kInFlight>();
    } else {
      Core::template wait_products<0>();
    }
    reading = next(reading), writing = next(writing);
  }
  if constexpr (Core::kAsync) {
    Core::template wait_products<0>();
    Core::pin(core.sums[0]);
  }
}

}  // namespace mmsparse::cuda
