// Type dispatch for kernels whose threads hold four channels, whatever their size.
#pragma once

#include "common/cuda.cuh"

namespace mmsparse::cuda {

// Calls body(T(), width): a width of 4 where `sizes` and the addresses allow that, and 1 otherwise.
template <class Body>
void dispatch_quads(DType dtype, int sizes, std::initializer_list<const void*> addresses,
                    Body body) {
  uintptr_t bits = 0;
  for (const void* address : addresses) bits |= uintptr_t(address);
  dispatch_floating(dtype, [&](auto zero) {
    if (sizes % 4 || bits % alignof(Pack<decltype(zero), 4>))
      return body(zero, std::integral_constant<int, 1>());
    body(zero, std::integral_constant<int, 4>());
  });
}

// V values of T, as their accumulator type.
template <class T, int V>
__device__ __forceinline__ Pack<Accumulator<T>, V> load_wide(const void* data, int64_t at) {
  const Pack<T, V> narrow = load_pack<V>(static_cast<const T*>(data) + at);
  Pack<Accumulator<T>, V> wide;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) wide[v] = Accumulator<T>(narrow[v]);
  return wide;
}

template <class T, int V>
__device__ __forceinline__ Pack<T, V> narrowed(const Pack<Accumulator<T>, V>& wide) {
  Pack<T, V> narrow;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) narrow[v] = T(wide[v]);
  return narrow;
}

template <class T, int V>
__device__ __forceinline__ void store_narrow(void* data, int64_t at,
                                             const Pack<Accumulator<T>, V>& wide) {
  store_pack(static_cast<T*>(data) + at, narrowed<T>(wide));
}

}  // namespace mmsparse::cuda
