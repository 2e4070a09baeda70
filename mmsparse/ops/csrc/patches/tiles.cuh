// What the CUDA kernels of patch attention share.
#pragma once

#include "common/cuda.cuh"
#include "patches/patches.h"

namespace mmsparse::cuda {

// Clears the `head`th share of the rows from `first` to `end` of `result`, which is
// (rows, parts, heads, width).
template <class Word>
__device__ void clear_rows(const PatchJob& job, void* result, int parts, int head, int first,
                           int end) {
  const int64_t words = parts * job.width * size_of(job.dtype) / sizeof(Word);  // a row and head
  const int64_t begin = (int64_t(first) * job.heads + int64_t(head) * (end - first)) * words;
  for (int64_t i = threadIdx.x; i < (end - first) * words; i += blockDim.x)
    static_cast<Word*>(result)[begin + i] = {};
}

// For a kernel in which a block takes one head of `kPoints` of a patch's own points.
template <int kPoints>
struct PatchTile {
  Patch patch;
  int head, first, end;  // the tile's places

  static unsigned blocks(const PatchJob& job) {
    return unsigned(job.patches.count() * ceil_div(job.patches.size, kPoints) * job.heads);
  }

  __device__ explicit PatchTile(const PatchJob& job) {
    const unsigned tile = blockIdx.x / job.heads, tiles = (job.patches.size - 1) / kPoints + 1;
    patch = job.patches[tile / tiles];
    head = blockIdx.x % job.heads;
    first = patch.own + tile % tiles * kPoints;
    end = first + min(kPoints, patch.end - first);
  }

  __device__ bool idle() const { return patch.spare || first >= end; }

  template <class Word = uint16_t>
  __device__ void clear_if_spare(const PatchJob& job, void* result, int parts) const {
    if (patch.spare) clear_rows<Word>(job, result, parts, head, first, end);
  }
};

// These need a 16-bit type that the card can multiply, and tensors that are aligned to 16 bytes.
void attend_on_tensor_cores(const Context& context, const PatchJob& job);
void attend_on_tensor_cores_backward(const Context& context, const PatchJob& job);
int64_t tensor_core_scratch_bytes(const Context& context, const PatchJob& job);

}  // namespace mmsparse::cuda
