#include <algorithm>

#include "common/cpu.h"
#include "pool/pool.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kRowGrain = 512;

template <class T>
void pool_row(const MaxPoolJob& job, int64_t row) {
  const int channels = job.channels;
  T* best = static_cast<T*>(job.out) + row * channels;
  int* winners = job.winners ? job.winners + row * channels : nullptr;
  std::fill_n(best, channels, T(0));
  if (winners) std::fill_n(winners, channels, -1);
  bool first = true;
  for (int k = 0; k < job.table.volume; ++k) {
    const int source = job.table.cells[row * job.table.volume + k];
    if (!in_range(source, job.sources)) continue;
    const T* values = static_cast<const T*>(job.features) + int64_t(source) * channels;
    if (winners) {
#pragma omp simd
      for (int c = 0; c < channels; ++c)
        winners[c] = first | beats(values[c], best[c]) ? source : winners[c];
    }
#pragma omp simd
    for (int c = 0; c < channels; ++c)
      best[c] = first | beats(values[c], best[c]) ? values[c] : best[c];
    first = false;
  }
}

template <class T>
void gather_row_grad(const MaxPoolGradJob& job, int64_t row) {
  const int channels = job.channels;
  T* sum = static_cast<T*>(job.grad_features) + row * channels;
  std::fill_n(sum, channels, T(0));
  for (int k = 0; k < job.transposed.volume; ++k) {
    const int output = job.transposed.cells[row * job.transposed.volume + k];
    if (!in_range(output, job.outputs)) continue;
    const int64_t at = int64_t(output) * channels;
    const auto add = [&, grad = static_cast<const T*>(job.grad) + at](auto won) {
#pragma omp simd
      for (int c = 0; c < channels; ++c) {
        const T incoming = grad[c];
        sum[c] += won(c) ? incoming : T(0);
      }
    };
    const T *features = static_cast<const T*>(job.features), *out = static_cast<const T*>(job.out);
    if (const int* winners = job.winners)
      add([=](int c) { return winners[at + c] == int(row); });
    else
      add([=](int c) { return features[row * channels + c] == out[at + c]; });
  }
}

}  // namespace

void max_pool(const Context& context, const MaxPoolJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, job.table.rows, kRowGrain, [&](int begin, int end) {
      for (int row = begin; row < end; ++row) pool_row<decltype(zero)>(job, row);
    });
  });
}

void max_pool_backward(const Context& context, const MaxPoolGradJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, job.transposed.rows, kRowGrain, [&](int begin, int end) {
      for (int row = begin; row < end; ++row) gather_row_grad<decltype(zero)>(job, row);
    });
  });
}

}  // namespace mmsparse::MMS_ISA
