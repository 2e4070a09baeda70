// Vectors of the instruction set that a *_simd.cpp file is being compiled for.
#pragma once

#include <cstring>

#include "common/cpu.h"

namespace mmsparse::MMS_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

// A vector fills a register, unless another length is asked for.
template <class T, int kLength = kVectorBytes / sizeof(T)>
struct Simd {
  typedef T Vector __attribute__((vector_size(kLength * sizeof(T))));
  static constexpr int kLanes = kLength;

  static MMS_INLINE Vector load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  static MMS_INLINE void store(T* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }
};

}  // namespace mmsparse::MMS_ISA
