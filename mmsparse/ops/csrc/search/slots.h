// SIMD arithmetic on the 16 slots of a leaf or a node.
#pragma once

#include "common/simd.h"
#include "search/kd_tree.h"

namespace mmsparse::MMS_ISA {

using cpu::Forest, cpu::kFanOut, cpu::Leaf, cpu::Node, cpu::Tree;

template <class T>
struct Slots : Simd<T> {
  using Simd<T>::kLanes, Simd<T>::load;
  using Vector = typename Simd<T>::Vector;

  static MMS_INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

  // A bit for each slot where test(first slot of a vector) holds.
  template <class Test>
  static MMS_INLINE unsigned where(Test test) {
    unsigned bits = 0;
    MMS_UNROLL
    for (int slot = 0; slot < kFanOut; slot += kLanes) bits |= bits_of(test(slot)) << slot;
    return bits;
  }

  // d² from `from` to the points, and to the nearest and furthest parts of the boxes.
  static MMS_INLINE Vector to_points(const Leaf<T>& leaf, int slot, const T* from) {
    return sum_of_squares([&](int axis) { return load(leaf.xyz[axis] + slot) - from[axis]; });
  }
  static MMS_INLINE Vector to_near_side(const Node<T>& node, int slot, const T* from) {
    return sum_of_squares([&](int axis) {
      const Vector low = load(node.low[axis] + slot), high = load(node.high[axis] + slot);
      return larger(larger(low - from[axis], from[axis] - high), Vector{});
    });
  }
  static MMS_INLINE Vector to_far_side(const Node<T>& node, int slot, const T* from) {
    return sum_of_squares([&](int axis) {
      const Vector low = load(node.low[axis] + slot), high = load(node.high[axis] + slot);
      return larger(from[axis] - low, high - from[axis]);
    });
  }

 private:
  // The empty statement keeps the compiler from fusing the product with a sum.
  static MMS_INLINE Vector square(Vector value) {
    value *= value;
#if defined(__x86_64__)
    asm("" : "+v"(value));
#elif defined(__aarch64__)
    asm("" : "+w"(value));
#else
    asm("" : "+m"(value));
#endif
    return value;
  }

  template <class Gap>
  static MMS_INLINE Vector sum_of_squares(Gap gap) {
    return square(gap(0)) + square(gap(1)) + square(gap(2));
  }

  // Built-ins, because immintrin.h takes longer to compile than the kernels.
  template <class Mask>
  static MMS_INLINE unsigned bits_of(Mask mask) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4)
      return __builtin_ia32_cvtd2mask512(mask);
    else
      return __builtin_ia32_cvtq2mask512(typename Simd<long long>::Vector(mask));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4)
      return __builtin_ia32_movmskps256(Vector(mask));
    else
      return __builtin_ia32_movmskpd256(Vector(mask));
#elif defined(__x86_64__)
    if constexpr (sizeof(T) == 4)
      return __builtin_ia32_movmskps(Vector(mask));
    else
      return __builtin_ia32_movmskpd(Vector(mask));
#else
    unsigned bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= unsigned(mask[lane] & 1) << lane;
    return bits;
#endif
  }
};

inline int first_slot(unsigned bits) { return __builtin_ctz(bits); }

}  // namespace mmsparse::MMS_ISA
