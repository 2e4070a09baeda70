// Inlining and unrolling for code that both the C++ compiler and nvcc compile.
#pragma once

// MMS_INLINED goes after a lambda's parameters, and MMS_RARE keeps a slow path out of line.
#ifdef __CUDACC__
#define MMS_INLINE __host__ __device__ __forceinline__
#define MMS_INLINED
#define MMS_CPU_OUTLINED MMS_INLINE
#define MMS_RARE static __host__ __device__ __noinline__
#define MMS_UNROLL _Pragma("unroll")
#else
#define MMS_INLINE inline __attribute__((always_inline))
#define MMS_INLINED __attribute__((always_inline))
#define MMS_CPU_OUTLINED __attribute__((noinline))
#define MMS_RARE [[maybe_unused]] static __attribute__((noinline))
#define MMS_UNROLL _Pragma("GCC unroll 16")
#endif
