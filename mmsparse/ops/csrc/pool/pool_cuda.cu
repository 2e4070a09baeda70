// A thread takes V channels of one row.
#include "maps/table_walk.cuh"
#include "pool/pool.h"

namespace mmsparse::cuda {
namespace {

constexpr int kAtOnce = 4;
constexpr int kGradsAtOnce = 2;  // each brings a second pack, which says who won

template <class Sum>
__device__ __forceinline__ Sum larger(Sum value, Sum best) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Sum, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(value));
    return best;
  }
#endif
  return beats(value, best) ? value : best;
}

template <class T, int V, bool kWinners>
__global__ void __launch_bounds__(kBlock) max_pool_kernel(const MaxPoolJob job) {
  using Sum = Accumulator<T>;
  const Spot<V> spot(job.channels);
  if (!spot.within(job.table.rows)) return;
  const Column<T, V> features(job.features, spot);
  Pending<T, V> pending[kAtOnce];
  Sum best[V] = {};
  Pack<int, V> winners;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) winners[v] = -1;
  bool first = true;
  for_each_source<kAtOnce>(
      job.table, spot.row, job.sources, [&](int i, int source) { pending[i] = features[source]; },
      [&](int i, int, int source) {
        const auto values = pending[i].get();
        if (i == 0 && first) {
          first = false;
          MMS_UNROLL
          for (int v = 0; v < V; ++v) best[v] = Sum(values[v]), winners[v] = source;
          return;
        }
        MMS_UNROLL
        for (int v = 0; v < V; ++v) {
          if (kWinners && beats(Sum(values[v]), best[v])) winners[v] = source;
          best[v] = larger(Sum(values[v]), best[v]);
        }
      });
  Pack<T, V> result;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(best[v]);
  store_pack(static_cast<T*>(job.out) + spot.element(), result);
  if (kWinners) store_pack(job.winners + spot.element(), winners);
}

template <class T, int V, bool kWinners>
__global__ void __launch_bounds__(kBlock) max_pool_grad_kernel(const MaxPoolGradJob job) {
  using Sum = Accumulator<T>;
  using Mark = std::conditional_t<kWinners, int, T>;  // an output's winner, or else its value
  const Spot<V> spot(job.channels);
  if (!spot.within(job.transposed.rows)) return;
  const Column<T, V> grad(job.grad, spot);
  const Column<Mark, V> marks(kWinners ? job.winners : job.out, spot);
  Pending<T, V> own = {}, pending_grads[kGradsAtOnce];
  Pending<Mark, V> pending_marks[kGradsAtOnce];
  if (!kWinners) own = Column<T, V>(job.features, spot)[spot.row];
  Sum sums[V] = {};
  for_each_source<kGradsAtOnce>(
      job.transposed, spot.row, job.outputs,
      [&](int i, int output) { pending_grads[i] = grad[output], pending_marks[i] = marks[output]; },
      [&](int i, int, int) {
        const auto grads = pending_grads[i].get(), features = own.get();
        const auto mark = pending_marks[i].get();
        MMS_UNROLL
        for (int v = 0; v < V; ++v) {
          const bool won =
              kWinners ? int(mark[v]) == int(spot.row) : Sum(features[v]) == Sum(mark[v]);
          const Sum incoming = Sum(grads[v]);
          sums[v] += won ? incoming : Sum(0);
        }
      });
  Pack<T, V> result;
  MMS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = T(sums[v]);
  store_pack(static_cast<T*>(job.grad_features) + spot.element(), result);
}

}  // namespace

void max_pool(const Context& context, const MaxPoolJob& job) {
  const auto launch = [&](auto zero, auto width) {
    using T = decltype(zero);
    const auto kernel =
        job.winners ? max_pool_kernel<T, width(), true> : max_pool_kernel<T, width(), false>;
    launch_rows(context, kernel, job.table.rows, width(), job);
  };
  dispatch_packs(job.dtype, job.channels, {job.features, job.out, job.winners}, launch);
}

void max_pool_backward(const Context& context, const MaxPoolGradJob& job) {
  const auto launch = [&](auto zero, auto width) {
    using T = decltype(zero);
    // The winners of no outputs are null, so they cannot tell the mode.
    const auto kernel = job.features ? max_pool_grad_kernel<T, width(), false>
                                     : max_pool_grad_kernel<T, width(), true>;
    launch_rows(context, kernel, job.transposed.rows, width(), job);
  };
  dispatch_packs(job.dtype, job.channels,
                 {job.features, job.out, job.grad, job.winners, job.grad_features}, launch);
}

}  // namespace mmsparse::cuda
