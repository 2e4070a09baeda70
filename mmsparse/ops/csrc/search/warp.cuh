// Distances, and what the lanes of a warp work out together.
#pragma once

#include <climits>

#include "common/cuda.cuh"
#include "search/search.h"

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

// These products are never fused with a sum.
__device__ __forceinline__ float square(float value) { return __fmul_rn(value, value); }
__device__ __forceinline__ double square(double value) { return __dmul_rn(value, value); }

template <class Gap>
__device__ __forceinline__ auto sum_of_squares(Gap gap) {
  return square(gap(0)) + square(gap(1)) + square(gap(2));
}

template <class T>
__device__ __forceinline__ T squared_distance(const Point<T>& a, const Point<T>& b) {
  return sum_of_squares([&](int axis) { return a.xyz[axis] - b.xyz[axis]; });
}

template <class T>
__device__ __forceinline__ Point<T> load_point(const Point<T>* from) {
  const auto words = load_pack<sizeof(Point<T>) / 4>(reinterpret_cast<const uint32_t*>(from));
  Point<T> point;
  memcpy(&point, &words, sizeof point);
  return point;
}

// `low.row` is the lowest row inside. Boxes ignore NaN, and an empty one is far from everything.
template <class T>
struct Box {
  Point<T> low, high;

  static __device__ __forceinline__ Box empty() {
    return {{{INFINITY, INFINITY, INFINITY}, INT_MAX}, {{-INFINITY, -INFINITY, -INFINITY}, 0}};
  }
  __device__ __forceinline__ void cover(const Point<T>& from, const Point<T>& to) {
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      low.xyz[axis] = fmin(low.xyz[axis], from.xyz[axis]);
      high.xyz[axis] = fmax(high.xyz[axis], to.xyz[axis]);
    }
    low.row = min(low.row, from.row);
  }
  __device__ __forceinline__ void cover_warp() {
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      low.xyz[axis] = warp_reduce(low.xyz[axis], [](T a, T b) { return fmin(a, b); });
      high.xyz[axis] = warp_reduce(high.xyz[axis], [](T a, T b) { return fmax(a, b); });
    }
    low.row = warp_min(low.row);
  }

  // d² from a point to the nearest and to the furthest part.
  __device__ __forceinline__ T to_near_side(const Point<T>& from) const {
    return sum_of_squares([&](int axis) {
      return fmax(fmax(low.xyz[axis] - from.xyz[axis], from.xyz[axis] - high.xyz[axis]), T(0));
    });
  }
  __device__ __forceinline__ T to_far_side(const Point<T>& from) const {
    return sum_of_squares([&](int axis) {
      return fmax(from.xyz[axis] - low.xyz[axis], high.xyz[axis] - from.xyz[axis]);
    });
  }
};

}  // namespace mmsparse::cuda
