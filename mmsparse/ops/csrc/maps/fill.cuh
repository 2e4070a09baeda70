#pragma once

#include "common/cuda.cuh"

namespace mmsparse::cuda {

static __global__ void fill_empty_kernel(int* words, int64_t count) {
  const int64_t first = item_index() * 4;
  if (first + 4 <= count && uintptr_t(words) % 16 == 0)
    return store_pack(words + first, Pack<int, 4>{{-1, -1, -1, -1}});
  for (int64_t word = first; word < min(count, first + 4); ++word) words[word] = -1;
}

// Sets every bit. A memset would do, but each makes a CUDA graph slower to launch.
inline void fill_empty(const Context& context, void* data, int64_t bytes) {
  launch_items(context, fill_empty_kernel, ceil_div(bytes, 16), static_cast<int*>(data), bytes / 4);
}

}  // namespace mmsparse::cuda
