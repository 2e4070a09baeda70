// How the kernels for every card multiply.
#pragma once

#include "conv/ptx.cuh"

namespace mmsparse::cuda {

enum class Products {
  Native,     // one product on the tensor cores, where they take the type; TF32 for float32
  ThreeTf32,  // three of them, which keep float32's precision
  Fma,        // ordinary instructions
};

template <class T, Products kProducts>
constexpr bool kOnTensorCores = kHasTensorCores<T> && kProducts != Products::Fma;

// The published peak of dense TF32 over that of plain float32, by compute capability. It is 1 on
// GeForce cards. Their workstation and data-centre twins (A10, A40, L4, L40S, RTX PRO) reach 2.
struct Tf32Rate {
  int capability, times_float32;
};
constexpr Tf32Rate kTf32Rates[] = {{80, 8}, {86, 2}, {89, 2}, {90, 7}, {100, 14}, {120, 2}};

// The faster way to float32's full precision. A card that is not listed counts as the one before.
inline Products exact_float32_products(const Context& context) {
  int major = 0, minor = 0, rate = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, context.device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, context.device));
  const int capability = selected_kernels().second == "geforce" ? 86 : 10 * major + minor;
  for (const Tf32Rate& listed : kTf32Rates)
    if (listed.capability <= capability) rate = listed.times_float32;
  return rate > 3 ? Products::ThreeTf32 : Products::Fma;
}

// With ordinary instructions, a lane works as this one would on the tensor cores. Two lanes of each
// four then read the same row and two the same column, which halves the cost of wide reads from
// shared memory.
__device__ __forceinline__ int fma_lane() {
  const int lane = threadIdx.x % 32;
  return (lane & 0b11001) | (lane & 0b010) << 1 | (lane & 0b100) >> 1;
}

}  // namespace mmsparse::cuda
