// Launching, type dispatch and vector access for CUDA kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse::cuda {

constexpr int kBlock = 256;
constexpr unsigned kAllLanes = 0xffffffffu;

inline cudaStream_t stream_of(const Context& context) { return cudaStream_t(context.stream); }

// Throws unless a call succeeded, after clearing its error so that the next op does not report it.
inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail<std::runtime_error>("CUDA error: ", cudaGetErrorString(status));
}

// Runs `kernel` on at least `items` threads; each finds its item with item_index().
template <class... Parameters, class... Arguments>
void launch_items(const Context& context, void (*kernel)(Parameters...), int64_t items,
                  Arguments... arguments) {
  if (items > 0) kernel<<<ceil_div(items, kBlock), kBlock, 0, stream_of(context)>>>(arguments...);
}
__device__ __forceinline__ int64_t item_index() {
  return int64_t(blockIdx.x) * kBlock + threadIdx.x;
}

// Launches `kKernel` with more than the default limit of dynamic shared memory.
template <auto kKernel, class... Arguments>
void launch_with_shared(const Context& context, dim3 grid, int threads, int bytes,
                        Arguments... arguments) {
  static std::atomic<uint64_t> raised{0};  // one bit a device
  if (context.device >= 64 || !(raised >> context.device & 1)) {
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    raised |= uint64_t(1) << context.device % 64;
  }
  kKernel<<<grid, threads, bytes, stream_of(context)>>>(arguments...);
}

inline void fill_bytes(const Context& context, void* data, int value, int64_t bytes) {
  if (bytes > 0) cudaMemsetAsync(data, value, bytes, stream_of(context));
}

// Calls body(T()) with the C++ type of a floating `dtype`.
template <class Body>
void dispatch_floating(DType dtype, Body body) {
  switch (dtype) {
    case DType::Float16:
      return body(__half());
    case DType::BFloat16:
      return body(__nv_bfloat16());
    case DType::Float32:
      return body(float());
    default:
      return body(double());
  }
}

__device__ __forceinline__ float exponential(float x) { return __expf(x); }
__device__ __forceinline__ double exponential(double x) { return exp(x); }

// N values moved by as few memory instructions as their size allows.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

// Packs move as integer words: left to itself, the compiler splits 16-bit packs into single values.
template <int kBytes>
using Word = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* from) {
  using W = Word<sizeof(T) * N>;
  W words[sizeof(T) * N / sizeof(W)];
  MMS_UNROLL
  for (int i = 0; i < sizeof words / sizeof(W); ++i) words[i] = reinterpret_cast<const W*>(from)[i];
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

__device__ __forceinline__ void store_word(uint4* to, uint4 word) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(word.x), "r"(word.y),
               "r"(word.z), "r"(word.w));
}
__device__ __forceinline__ void store_word(uint2* to, uint2 word) {
  asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(word.x), "r"(word.y));
}
template <class W>
__device__ __forceinline__ void store_word(W* to, W word) {
  *to = word;
}

// `to` is in global memory, and is not read again by the kernel.
template <int N, class T>
__device__ __forceinline__ void store_pack(T* to, const Pack<T, N>& pack) {
  using W = Word<sizeof(T) * N>;
  W words[sizeof(T) * N / sizeof(W)];
  memcpy(words, &pack, sizeof pack);
  MMS_UNROLL
  for (int i = 0; i < sizeof words / sizeof(W); ++i)
    store_word(reinterpret_cast<W*>(to) + i, words[i]);
}

// Calls body(T(), width) with a compile-time width: 16 bytes of T where rows of `channels` values
// at all these addresses allow that, and one value otherwise.
template <class Body>
void dispatch_packs(DType dtype, int64_t channels, std::initializer_list<const void*> addresses,
                    Body body) {
  uintptr_t bits = channels * size_of(dtype);
  for (const void* address : addresses) bits |= uintptr_t(address);
  dispatch_floating(dtype, [&](auto zero) {
    if (bits % 16) return body(zero, std::integral_constant<int, 1>());
    body(zero, std::integral_constant<int, 16 / sizeof zero>());
  });
}

// For small parameter vectors, whose type is not worth a template argument.
template <class To>
__device__ __forceinline__ To load_as(const void* data, DType dtype, int64_t i) {
  switch (dtype) {
    case DType::Float16:
      return To(float(static_cast<const __half*>(data)[i]));
    case DType::BFloat16:
      return To(float(static_cast<const __nv_bfloat16*>(data)[i]));
    case DType::Float32:
      return To(static_cast<const float*>(data)[i]);
    default:
      return To(static_cast<const double*>(data)[i]);
  }
}

template <class T>
__device__ __forceinline__ T read_channel(const ChannelVector& vector, int channel, T otherwise) {
  return vector.data ? load_as<T>(vector.data, vector.dtype, channel) : otherwise;
}

template <class From>
__device__ __forceinline__ void store_as(void* data, DType dtype, int64_t i, From value) {
  switch (dtype) {
    case DType::Float16:
      static_cast<__half*>(data)[i] = __half(float(value));
      break;
    case DType::BFloat16:
      static_cast<__nv_bfloat16*>(data)[i] = __nv_bfloat16(float(value));
      break;
    case DType::Float32:
      static_cast<float*>(data)[i] = float(value);
      break;
    default:
      static_cast<double*>(data)[i] = double(value);
  }
}

}  // namespace mmsparse::cuda
