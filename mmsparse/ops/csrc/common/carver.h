#pragma once

#include "common/tensor.h"

namespace mmsparse {

// Hands out aligned parts of a workspace. Without one, it only adds up their sizes.
struct Carver {
  char* workspace = nullptr;
  int64_t used = 0;

  template <class T = char>
  T* take(int64_t count) {
    T* part = workspace ? reinterpret_cast<T*>(workspace + used) : nullptr;
    used += round_up(count * sizeof(T), 256);
    return part;
  }
};

}  // namespace mmsparse
