// The register-blocked matrix products inside the CPU convolution kernels.
#pragma once

#include <type_traits>

#include "common/simd.h"

namespace mmsparse::MMS_ISA {

constexpr int kMaxPanelVectors = kVectorRegisters == 32 ? 4 : 2;

// Calls body(n) with `value`, which is Least to N, as a compile-time constant.
template <int N, int Least = 1, class Body>
MMS_INLINE void with_constant(int value, Body body) {
  if (value == N) return body(std::integral_constant<int, N>());
  if constexpr (N > Least) with_constant<N - 1, Least>(value, body);
}

// Keeps the compiler from turning a pointer back into a base and an index, which take more
// instructions.
template <class T>
MMS_INLINE T* in_register(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Pulls `count` values into the L2 cache, four lines at a time.
template <class T>
class Prefetcher {
 public:
  Prefetcher(const T* from, int64_t count) : next_(from), end_(from + count) {}

  MMS_INLINE void advance() {
    if (next_ >= end_) return;
    MMS_UNROLL
    for (int line = 0; line < 4; ++line, next_ += 64 / sizeof(T)) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const T *next_, *end_;
};

template <int V, class T, class Vector>
MMS_INLINE void add_to_row(T* row, const Vector (&sums)[V]) {
  using S = Simd<T>;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) S::store(row + v * S::kLanes, S::load(row + v * S::kLanes) + sums[v]);
}

// out(r)[:] += sum over i < depth of left(r, i) * panel[i * pitch:], for R rows and V vectors.
template <int R, int V, class T, class Left, class Out>
MMS_INLINE void multiply_tile(Left left, const T* panel, int64_t pitch, int depth, Out out) {
  using S = Simd<T>;
  typename S::Vector sums[R][V] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i, panel += pitch) {
    typename S::Vector right[V];
    MMS_UNROLL
    for (int v = 0; v < V; ++v) right[v] = S::load(panel + v * S::kLanes);
    MMS_UNROLL
    for (int r = 0; r < R; ++r) {
      const T scalar = left(r, i);
      MMS_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] += scalar * right[v];
    }
  }
  MMS_UNROLL
  for (int r = 0; r < R; ++r) add_to_row(out(r), sums[r]);
}

// Bit i is test(i), for up to 32 of them.
template <class Test>
MMS_INLINE uint32_t bits_where(int count, Test test) {
  uint32_t bits = 0;
#pragma omp simd reduction(| : bits)
  for (int i = 0; i < count; ++i) bits |= uint32_t(test(i)) << i;
  return bits;
}

// Bit i is set where values[i] is not zero, for up to 64 values.
template <class T>
MMS_INLINE uint64_t nonzero_bits(const T* values, int count) {
  uint64_t bits = 0;
  for (int done = 0; done < count; done += 32) {
    const auto test = [&](int i) { return values[done + i] != 0; };
    bits |= uint64_t(count - done >= 32 ? bits_where(32, test) : bits_where(count - done, test))
            << done;
  }
  return bits;
}

// The product of `multiply_tile` over only the i that are marked in marks[r]. The rows share no
// weights, so each multiplication has a load of its own, and `panel` must be in the L1 cache. Two
// rows take turns where one has too few sums to hide the latency.
template <int R, int V, class T>
MMS_INLINE void multiply_marked(const T* const* left, uint64_t* marks, const T* panel,
                                T* const* out) {
  static_assert(R == 1 || R == 2);
  using S = Simd<T>;
  typename S::Vector sums[R][V] = {};
  const auto step = [&](int r) MMS_INLINED {
    const uint64_t i = unsigned(__builtin_ctzll(marks[r]));
    marks[r] &= marks[r] - 1;
    const T scalar = left[r][i];
    const T* right = in_register(panel + i * V * S::kLanes);
    MMS_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] += scalar * S::load(right + v * S::kLanes);
  };
  if constexpr (R == 2)
    while (marks[0] && marks[1]) step(0), step(1);
  MMS_UNROLL
  for (int r = 0; r < R; ++r) {
    while (marks[r]) step(r);
    add_to_row(out[r], sums[r]);
  }
}

}  // namespace mmsparse::MMS_ISA
