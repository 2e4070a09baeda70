// Asynchronous copies and warp-level tensor-core instructions, with stand-ins for sm_75.
#pragma once

#include "common/cuda.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define MMS_AMPERE 1
#else
#define MMS_AMPERE 0
#endif

namespace mmsparse::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Rows of 128 bytes whose 16-byte segments are permuted by the row number. That is free of bank
// conflicts, and it is the layout that wgmma calls the 128-byte swizzle.
__device__ __forceinline__ int swizzled(int row, int segment) {
  return row * 128 + (segment ^ row % 8) * 16;
}

// Hides where `value` came from. The main loops are bound by instruction issue, and the compiler
// would otherwise compute their invariants again in every round, to save registers.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

__device__ __forceinline__ const char* opaque(const char* pointer) {
  return reinterpret_cast<const char*>(opaque(reinterpret_cast<unsigned long long>(pointer)));
}

// Copies 16 bytes to the shared address `to`, or zeros, without reading `from`, if not `present`.
__device__ __forceinline__ void copy_segment(uint32_t to, const char* from, bool present) {
#if MMS_AMPERE
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0));
#else
  const int4 bytes = present ? __ldg(reinterpret_cast<const int4*>(from)) : int4{};
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(bytes.x), "r"(bytes.y),
               "r"(bytes.z), "r"(bytes.w));
#endif
}

// from + row * pitch, in one instruction.
__device__ __forceinline__ const char* row_address(const char* from, uint32_t row, uint32_t pitch) {
  const char* address;
  // The assembler joins these halves, where it would split mad.wide into three instructions.
  asm("{\n.reg .u32 low, high;\n"
      "mov.b64 {low, high}, %3;\n"
      "mad.lo.cc.u32 low, %1, %2, low;\n"
      "madc.hi.u32 high, %1, %2, high;\n"
      "mov.b64 %0, {low, high};\n}"
      : "=l"(address)
      : "r"(row), "r"(pitch), "l"(from));
  return address;
}

__device__ __forceinline__ void copy_pair(int2* to, const int2* from) {
#if MMS_AMPERE
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from));
#else
  *to = __ldg(from);
#endif
}

__device__ __forceinline__ void commit_copies() {
#if MMS_AMPERE
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
__device__ __forceinline__ void wait_copies() {
#if MMS_AMPERE
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const char* row) {
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
}

// Where this is false, kernels multiply with ordinary instructions.
template <class T>
constexpr bool kHasTensorCores =
    std::is_same_v<T, __half> || (MMS_AMPERE && !std::is_same_v<T, double>);

#define MMS_MMA(shape_and_types, d, a, b0, b1)         \
  asm("mma.sync.aligned." shape_and_types              \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "   \
      "{%0,%1,%2,%3};"                                 \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded = bits;
#if MMS_AMPERE
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

__device__ __forceinline__ uint32_t tf32_remainder(uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(round_to_tf32(bits)));
}

// d (16 x 8) += a (16 x 32 bytes) @ b (32 bytes x 8). With kExact, float32 keeps its precision
// through three TF32 products.
template <class T, bool kExact>
__device__ __forceinline__ void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if MMS_AMPERE
  if constexpr (std::is_same_v<T, __half>) {
    MMS_MMA("m16n8k16.row.col.f32.f16.f16", d, a, b0, b1);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    MMS_MMA("m16n8k16.row.col.f32.bf16.bf16", d, a, b0, b1);
  } else {
    const uint32_t high[4] = {round_to_tf32(a[0]), round_to_tf32(a[1]), round_to_tf32(a[2]),
                              round_to_tf32(a[3])};
    if constexpr (kExact) {
      const uint32_t low[4] = {tf32_remainder(a[0]), tf32_remainder(a[1]), tf32_remainder(a[2]),
                               tf32_remainder(a[3])};
      float step[4] = {};  // tensor cores truncate as they add, so long sums stay outside them
      MMS_MMA("m16n8k8.row.col.f32.tf32.tf32", step, low, round_to_tf32(b0), round_to_tf32(b1));
      MMS_MMA("m16n8k8.row.col.f32.tf32.tf32", step, high, tf32_remainder(b0), tf32_remainder(b1));
      MMS_MMA("m16n8k8.row.col.f32.tf32.tf32", step, high, round_to_tf32(b0), round_to_tf32(b1));
      MMS_UNROLL
      for (int i = 0; i < 4; ++i) d[i] += step[i];
    } else {
      MMS_MMA("m16n8k8.row.col.f32.tf32.tf32", d, high, round_to_tf32(b0), round_to_tf32(b1));
    }
  }
#else
  MMS_UNROLL
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

}  // namespace mmsparse::cuda
