// CPU vectors of a chosen length.
#pragma once

#include "common/simd.h"

namespace mmsparse::MMS_ISA {

template <class T, int kLanes>
struct VectorType {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T, int kLanes>
using VectorOf = typename VectorType<T, kLanes>::Type;

}  // namespace mmsparse::MMS_ISA
