// A thread takes a block of output rows. For each offset it lists the block's pairs and feeds
// them to the micro-kernel through row pointers, so no work is wasted and nothing is copied.
#include <algorithm>

#include "common/carver.h"
#include "conv/conv.h"
#include "conv/micro_kernel.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kMaxBlockRows = 768;
constexpr size_t kCachedWeightBytes = 512 << 10;
constexpr int kBlockBytes = 384 << 10;  // of sums; they should stay in the L2 cache

template <class T>
struct Convolution {
  const ConvJob& job;
  const int inputs = job.features.channels, outputs = job.out.channels, volume = job.table.volume;
  const Panels<T> panels{outputs};
  const int padded = panels.padded_channels();
  int block_rows;
  T* weight;  // (volume, panels, inputs, panel width)
  T *scale, *shift, *sums;

  Convolution(const Context& context, const ConvJob& job, Carver& carver) : job(job) {
    const int fitting = std::clamp<int>(kBlockBytes / (padded * sizeof(T)), 48, kMaxBlockRows);
    const int64_t rounds = ceil_div(job.table.rows, int64_t(fitting) * context.threads);
    block_rows = std::max<int>(48, ceil_div(job.table.rows, rounds * context.threads));
    weight = carver.take<T>(int64_t(volume) * inputs * padded);
    scale = carver.take<T>(outputs);
    shift = carver.take<T>(outputs);
    sums = carver.take<T>(int64_t(context.threads) * block_rows * padded);
  }

  template <class Stored>
  void pack_panel(int k, int panel) const {
    const int width = panels.width(), first = panel * width;
    const int used = std::clamp(outputs - first, 0, width);
    const int64_t row_stride = int64_t(volume) * job.weight.inputs;
    const bool plain = job.use == WeightUse::Plain;
    const int64_t input_step = plain ? 1 : row_stride, output_step = plain ? row_stride : 1;
    const Stored* from = static_cast<const Stored*>(job.weight.data) +
                         (job.use == WeightUse::Mirrored ? volume - 1 - k : k) * job.weight.inputs;
    T* to = weight + (int64_t(k) * panels.count + panel) * inputs * width;
    for (int begin = 0; begin < inputs; begin += 16) {
      const int end = std::min(inputs, begin + 16);
      for (int o = 0; o < used; ++o)
        for (int i = begin; i < end; ++i)
          to[i * width + o] = T(from[(first + o) * output_step + i * input_step]);
      for (int i = begin; i < end; ++i)
        std::fill(to + i * width + used, to + (i + 1) * width, T(0));
    }
  }

  // Each tile prefetches the next one's features and its own sums. `next_panel`, where weights
  // outgrow the cache, is pulled in meanwhile, a slice with each tile.
  template <int V>
  void multiply(const T* const* sources, T* const* targets, int pairs, const T* panel, int column,
                const T* next_panel) const {
    constexpr int R = tile_rows(V), kSlices = V * kVectorBytes / 64;
    for (int64_t first = 0; first < pairs; first += R) {
      if (column == 0)
        for (int64_t p = first + R; p < pairs && p < first + 2 * R; ++p)
          prefetch_row(sources[p], inputs);
      with_constant<R>(std::min<int64_t>(R, pairs - first), [&](auto rows) {
        const T* from[rows()];
        for (int r = 0; r < rows(); ++r) {
          from[r] = sources[first + r];
          prefetch_row(targets[first + r] + column, V * Simd<T>::kLanes);
        }
        const auto left = [&](int r, int64_t i) { return from[r][i]; };
        const auto out = [&](int r) { return targets[first + r] + column; };
        if (rows() < R || !next_panel || first / R >= kSlices)
          return multiply_tile<rows(), V>(left, panel, inputs, out, [](int64_t) {});
        const char* slice = reinterpret_cast<const char*>(next_panel) + first / R * inputs * 64;
        if constexpr (rows() == R)
          multiply_tile<R, V>(left, panel, inputs, out,
                              [&](int64_t i) { __builtin_prefetch(slice + i * 64, 0, 2); });
      });
    }
  }

  void add_offset(int k, int begin, const uint16_t* rows, int pairs, T* block) const {
    const T* sources[kMaxBlockRows];
    T* targets[kMaxBlockRows];
    for (int p = 0; p < pairs; ++p) {
      const int64_t source = job.table.cells[(begin + rows[p]) * volume + k];
      sources[p] = static_cast<const T*>(job.features.data) + source * inputs;
      targets[p] = block + int64_t(rows[p]) * padded;
    }
    const int64_t panel_size = int64_t(inputs) * panels.width();
    const int64_t weight_size = panel_size * panels.count * volume;
    for (int p = 0; p < panels.count; ++p) {
      const int64_t at = (int64_t(k) * panels.count + p) * panel_size;
      const bool cached = weight_size * sizeof(T) < kCachedWeightBytes;
      const T* next_panel = cached ? nullptr : weight + (at + panel_size) % weight_size;
      with_constant<kMaxPanelVectors>(panels.vectors, [&](auto vectors) {
        multiply<vectors()>(sources, targets, pairs, weight + at, p * panels.width(), next_panel);
      });
    }
  }

  void run_block(int begin, int end, T* block) const {
    std::fill_n(block, int64_t(end - begin) * padded, T(0));
    for (int first = 0; first < volume; first += 32) {
      const int offsets = std::min(32, volume - first), sources = job.features.rows;
      uint16_t rows[32][kMaxBlockRows + 32];  // padded, so that lists fall in other cache sets
      int pairs[32] = {};
      for (int row = begin; row < end; ++row) {
        const int* cells = job.table.cells + (row * volume + first);
        uint32_t present = 0;
#pragma omp simd reduction(| : present)
        for (int k = 0; k < offsets; ++k) present |= uint32_t(in_range(cells[k], sources)) << k;
        for (; present; present &= present - 1) {
          const int k = __builtin_ctz(present);
          rows[k][pairs[k]++] = uint16_t(row - begin);
        }
      }
      for (int k = 0; k < offsets; ++k) add_offset(first + k, begin, rows[k], pairs[k], block);
    }
    for (int row = begin; row < end; ++row) finish_row(block + int64_t(row - begin) * padded, row);
  }

  void finish_row(const T* __restrict sum, int64_t row) const {
    T* __restrict out = static_cast<T*>(job.out.data) + row * outputs;
    const T* residual =
        job.residual ? static_cast<const T*>(job.residual) + row * outputs : nullptr;
    const T floor = job.relu ? T(0) : -T(INFINITY);
    const T *scale = this->scale, *shift = this->shift;
    const auto write = [=, outputs = outputs](auto added) {
#pragma omp simd
      for (int c = 0; c < outputs; ++c) {
        const T value = sum[c] * scale[c] + shift[c] + added(c);
        out[c] = value < floor ? floor : value;
      }
    };
    residual ? write([=](int c) { return residual[c]; }) : write([](int) { return T(0); });
  }

  void run(const Context& context) const {
    for (int c = 0; c < outputs; ++c)
      job.affine.fold([&](auto& vector, T otherwise) { return read_channel(vector, c, otherwise); },
                      scale[c], shift[c]);
    const int grain = int(ceil_div(16384, inputs * panels.width()));
    parallel_for(context, volume * panels.count, grain, [&](int begin, int end) {
      dispatch_cpu_floating(job.weight.dtype, [&](auto stored) {
        for (int i = begin; i < end; ++i)
          pack_panel<decltype(stored)>(i / panels.count, i % panels.count);
      });
    });
    parallel_for(context, job.rows.live(), block_rows, [&](int begin, int end) {
      run_block(begin, end, sums + int64_t(thread_index(context)) * block_rows * padded);
    });
  }
};

}  // namespace

int64_t conv_workspace_bytes(const Context& context, const ConvJob& job) {
  Carver carver;
  dispatch_cpu_floating(job.dtype,
                        [&](auto zero) { Convolution<decltype(zero)>(context, job, carver); });
  return carver.used;
}

void conv(const Context& context, const ConvJob& job, char* workspace) {
  Carver carver{workspace};
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    Convolution<decltype(zero)>(context, job, carver).run(context);
  });
}

}  // namespace mmsparse::MMS_ISA
