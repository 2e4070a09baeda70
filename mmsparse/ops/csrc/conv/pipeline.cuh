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
template <class Core, class Fetch>
__device__ __forceinline__ void run_pipeline(Core& core, char* stages, int chunks, Fetch fetch) {
  constexpr int kAhead = kLookAhead<Core>;
  static_assert(kAhead >= 1);
  uint32_t needed = 0;  // bit 0 is for the chunk being multiplied
  MMS_UNROLL
  for (int chunk = 0; chunk < kAhead; ++chunk) {
    if (chunk < chunks) needed |= fetch(chunk, stages + chunk * Core::kStageBytes) << chunk;
    commit_copies();
  }
  int reading = 0, writing = kAhead;
  if constexpr (Core::kAsync) Core::pin(core.sums[0]);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, needed >>= 1) {
    wait_copies<kAhead - 1>();
    if constexpr (Core::kAsync) Core::publish_copies();
    __syncthreads();
    if constexpr (Core::kAsync) core.multiply(stages + reading * Core::kStageBytes, needed & 1);
    if (chunk + kAhead < chunks) needed |= fetch(chunk + kAhead, stages + writing * Core::kStageBytes) << kAhead;
    commit_copies();
    if constexpr (Core::kAsync) {
      needed & 1 ? Core::template wait_products<Core::kInFlight>() : Core::template wait_products<0>();
    } else if (needed & 1) {
      core.multiply(stages + reading * Core::kStageBytes);
    }
    reading = reading + 1 == Core::kStages ? 0 : reading + 1;
    writing = writing + 1 == Core::kStages ? 0 : writing + 1;
  }
  if constexpr (Core::kAsync) {
    Core::template wait_products<0>();
    Core::pin(core.sums[0]);
  }
}

}  // namespace mmsparse::cuda
