#include "attention/stratified.h"
#include "common/cuda.cuh"

namespace mmsparse::cuda {
namespace {

__global__ void cells_kernel(const WindowCellJob job) {
  if (item_index() < job.items()) job.visit(int(item_index()));
}

// A warp takes a query, and its lanes the candidates.
template <bool kList>
__global__ void pairs_kernel(const StratifiedJob job) {
  const int query = int(item_index() / 32), lane = threadIdx.x % 32;
  if (query >= job.count) return;
  const StratifiedJob::Candidates all = job.candidates(query);
  const int skipped = kList ? 0 : job.hopeless(all) ? all.total : all.small;
  int64_t next = kList ? job.offsets[query] : skipped;
  for (int64_t first = skipped; first < all.total; first += 32) {
    const int key = first + lane < all.total ? job.key(all, int(first + lane)) : -1;
    const unsigned found = __ballot_sync(kAllLanes, key >= 0);
    if (kList && key >= 0) job.write(next + __popc(found & ((1u << lane) - 1)), query, key);
    next += __popc(found);
  }
  if (!kList && lane == 0) job.counts[query] = next;
}

}  // namespace

void stratified_cells(const Context& context, const WindowCellJob& job) {
  launch_items(context, cells_kernel, job.items(), job);
}

void stratified_pairs(const Context& context, const StratifiedJob& job, bool list) {
  launch_items(context, list ? pairs_kernel<true> : pairs_kernel<false>, 32 * int64_t(job.count),
               job);
}

}  // namespace mmsparse::cuda
