// The register-blocked matrix product inside both CPU convolution kernels.
#pragma once

#include <type_traits>

#include "common/simd.h"

namespace mmsparse::MMS_ISA {

constexpr int kMaxPanelVectors = kVectorRegisters == 32 ? 4 : 2;

// As many rows as the accumulators, and their pointers, have registers for.
constexpr int tile_rows(int vectors) { return vectors == kMaxPanelVectors ? 6 : 8; }

// Channels are cut into equal panels, each a few vectors wide.
template <class T>
struct Panels {
  int count, vectors;

  explicit Panels(int channels) {
    const int total = int(ceil_div(channels, Simd<T>::kLanes));
    count = int(ceil_div(total, kMaxPanelVectors));
    vectors = int(ceil_div(total, count));
  }
  int width() const { return vectors * Simd<T>::kLanes; }
  int padded_channels() const { return count * width(); }
};

// Calls body(n) with `value`, which is 1 to N, as a compile-time constant.
template <int N, class Body>
MMS_INLINE void with_constant(int value, Body body) {
  if (value == N) return body(std::integral_constant<int, N>());
  if constexpr (N > 1) with_constant<N - 1>(value, body);
}

// out(r)[:] += sum over i < depth of left(r, i) * panel[i][:], for R rows and V vectors.
// `ahead(i)` may prefetch; it is called once for each i.
template <int R, int V, class T, class Left, class Out, class Ahead>
MMS_INLINE void multiply_tile(Left left, const T* panel, int depth, Out out, Ahead ahead) {
  using S = Simd<T>;
  typename S::Vector sums[R][V] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i, panel += V * S::kLanes) {
    typename S::Vector right[V];
    ahead(i);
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
  for (int r = 0; r < R; ++r) {
    T* row = out(r);
    MMS_UNROLL
    for (int v = 0; v < V; ++v)
      S::store(row + v * S::kLanes, S::load(row + v * S::kLanes) + sums[r][v]);
  }
}

}  // namespace mmsparse::MMS_ISA
