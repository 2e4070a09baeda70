// A square of values in vector registers: how rows of channels become columns, and back.
#pragma once

#include <algorithm>
#include <utility>

#include "common/simd.h"

namespace mmsparse::MMS_ISA {

template <class T>
struct Tile {
  using Vector = typename Simd<T>::Vector;
  static constexpr int kSide = Simd<T>::kLanes;
  Vector rows[kSide];

  // The first `count` values at `from`, then zeros.
  static MMS_INLINE Vector load(const T* from, int count) {
    if (count >= kSide) return Simd<T>::load(from);
    Vector vector = {};
    std::memcpy(&vector, from, count * sizeof(T));
    return vector;
  }
  static MMS_INLINE void store(T* to, Vector vector, int count) {
    if (count >= kSide) return Simd<T>::store(to, vector);
    std::memcpy(to, &vector, count * sizeof(T));
  }

  // Reads the corner of a matrix that has `height` rows of `width` values left, and transposes it.
  MMS_INLINE void load_transposed(const T* from, int64_t pitch, int height, int width) {
    if (height >= kSide && width >= kSide) {
      MMS_UNROLL
      for (int i = 0; i < kSide; ++i) rows[i] = Simd<T>::load(from + i * pitch);
    } else {
      for (int i = 0; i < kSide; ++i)
        rows[i] = i < height ? load(from + i * pitch, width) : Vector{};
    }
    transpose();
  }
  MMS_INLINE void store_transposed(T* to, int64_t pitch, int height, int width) {
    transpose();
    if (height >= kSide && width >= kSide) {
      MMS_UNROLL
      for (int i = 0; i < kSide; ++i) Simd<T>::store(to + i * pitch, rows[i]);
    } else {
      for (int i = 0; i < std::min(height, kSide); ++i) store(to + i * pitch, rows[i], width);
    }
  }

  MMS_INLINE void transpose() { swap_bit<1>(std::make_index_sequence<kSide>()); }

 private:
  // Exchanges one bit of each value's row number with the same bit of its lane, then the next bit.
  template <size_t kBit, size_t... kLane>
  MMS_INLINE void swap_bit(std::index_sequence<kLane...> lanes) {
    MMS_UNROLL
    for (int i = 0; i < kSide; ++i) {
      if (i & kBit) continue;
      const Vector a = rows[i], b = rows[i + kBit];
      rows[i] = __builtin_shufflevector(a, b, (kLane & kBit ? kSide + kLane - kBit : kLane)...);
      rows[i + kBit] =
          __builtin_shufflevector(a, b, (kLane & kBit ? kSide + kLane : kLane + kBit)...);
    }
    if constexpr (2 * kBit < kSide) swap_bit<2 * kBit>(lanes);
  }
};

}  // namespace mmsparse::MMS_ISA
