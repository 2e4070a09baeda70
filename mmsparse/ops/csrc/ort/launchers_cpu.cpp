#include <algorithm>
#include <cmath>

#include "common/cpu.h"
#include "ort/launchers.h"

namespace mmsparse::cpu {

int64_t largest_workspace_bytes(const LargestJob& job) {
  return job.scans() ? 0 : int64_t(job.rows) * job.length * sizeof(uint64_t);
}

void find_largest(const Context& context, const LargestJob& job, char* workspace) {
  if (job.scans())
    return parallel_for(context, job.rows, 4096, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) job.scan(row);
    });
  parallel_for(context, job.rows, 1, [&](int64_t row, int64_t) {
    uint64_t* items = reinterpret_cast<uint64_t*>(workspace) + row * job.length;
    for (int i = 0; i < job.length; ++i)
      items[i] = uint64_t(job.key(row * job.length + i)) << 32 | uint32_t(i);
    std::partial_sort(items, items + job.count, items + job.length);
    for (int i = 0; i < job.count; ++i) job.places[row * job.count + i] = uint32_t(items[i]);
  });
}

void find_angles(const Context&, const float* y, const float* x, float* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = std::atan2(y[i], x[i]);
}

}  // namespace mmsparse::cpu
