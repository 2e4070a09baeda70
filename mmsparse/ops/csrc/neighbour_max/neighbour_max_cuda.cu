#include "common/cuda.cuh"
#include "neighbour_max/neighbour_max.h"

namespace mmsparse::cuda {
namespace {

template <class T>
__global__ void neighbour_max_kernel(const NeighbourMaxJob job) {
  const int64_t query = item_index() / job.channels;
  if (query < job.queries) job.pool<T>(query, int(item_index() % job.channels));
}

}  // namespace

void neighbour_max(const Context& context, const NeighbourMaxJob& job) {
  dispatch_floating(job.dtype, [&](auto zero) {
    launch_items(context, neighbour_max_kernel<decltype(zero)>, int64_t(job.queries) * job.channels,
                 job);
  });
}

}  // namespace mmsparse::cuda
