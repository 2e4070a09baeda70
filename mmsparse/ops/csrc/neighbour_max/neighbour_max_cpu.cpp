#include "common/cpu.h"
#include "neighbour_max/neighbour_max.h"

namespace mmsparse::cpu {

void neighbour_max(const Context& context, const NeighbourMaxJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, job.queries, 256, [&](int64_t begin, int64_t end) {
      for (int64_t query = begin; query < end; ++query)
        for (int channel = 0; channel < job.channels; ++channel)
          job.pool<decltype(zero)>(query, channel);
    });
  });
}

}  // namespace mmsparse::cpu
