// A borrowed view of a torch tensor, and the errors that Python sees.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

#include "common/scalars.h"

namespace mmsparse {

enum class DType : uint8_t { Float16, BFloat16, Float32, Float64, Int32, Int64, UInt8, Other };

const char* name_of(DType dtype);

MMS_INLINE int size_of(DType dtype) {
  switch (dtype) {
    case DType::Float16:
    case DType::BFloat16:
      return 2;
    case DType::Float32:
    case DType::Int32:
      return 4;
    case DType::Float64:
    case DType::Int64:
      return 8;
    default:
      return 1;
  }
}

// The type that sums of `dtype` are kept in. Also what to expect of a tensor that may be float32 or
// float64.
inline DType accumulator_of(DType dtype) {
  return dtype == DType::Float64 ? DType::Float64 : DType::Float32;
}

// What to expect of a tensor that may be int32 or int64.
inline DType integer_type_of(DType dtype) {
  return dtype == DType::Int64 ? DType::Int64 : DType::Int32;
}

// Python's None arrives as a Tensor that is false and whose data is null.
struct Tensor {
  static constexpr int kMaxDims = 10;
  void* data = nullptr;
  int ndim = -1;
  int device = -1;  // the CUDA ordinal, or -1 for the CPU
  DType dtype = DType::Other;
  int64_t shape[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};  // in elements

  explicit operator bool() const { return ndim >= 0; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int64_t numel() const {
    int64_t count = ndim >= 0;
    for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
    return count;
  }
};

struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
using ValueError = std::invalid_argument;

template <class Error = ValueError, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// Limits that let kernels number the cells of a (sites, kernel offsets) table in 32 bits.
constexpr int64_t kMaxVolume = 1 << 15;
constexpr int64_t kMaxTableSize = 2'000'000'000;

// The rows of a buffer. Under CUDA graphs only the device knows how many of them are in use.
struct Rows {
  int capacity = 0;
  const int* count = nullptr;

  MMS_INLINE int live() const {
    if (!count) return capacity;
    const int stated = *count;
    return stated < 0 ? 0 : stated < capacity ? stated : capacity;
  }
};

}  // namespace mmsparse
