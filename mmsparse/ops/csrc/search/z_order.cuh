// The GPU's index: each cloud sorted along the Z-order curve, and boxes over runs of 32, 32², ...
//
// The sort compares floating-point numbers as if they were written out in fixed point. As nothing
// is rounded to a grid, outliers and far-apart clusters cost no resolution.
#pragma once

#include "search/geometry.cuh"

namespace mmsparse::cuda {

constexpr int kMaxBoxLevels = 5;

struct Span {
  int begin, end;
};

// Clouds that rise from row 0 to the last row, whatever the caller's offsets were.
struct SafeClouds {
  int count;
  int size;           // of each, or -1 if they are packed
  const int* starts;  // (count + 1,) if they are packed

  __device__ __forceinline__ Span rows_of(int cloud) const {
    if (size >= 0) return {cloud * size, (cloud + 1) * size};
    return {starts[cloud], starts[cloud + 1]};
  }
  __device__ __forceinline__ int cloud_of(int row) const {
    if (size >= 0) return row / size;
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= row)
        low = middle;
      else
        high = middle;
    }
    return low;
  }
};

// A row with -0 as 0, and as NaN throughout if any of it is not finite.
template <class T>
__device__ __forceinline__ Point<T> read_canonical(const void* xyz, int row) {
  Point<T> point = Point<T>::read(xyz, row);
  const bool finite = point.finite();
  MMS_UNROLL
  for (int axis = 0; axis < 3; ++axis) point.xyz[axis] = finite ? point.xyz[axis] + T(0) : T(NAN);
  return point;
}

__device__ __forceinline__ uint32_t bits_of(float value) { return __float_as_uint(value); }
__device__ __forceinline__ uint64_t bits_of(double value) { return __double_as_longlong(value); }
__device__ __forceinline__ int highest_bit(uint32_t bits) { return 31 - __clz(bits); }
__device__ __forceinline__ int highest_bit(uint64_t bits) { return 63 - __clzll(bits); }

// The highest place at which two numbers differ in sign-and-magnitude fixed point, or -1.
template <class Bits>
__device__ __forceinline__ int parting_place(Bits a, Bits b) {
  constexpr int kFraction = sizeof(Bits) == 4 ? 23 : 52, kSign = 8 * sizeof(Bits) - 1;
  const int bit = highest_bit(Bits(a ^ b));
  const int exponent = int(max(Bits(a << 1), Bits(b << 1)) >> (kFraction + 1));
  const int place = max(exponent, 1) + min(bit, kFraction);
  return bit < 0 ? -1 : bit == kSign ? INT_MAX : place;
}

// A strict total order: the axis that parts first decides, and then the row.
template <class T>
__device__ __forceinline__ bool z_before(const Point<T>& a, const Point<T>& b) {
  int highest = -1;
  bool before = a.row < b.row;
  MMS_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    const BitsOf<T> first = bits_of(a.xyz[axis]), second = bits_of(b.xyz[axis]);
    const int place = parting_place(first, second);
    before = place > highest ? first < second : before;
    highest = max(highest, place);
  }
  return before;
}

template <class T>
struct SortedClouds {
  SafeClouds clouds, partners;  // of the points, and of the queries or picks
  Point<T>* points;             // each cloud keeps its range of rows
  void* spare;                  // free memory, as large as `points`
  Box<T>* boxes;
};

template <class T>
SortedClouds<T> sort_clouds(const Context& context, const Points& points, const Clouds& partners,
                            char* workspace);

// Box i of level l covers the sorted points from 32^(l+1) i on, and may span several clouds.
struct BoxLevels {
  int first[kMaxBoxLevels];
};

// Fills as many levels as it takes for any cloud to lie within 32 boxes.
template <class T>
BoxLevels build_boxes(const Context& context, const SortedClouds<T>& sorted, int rows);

}  // namespace mmsparse::cuda
