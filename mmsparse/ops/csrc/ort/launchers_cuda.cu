#include "common/cuda.cuh"
#include "common/sort_buffers.h"
#include "ort/launchers.h"

namespace mmsparse::cuda {
namespace {

__global__ void scan_kernel(const LargestJob job) {
  if (item_index() < job.rows) job.scan(item_index());
}

__global__ void value_keys_kernel(const LargestJob job, uint32_t* keys, int* items) {
  const int64_t item = item_index();
  if (item >= job.rows * job.length) return;
  keys[item] = job.key(item);
  items[item] = int(item);
}

__global__ void row_keys_kernel(const LargestJob job, const int* items, uint32_t* keys) {
  const int64_t item = item_index();
  if (item < job.rows * job.length) keys[item] = items[item] / job.length;
}

__global__ void places_kernel(const LargestJob job, const int* items) {
  const int64_t item = item_index();
  if (item < job.rows * job.count)
    job.places[item] = items[item / job.count * job.length + item % job.count] % job.length;
}

__global__ void angles_kernel(const float* y, const float* x, float* out, int64_t count) {
  const int64_t i = item_index();
  if (i < count) out[i] = atan2f(y[i], x[i]);
}

}  // namespace

int64_t largest_workspace_bytes(const LargestJob& job) {
  if (job.scans()) return 0;
  Carver carver;
  const SortBuffers space(carver, job.rows * job.length);
  return carver.used;
}

// Two stable sorts of all rows together: by value, and then by row.
void find_largest(const Context& context, const LargestJob& job, char* workspace) {
  if (job.scans()) return launch_items(context, scan_kernel, job.rows, job);
  const int total = job.rows * job.length;
  Carver carver{workspace};
  SortBuffers space(carver, total);
  const auto sort = [&](int bits) {
    sort_pairs(context, space.keys, space.rows, space.sorted_keys, space.sorted_rows, total, bits,
               space.sort);
    std::swap(space.rows, space.sorted_rows);
  };
  launch_items(context, value_keys_kernel, total, job, space.keys, space.rows);
  sort(32);
  if (job.rows > 1) {
    launch_items(context, row_keys_kernel, total, job, space.rows, space.keys);
    sort(32 - __builtin_clz(job.rows - 1));
  }
  launch_items(context, places_kernel, job.rows * job.count, job, space.rows);
}

void find_angles(const Context& context, const float* y, const float* x, float* out,
                 int64_t count) {
  launch_items(context, angles_kernel, count, y, x, out, count);
}

void fill_zeros(const Context& context, void* data, int64_t bytes) {
  fill_bytes(context, data, 0, bytes);
}

void copy_bytes(const Context& context, void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(context)));
}

}  // namespace mmsparse::cuda
