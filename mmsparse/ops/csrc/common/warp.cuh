// What the lanes of a warp work out together.
#pragma once

#include "common/cuda.cuh"

namespace mmsparse::cuda {

constexpr int kWarp = 32;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }
__device__ __forceinline__ unsigned lanes_where(bool holds) {
  return __ballot_sync(kAllLanes, holds);
}
template <class Value>
__device__ __forceinline__ Value of_lane(Value value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class Value, class Combine>
__device__ __forceinline__ Value warp_reduce(Value value, Combine combine) {
  MMS_UNROLL
  for (int step = 1; step < kWarp; step *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return min(a, b); });
#endif
}

}  // namespace mmsparse::cuda
