#include <algorithm>
#include <numeric>

#include "segment/segment.h"

namespace mmsparse::cpu {

int64_t segment_workspace_bytes(const Grouping& job) { return (job.count + 1) * sizeof(int); }

// A counting sort.
void group_segments(const Context&, const Grouping& shared_job, void* workspace) {
  const Grouping job = shared_job;  // a copy cannot alias the output
  int* next = static_cast<int*>(workspace);
  std::fill_n(job.starts, job.count + 2, 0);
  for (int member = 0; member < job.members; ++member) ++job.starts[job.segment_of(member) + 1];
  std::partial_sum(job.starts, job.starts + job.count + 2, job.starts);
  std::copy_n(job.starts, job.count + 1, next);
  for (int member = 0; member < job.members; ++member)
    job.order[next[job.segment_of(member)]++] = member;
}

}  // namespace mmsparse::cpu
