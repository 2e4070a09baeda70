// Each offset's pairs are cut into runs. A thread sums one run into a partial result, and the
// partials are added in order. The runs depend on the pairs alone, not on the thread count.
#include <algorithm>

#include "common/carver.h"
#include "conv/conv.h"
#include "conv/micro_kernel.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kChunkPairs = 96;  // gathered at a time; one panel of them fits the L1 cache
constexpr int kLeastRunPairs = 16 * kChunkPairs;
constexpr int kRunsWanted = 64;

// As many rows as the accumulators, and their pointers, have registers for.
constexpr int tile_rows(int vectors) { return vectors == kMaxPanelVectors ? 6 : 8; }

// Channels are cut into equal panels, each a few vectors wide.
template <class T>
struct Panels {
  int count, vectors;

  explicit Panels(int channels) {
    const int total = int(ceil_div(channels, Simd<T>::kLanes));
    count = int(ceil_div(total, kMaxPanelVectors));
    vectors = int(ceil_div(total, count));
  }
  int width() const { return vectors * Simd<T>::kLanes; }
  int padded_channels() const { return count * width(); }
};

template <class T>
struct WeightGradient {
  const WeightGradJob& job;
  const int inputs = job.result.inputs, outputs = job.result.outputs, volume = job.result.volume;
  const Panels<T> panels{inputs};
  const int padded = panels.padded_channels();
  // A power of two would alias in the cache.
  const int grad_pitch = int(round_up(outputs, 32)) + 16;
  const int64_t partial_size = int64_t(outputs) * padded;
  const int64_t gathered_size = int64_t(kChunkPairs) * (padded + grad_pitch);
  int run_pairs, runs = 0;
  int* first_runs;  // (volume + 1,)
  T *partials, *gathered;

  WeightGradient(const Context& context, const WeightGradJob& job, Carver& carver) : job(job) {
    int64_t total = 0;
    for (int k = 0; k < volume; ++k) total += job.lists.count(k);
    run_pairs = int(std::clamp<int64_t>(total / kRunsWanted, kLeastRunPairs, 1 << 30));
    first_runs = carver.take<int>(volume + 1);
    for (int k = 0; k <= volume; ++k) {
      if (first_runs) first_runs[k] = runs;
      if (k < volume) runs += int(ceil_div(job.lists.count(k), run_pairs));
    }
    partials = carver.take<T>(runs * partial_size);
    gathered = carver.take<T>(context.threads * gathered_size);
  }

  // Packs features as (panels, pairs, panel width) and gradients as (pairs, grad_pitch).
  int gather(const Pair* pairs, int count, int available, T* features, T* grads) const {
    const auto rows_of = [&](Pair pair, const T*& feature, const T*& grad) {
      if (job.swapped) std::swap(pair.source, pair.row);
      if (!in_range(pair.source, job.features.rows) || !in_range(pair.row, job.grad.rows))
        return false;
      feature = static_cast<const T*>(job.features.data) + int64_t(pair.source) * inputs;
      grad = static_cast<const T*>(job.grad.data) + int64_t(pair.row) * outputs;
      return true;
    };
    const int width = panels.width();
    int kept = 0;
    for (int p = 0; p < count; ++p) {
      const T *feature, *grad;
      if (p + 6 < available && rows_of(pairs[p + 6], feature, grad)) {
        prefetch_row(feature, inputs);
        prefetch_row(grad, outputs);
      }
      if (!rows_of(pairs[p], feature, grad)) continue;
      for (int panel = 0; panel * width < inputs; ++panel)
        copy(feature + panel * width, std::min(width, inputs - panel * width),
             features + (panel * kChunkPairs + kept) * width);
      copy(grad, outputs, grads + kept++ * grad_pitch);
    }
    return kept;
  }

  static MMS_INLINE void copy(const T* from, int count, T* to) {
    using S = Simd<T>;
    int i = 0;
    for (; i + S::kLanes <= count; i += S::kLanes) {
      S::store(to + i, S::load(from + i));
      asm("");  // keeps these short copies from becoming calls to memcpy
    }
    for (; i < count; ++i) to[i] = from[i];
  }

  template <int V>
  void multiply(const T* features, const T* grads, int pairs, T* partial) const {
    constexpr int R = tile_rows(V), kWidth = V * Simd<T>::kLanes;
    const int64_t pitch = grad_pitch;
    for (int panel = 0; panel < panels.count; ++panel)
      for (int first = 0; first < outputs; first += R)
        with_constant<R>(std::min(R, outputs - first), [&](auto rows) {
          const T* column = grads + first;
          multiply_tile<rows(), V>(
              [&](int r, int64_t p) { return column[p * pitch + r]; },
              features + panel * kChunkPairs * kWidth, kWidth, pairs,
              [&](int r) { return partial + int64_t(first + r) * padded + panel * kWidth; });
        });
  }

  void sum_run(int run, T* features) const {
    const int k = int(std::upper_bound(first_runs, first_runs + volume + 1, run) - first_runs) - 1;
    const int begin = (run - first_runs[k]) * run_pairs;
    const int count = std::min(run_pairs, job.lists.count(k) - begin);
    const Pair* pairs = job.lists.pairs + job.lists.start(k) + begin;
    T *partial = partials + run * partial_size, *grads = features + int64_t(kChunkPairs) * padded;
    std::fill_n(partial, partial_size, T(0));
    std::fill(features, grads, T(0));
    for (int done = 0; done < count; done += kChunkPairs) {
      const int kept =
          gather(pairs + done, std::min(kChunkPairs, count - done), count - done, features, grads);
      with_constant<kMaxPanelVectors>(panels.vectors, [&](auto vectors) {
        multiply<vectors()>(features, grads, kept, partial);
      });
    }
  }

  template <class Stored>
  void add_partials(int output) const {
    for (int k = 0; k < volume; ++k) {
      Stored* to = static_cast<Stored*>(job.result.data) + (int64_t(output) * volume + k) * inputs;
      std::fill_n(to, inputs, Stored(0));
      for (int run = first_runs[k]; run < first_runs[k + 1]; ++run) {
        const T* from = partials + run * partial_size + int64_t(output) * padded;
        for (int i = 0; i < inputs; ++i) to[i] += Stored(from[i]);
      }
    }
  }

  void run(const Context& context) const {
    parallel_for(context, runs, 1, [&](int run, int) {
      sum_run(run, gathered + thread_index(context) * gathered_size);
    });
    parallel_for(context, outputs, 8, [&](int begin, int end) {
      dispatch_cpu_floating(job.result.dtype, [&](auto stored) {
        for (int output = begin; output < end; ++output) add_partials<decltype(stored)>(output);
      });
    });
  }
};

}  // namespace

int64_t weight_grad_workspace_bytes(const Context& context, const WeightGradJob& job) {
  Carver carver;
  dispatch_cpu_floating(job.dtype,
                        [&](auto zero) { WeightGradient<decltype(zero)>(context, job, carver); });
  return carver.used;
}

void weight_grad(const Context& context, const WeightGradJob& job, char* workspace) {
  Carver carver{workspace};
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    WeightGradient<decltype(zero)>(context, job, carver).run(context);
  });
}

}  // namespace mmsparse::MMS_ISA
