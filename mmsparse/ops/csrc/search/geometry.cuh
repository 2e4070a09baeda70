// Distances to points and boxes on the GPU.
#pragma once

#include <climits>

#include "common/warp.cuh"
#include "search/search.h"

namespace mmsparse::cuda {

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
