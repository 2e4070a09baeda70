#include "common/cuda.cuh"
#include "common/sort_buffers.h"
#include "site_order/site_order.h"

namespace mmsparse::cuda {
namespace {

// `order` is that of the pass before, if there was one.
__global__ void site_keys_kernel(const SiteOrderJob job, const SortPass pass, const int* order,
                                 const SortBuffers buffers) {
  const int64_t i = item_index();
  if (i >= job.rows.capacity) return;
  const int row = buffers.rows[i] = order ? order[i] : int(i);
  buffers.keys[i] = job.key_of(row, pass);
}

__global__ void ordered_sites_kernel(const SiteOrderJob job, const int* order) {
  const int64_t i = item_index();
  if (i < job.rows.capacity) job.copy_row(i, order[i]);
}

}  // namespace

int64_t site_order_workspace_bytes(int rows) {
  Carver carver;
  SortBuffers{carver, rows};
  return carver.used;
}

void sort_sites(const Context& context, const SiteOrderJob& job, void* workspace) {
  const int count = job.rows.capacity;
  Carver carver{static_cast<char*>(workspace)};
  const SortBuffers buffers(carver, count);
  for (int p = 0; p < job.pass_count; ++p) {
    const int* order = p ? buffers.sorted_rows : nullptr;
    launch_items(context, site_keys_kernel, count, job, job.passes[p], order, buffers);
    sort_pairs(context, buffers.keys, buffers.rows, buffers.sorted_keys, buffers.sorted_rows, count,
               job.passes[p].bits, buffers.sort);
  }
  launch_items(context, ordered_sites_kernel, count, job, buffers.sorted_rows);
}

}  // namespace mmsparse::cuda
