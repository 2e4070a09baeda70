// A thread takes V channels of one row.
#include "pool/pool.h"
#include "window/gather.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kAtOnce = 4,
              kGradsAtOnce = 2;  // sources in flight; a gradient's are two tensors each

template <class T, int V, bool kWinners>
__global__ void __launch_bounds__(kBlock) max_pool_kernel(const MaxPoolJob job) {
  using Sum = Accumulator<T>;
  const int64_t own = item_index() * V, row = own / job.channels;
  if (row >= job.table.rows) return;
  const T* features = static_cast<const T*>(job.features) + (own - row * job.channels);
  Sum best[V] = {};
  Pack<int, V> winners;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) winners[v] = -1;
  Pack<T, V> values[kAtOnce];
  bool first = true;
  for_each_source<kAtOnce>(
      job.table, row, job.sources,
      [&](int i, int source) {
        values[i] = load_pack<V>(features + int64_t(source) * job.channels);
      },
      [&](int i, int, int source) {
        MMS_UNROLL
        for (int v = 0; v < V; ++v) {
          const bool wins = first | beats(Sum(values[i][v]), best[v]);
          best[v] = wins ? Sum(values[i][v]) : best[v];
          if (kWinners) winners[v] = wins ? source : winners[v];
        }
        first = false;
      });
  Pack<T, V> result;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(best[v]);
  store_pack(static_cast<T*>(job.out) + own, result);
  if (kWinners) store_pack(job.winners + own, winners);
}

template <class T, int V, bool kWinners>
__global__ void __launch_bounds__(kBlock) max_pool_grad_kernel(const MaxPoolGradJob job) {
  using Sum = Accumulator<T>;
  const int64_t own = item_index() * V, row = own / job.channels;
  if (row >= job.transposed.rows) return;
  Pack<T, V> features = {}, grads[kGradsAtOnce], best[kGradsAtOnce], result;
  Pack<int, V> winners[kGradsAtOnce];
  if (!kWinners) features = load_pack<V>(static_cast<const T*>(job.features) + own);
  Sum sums[V] = {};
  for_each_source<kGradsAtOnce>(
      job.transposed, row, job.outputs,
      [&](int i, int output) {
        const int64_t at = own + (output - row) * job.channels;
        grads[i] = load_pack<V>(static_cast<const T*>(job.grad) + at);
        if (kWinners)
          winners[i] = load_pack<V>(job.winners + at);
        else
          best[i] = load_pack<V>(static_cast<const T*>(job.out) + at);
      },
      [&](int i, int, int) {
        MMS_UNROLL
        for (int v = 0; v < V; ++v)
          if (kWinners ? winners[i][v] == int(row) : Sum(features[v]) == Sum(best[i][v]))
            sums[v] += Sum(grads[i][v]);
      });
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(sums[v]);
  store_pack(static_cast<T*>(job.grad_features) + own, result);
}

}  // namespace

void max_pool(const Context& context, const MaxPoolJob& job) {
  dispatch_packs(
      job.dtype, job.channels, {job.features, job.out, job.winners}, [&](auto zero, auto width) {
        using T = decltype(zero);
        launch_items(
            context,
            job.winners ? max_pool_kernel<T, width(), true> : max_pool_kernel<T, width(), false>,
            int64_t(job.table.rows) * job.channels / width(), job);
      });
}

void max_pool_backward(const Context& context, const MaxPoolGradJob& job) {
  dispatch_packs(job.dtype, job.channels,
                 {job.features, job.out, job.grad, job.winners, job.grad_features},
                 [&](auto zero, auto width) {
                   using T = decltype(zero);
                   // The winners of no outputs are null, so they cannot tell the mode.
                   launch_items(context,
                                job.features ? max_pool_grad_kernel<T, width(), false>
                                             : max_pool_grad_kernel<T, width(), true>,
                                int64_t(job.transposed.rows) * job.channels / width(), job);
                 });
}

}  // namespace mmsparse::cuda
