// A thread takes V channels of one row.
#include "common/cuda.cuh"
#include "pool/pool.h"

namespace mmsparse::cuda {
namespace {

template <class T, int V>
__global__ void max_pool_kernel(const MaxPoolJob job) {
  using Sum = Accumulator<T>;
  const int64_t own = item_index() * V, row = own / job.channels;
  if (row >= job.table.rows) return;
  const T* features = static_cast<const T*>(job.features) + (own - row * job.channels);
  Pack<T, V> best = {};
  Pack<int, V> winners;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) winners[v] = -1;
  for (int k = 0; k < job.table.volume; ++k) {
    const int source = job.table.cells[row * job.table.volume + k];
    if (!in_range(source, job.sources)) continue;
    const auto values = load_pack<V>(features + int64_t(source) * job.channels);
    MMS_UNROLL
    for (int v = 0; v < V; ++v)
      if (winners[v] < 0 || beats(Sum(values[v]), Sum(best[v])))
        best[v] = values[v], winners[v] = source;
  }
  store_pack(static_cast<T*>(job.out) + own, best);
  if (job.winners) store_pack(job.winners + own, winners);
}

template <class T, int V>
__global__ void max_pool_grad_kernel(const MaxPoolGradJob job) {
  using Sum = Accumulator<T>;
  const int64_t own = item_index() * V, row = own / job.channels;
  if (row >= job.transposed.rows) return;
  Pack<T, V> features = {}, best = {}, result;
  Pack<int, V> winners = {};
  if (job.features) features = load_pack<V>(static_cast<const T*>(job.features) + own);
  Sum sums[V] = {};
  for (int k = 0; k < job.transposed.volume; ++k) {
    const int output = job.transposed.cells[row * job.transposed.volume + k];
    if (!in_range(output, job.outputs)) continue;
    const int64_t at = own + (output - row) * job.channels;
    const auto grad = load_pack<V>(static_cast<const T*>(job.grad) + at);
    if (job.winners)
      winners = load_pack<V>(job.winners + at);
    else
      best = load_pack<V>(static_cast<const T*>(job.out) + at);
    MMS_UNROLL
    for (int v = 0; v < V; ++v)
      if (job.winners ? winners[v] == row : Sum(features[v]) == Sum(best[v]))
        sums[v] += Sum(grad[v]);
  }
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(sums[v]);
  store_pack(static_cast<T*>(job.grad_features) + own, result);
}

}  // namespace

void max_pool(const Context& context, const MaxPoolJob& job) {
  dispatch_packs(job.dtype, job.channels, {job.features, job.out, job.winners},
                 [&](auto zero, auto width) {
                   launch_items(context, max_pool_kernel<decltype(zero), width()>,
                                int64_t(job.table.rows) * job.channels / width(), job);
                 });
}

void max_pool_backward(const Context& context, const MaxPoolGradJob& job) {
  dispatch_packs(job.dtype, job.channels,
                 {job.features, job.out, job.grad, job.winners, job.grad_features},
                 [&](auto zero, auto width) {
                   launch_items(context, max_pool_grad_kernel<decltype(zero), width()>,
                                int64_t(job.transposed.rows) * job.channels / width(), job);
                 });
}

}  // namespace mmsparse::cuda
