// How the CUDA kernels of patch attention share out the work. A block keeps one head of a tile of a
// patch's points in registers, and sweeps over the points that they meet. The backward pass does
// so once for queries and once for keys, and so needs no atomic sums.
#pragma once

#include "common/cuda.cuh"
#include "patches/patches.h"

namespace mmsparse::cuda {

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

  // If the tile is of spare rows, clears its share of `result`: (rows, parts, heads, width).
  __device__ void clear_if_spare(const PatchJob& job, void* result, int parts) const {
    if (!patch.spare) return;
    const int words = parts * job.width * size_of(job.dtype) / 2;  // of one row and head
    const int64_t begin = (int64_t(first) * job.heads + int64_t(head) * (end - first)) * words;
    for (int i = threadIdx.x; i < (end - first) * words; i += blockDim.x)
      static_cast<uint16_t*>(result)[begin + i] = 0;
  }

  // Whether the patch lends any of the tile's keys.
  __device__ bool lends() const {
    return patch.borrowers_end > patch.end && end > patch.first_lent;
  }
};

// These return false, and launch nothing, where tensor cores cannot serve.
bool attend_on_tensor_cores(const Context& context, const PatchJob& job);
bool attend_on_tensor_cores_backward(const Context& context, const PatchJob& job);

}  // namespace mmsparse::cuda
