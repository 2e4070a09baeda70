#include <algorithm>

#include "common/cpu.h"
#include "window/window.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kRowGrain = 512;

template <class T>
void sum_window(const WindowJob& job, int64_t row) {
  const int channels = job.channels;
  const T *weight = static_cast<const T*>(job.weight), *scales = static_cast<const T*>(job.scales);
  T* sum = static_cast<T*>(job.out) + row * channels;
  if (job.bias)
    std::copy_n(static_cast<const T*>(job.bias), channels, sum);
  else
    std::fill_n(sum, channels, T(0));
  int count = 0;
  for (int k = 0; k < job.table.volume; ++k) {
    const int source = job.table.cells[row * job.table.volume + k];
    if (!in_range(source, job.sources)) continue;
    ++count;
    const T* values = static_cast<const T*>(job.features) + int64_t(source) * channels;
    if (weight) {
      const T* factors = weight + int64_t(job.weight_row(k)) * channels;
#pragma omp simd
      for (int c = 0; c < channels; ++c) sum[c] += values[c] * factors[c];
    } else {
      const T factor = scales ? scales[source] : T(1);
#pragma omp simd
      for (int c = 0; c < channels; ++c) sum[c] += values[c] * factor;
    }
  }
  if (!job.average) return;
  const T share = T(1) / T(std::max(count, 1));
  if (job.shares) static_cast<T*>(job.shares)[row] = share;
#pragma omp simd
  for (int c = 0; c < channels; ++c) sum[c] *= share;
}

template <class T>
void sum_products(const PairProductJob& job, int part, int k) {
  const int64_t channels = job.channels;
  T* sum = static_cast<T*>(job.partials) + (int64_t(part) * job.volume + k) * channels;
  std::fill_n(sum, channels, T(0));
  for (int i = job.part_start(k, part), end = job.part_start(k, part + 1); i < end; ++i) {
    const Pair pair = job.lists.pairs[i];
    if (!job.valid(pair)) continue;
    const T* source = static_cast<const T*>(job.sources) + pair.source * channels;
    const T* row = static_cast<const T*>(job.rows) + pair.row * channels;
#pragma omp simd
    for (int c = 0; c < channels; ++c) sum[c] += source[c] * row[c];
  }
}

}  // namespace

void window_sums(const Context& context, const WindowJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, job.table.rows, kRowGrain, [&](int begin, int end) {
      for (int row = begin; row < end; ++row) sum_window<decltype(zero)>(job, row);
    });
  });
}

// A part's offsets follow one another, since they read much the same rows.
void pair_products(const Context& context, const PairProductJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, int64_t(job.parts) * job.volume, 1, [&](int64_t i, int64_t) {
      sum_products<decltype(zero)>(job, int(i / job.volume), int(i % job.volume));
    });
  });
}

}  // namespace mmsparse::MMS_ISA
