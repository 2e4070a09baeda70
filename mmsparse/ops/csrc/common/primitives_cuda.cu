#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "common/cuda.cuh"
#include "common/primitives.h"

namespace mmsparse::cuda {

// Callers size their workspace with the functions below, so CUB need not check it again.
constexpr size_t kAmple = size_t(1) << 60;

int64_t scan_workspace_bytes(int count) {
  size_t bytes = 0;
  check(cub::DeviceScan::ExclusiveSum(nullptr, bytes, (const int*)nullptr, (int*)nullptr, count));
  return round_up(bytes + 1, 256);
}

void exclusive_sum(const Context& context, const int* in, int* out, int count, void* workspace) {
  size_t bytes = kAmple;
  check(cub::DeviceScan::ExclusiveSum(workspace, bytes, in, out, count, stream_of(context)));
}

int64_t sort_workspace_bytes(int count) {
  size_t bytes = 0;
  check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, (const uint32_t*)nullptr,
                                        (uint32_t*)nullptr, (const int*)nullptr, (int*)nullptr,
                                        count));
  return round_up(bytes + 1, 256);
}

void sort_pairs(const Context& context, const uint32_t* keys, const int* values,
                uint32_t* sorted_keys, int* sorted_values, int count, int bits, void* workspace) {
  size_t bytes = kAmple;
  check(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, sorted_keys, values, sorted_values,
                                        count, 0, bits, stream_of(context)));
}

}  // namespace mmsparse::cuda
