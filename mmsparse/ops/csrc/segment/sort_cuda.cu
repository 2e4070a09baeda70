#include "common/cuda.cuh"
#include "common/primitives.h"
#include "segment/segment.h"

namespace mmsparse::cuda {
namespace {

__global__ void keys_kernel(const Grouping job, uint32_t* keys, int* identity) {
  const int member = item_index();
  if (member < job.members) keys[member] = job.segment_of(member), identity[member] = member;
}

__global__ void starts_kernel(const Grouping job, const uint32_t* sorted_keys) {
  const int segment = item_index();
  if (segment > job.count + 1) return;
  int low = 0;
  for (int high = job.members; low < high;) {
    const int middle = low + (high - low) / 2;
    if (sorted_keys[middle] < uint32_t(segment))
      low = middle + 1;
    else
      high = middle;
  }
  job.starts[segment] = low;
}

// The keys, the sorted keys and the identity each take this many words of the workspace.
int64_t padded_members(const Grouping& job) { return round_up(job.members, 64); }

}  // namespace

int64_t segment_workspace_bytes(const Grouping& job) {
  return 12 * padded_members(job) + sort_workspace_bytes(job.members);
}

void group_segments(const Context& context, const Grouping& job, void* workspace) {
  const int64_t words = padded_members(job);
  uint32_t *keys = static_cast<uint32_t*>(workspace), *sorted_keys = keys + words;
  int* identity = reinterpret_cast<int*>(sorted_keys + words);
  launch_items(context, keys_kernel, job.members, job, keys, identity);
  if (job.members)
    sort_pairs(context, keys, identity, sorted_keys, job.order, job.members,
               32 - __builtin_clz(job.count | 1), identity + words);
  launch_items(context, starts_kernel, job.count + 2, job, sorted_keys);
}

}  // namespace mmsparse::cuda
