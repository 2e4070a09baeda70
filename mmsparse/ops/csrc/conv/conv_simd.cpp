// A thread takes a block of output rows and a panel of output channels. For each offset it lists
// the block's pairs and feeds them to a micro-kernel, with one slab of the weights at a time, which
// stays in the L1 cache. No features are copied.
//
// After a ReLU about half of the features are zero, and a second micro-kernel skips those. Both add
// the other terms in the same order, so no bit of a result depends on which one ran.
#include <algorithm>
#include <atomic>
#include <vector>

#include "common/carver.h"
#include "conv/conv.h"
#include "conv/micro_kernel.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kMaxBlockRows = 1024;  // a panel of their sums stays in the L2 cache
constexpr int kSlabDepth = 64;       // input channels, each with a bit in a mask
constexpr int kSlabVectors = 8;      // of output channels
constexpr int kMaxSlabVectors = 12;  // the last panel takes in a narrow remainder
constexpr int kListedOffsets = 32;   // at a time
constexpr int kSparePairs = 12;
constexpr int kListPitch = kMaxBlockRows + 2 * kSparePairs;  // no power of two, which would alias

// SSE pays a shuffle for each feature, and so does better with wide tiles of few rows.
constexpr bool kSse = kVectorBytes == 16 && kVectorRegisters == 16;
constexpr int kTileVectors = kSse ? 4 : kMaxPanelVectors;
constexpr int tile_rows(int vectors) { return kSse && vectors > 2 ? 2 : 6; }

// Skipping zeros pays from this width and depth on, and up to this share of other values.
constexpr int kLeastSkipVectors = 5, kLeastSkipInputs = 32;
constexpr double kMostNonzero = kVectorBytes == 64 ? 0.7 : 0.78;

// One offset's weights from some inputs to a panel, and the pairs that they serve.
template <class T>
struct Slab {
  const T* weights;  // (depth, width), and the next slab's after them
  int first_input, depth, width;
  const Pair *pairs, *end;  // rows count from the block's first
  T* sums;                  // (rows, width)
};

template <class T>
struct Convolution {
  using S = Simd<T>;
  static constexpr int kPanelWidth = kSlabVectors * S::kLanes;

  const ConvJob& job;
  const T* features = static_cast<const T*>(job.features.data);
  const int inputs = job.features.channels, outputs = job.out.channels, volume = job.table.volume;
  const int padded = int(round_up(outputs, S::kLanes));
  const int panels =
      1 + int(ceil_div(std::max(0, padded - kMaxSlabVectors * S::kLanes), kPanelWidth));
  const int slabs = int(ceil_div(inputs, kSlabDepth));
  const int sums_size = (kMaxBlockRows + 1) * std::max(width_of(0), width_of(panels - 1));
  T* weight;  // (panels, volume, inputs, panel's width)
  T *scale, *shift;
  T* sums;            // (threads, sums_size)
  Pair* lists;        // (threads, kListedOffsets, kListPitch)
  uint64_t* nonzero;  // (slabs, rows of features)
  bool skip_zeros = false;

  Convolution(const Context& context, const ConvJob& job, Carver& carver) : job(job) {
    weight = carver.take<T>(int64_t(volume) * inputs * padded);
    scale = carver.take<T>(outputs);
    shift = carver.take<T>(outputs);
    sums = carver.take<T>(int64_t(context.threads) * sums_size);
    lists = carver.take<Pair>(int64_t(context.threads) * kListedOffsets * kListPitch);
    nonzero = carver.take<uint64_t>(int64_t(slabs) * job.features.rows);
  }

  int width_of(int panel) const {
    return panel + 1 < panels ? kPanelWidth : padded - panel * kPanelWidth;
  }
  T* weights_of(int panel, int k) const {
    return weight + (int64_t(panel) * volume * kPanelWidth + k * width_of(panel)) * inputs;
  }

  // Returns whether these weights are all finite.
  template <class Stored>
  bool pack(int panel, int k) const {
    const int width = width_of(panel), first = panel * kPanelWidth;
    const int64_t row_stride = int64_t(volume) * job.weight.inputs;
    const bool plain = job.use == WeightUse::Plain;
    const int64_t input_step = plain ? 1 : row_stride, output_step = plain ? row_stride : 1;
    const Stored* from = static_cast<const Stored*>(job.weight.data) +
                         (job.use == WeightUse::Mirrored ? volume - 1 - k : k) * job.weight.inputs;
    T* to = weights_of(panel, k);
    typename S::Vector zeros = {};  // or NaN
    for (int o = 0; o < width; o += S::kLanes) {
      const Stored* column = from + (first + o) * output_step;
      const auto copy = [&](int lanes) MMS_INLINED {
        for (int i = 0; i < inputs; ++i) {
          typename S::Vector vector = {};
          MMS_UNROLL
          for (int lane = 0; lane < S::kLanes; ++lane)
            if (lane < lanes) vector[lane] = T(column[lane * output_step + i * input_step]);
          if (plain) __builtin_prefetch(column + (S::kLanes + i % S::kLanes) * output_step + i);
          zeros += vector - vector;
          S::store(to + i * width + o, vector);
        }
      };
      const int left = outputs - first - o;
      left >= S::kLanes ? copy(S::kLanes) : copy(left);
    }
    bool finite = true;
    for (int lane = 0; lane < S::kLanes; ++lane) finite &= zeros[lane] == 0;
    return finite;
  }

  // Judged by a sample of the rows.
  bool worth_skipping_zeros() const {
    if (padded < kLeastSkipVectors * S::kLanes || inputs < kLeastSkipInputs) return false;
    const int64_t rows = job.features.rows, sampled = std::min<int64_t>(rows, 64);
    int64_t count = 0;
    for (int64_t i = 0; i < sampled; ++i) {
      const T* row = features + i * rows / sampled * inputs;
      for (int c = 0; c < inputs; ++c) count += row[c] != 0;
    }
    return count < kMostNonzero * sampled * inputs;
  }

  void mark_nonzero(int64_t row) const {
    for (int slab = 0, first = 0; slab < slabs; ++slab, first += kSlabDepth)
      nonzero[int64_t(slab) * job.features.rows + row] =
          nonzero_bits(features + row * inputs + first, std::min(kSlabDepth, inputs - first));
  }

  // Takes the columns from `begin` to `end`, V vectors at a time. Meanwhile it prefetches the next
  // pairs' features and the next slab, a few lines with each tile.
  template <int V>
  MMS_CPU_OUTLINED void multiply_all(const Slab<T> slab, int begin, int end) const {
    constexpr int R = tile_rows(V), kStep = V * S::kLanes, kLine = 64 / sizeof(T);
    static_assert(2 * R <= kSparePairs);
    const int64_t width = slab.width, inputs = this->inputs;
    const int tiles = (end - begin) / kStep;
    const T* columns = features + slab.first_input;
    Prefetcher next_slab(slab.weights + slab.depth * width, slab.depth * width);
    for (const Pair* pairs = slab.pairs; pairs < slab.end; pairs += R) {
      const T* from[R];
      MMS_UNROLL
      for (int r = 0; r < R; ++r) from[r] = in_register(columns + pairs[r].source * inputs);
      for (int tile = 0; tile < tiles; ++tile) {
        const int column = begin + tile * kStep;
        const auto out = [&](int r) { return slab.sums + pairs[r].row * width + column; };
        for (int i = tile * kLine; i < slab.depth; i += tiles * kLine) {
          MMS_UNROLL
          for (int r = 0; r < R; ++r)
            __builtin_prefetch(columns + pairs[R + r].source * inputs + i);
        }
        next_slab.advance();
        MMS_UNROLL
        for (int r = 0; r < R; ++r) prefetch_row(out(r), kStep);
        multiply_tile<R, V>([&](int r, int64_t i) { return from[r][i]; }, slab.weights + column,
                            width, slab.depth, out);
      }
    }
  }

  template <int V>
  MMS_CPU_OUTLINED void multiply_nonzero(const Slab<T> slab) const {
    constexpr int kWidth = V * S::kLanes, R = V <= 6 ? 2 : 1, kAhead = 4 * R;
    static_assert(R + kAhead <= kSparePairs);
    const int64_t inputs = this->inputs;
    const T* columns = features + slab.first_input;
    const uint64_t* masks = nonzero + int64_t(slab.first_input / kSlabDepth) * job.features.rows;
    Prefetcher next_slab(slab.weights + slab.depth * kWidth, slab.depth * kWidth);
    for (const Pair* pairs = slab.pairs; pairs < slab.end; pairs += R) {
      const T* from[R];
      T* to[R];
      uint64_t marks[R];
      MMS_UNROLL
      for (int r = 0; r < R; ++r) {
        from[r] = in_register(columns + pairs[r].source * inputs);
        to[r] = slab.sums + pairs[r].row * kWidth;
        marks[r] = masks[pairs[r].source];
        const int coming = pairs[r + kAhead].source;
        constexpr int kHalf = kSlabDepth / 2;
        __builtin_prefetch(masks + coming);
        prefetch_row(columns + coming * inputs, kHalf);
        if (slab.depth > kHalf) prefetch_row(columns + coming * inputs + kHalf, kHalf);
        prefetch_row(to[r], kWidth);
      }
      next_slab.advance();
      multiply_marked<R, V>(from, marks, slab.weights, to);
    }
  }

  void multiply(const Slab<T>& slab) const {
    const int vectors = slab.width / S::kLanes;
    if (skip_zeros)
      return with_constant<kMaxSlabVectors, kLeastSkipVectors>(
          vectors, [&](auto v) { multiply_nonzero<v()>(slab); });
    const int rest = vectors % kTileVectors, whole = slab.width - rest * S::kLanes;
    if (whole) multiply_all<kTileVectors>(slab, 0, whole);
    with_constant<kTileVectors - 1>(rest,
                                    [&](auto v) { multiply_all<v()>(slab, whole, slab.width); });
  }

  // Lists the pairs of `offsets` offsets, from the `first` on. After each list's end come pairs
  // that add to a spare row, so that tiles are whole and may look ahead.
  MMS_CPU_OUTLINED void list_pairs(int begin, int end, int first, int offsets, Pair* lists,
                                   Pair** __restrict ends) const {
    const int sources = job.features.rows, last_cell = job.table.rows * volume - 1;
    const int* table = job.table.cells;
    for (int k = 0; k < offsets; ++k) ends[k] = lists + k * kListPitch;
    for (int row = begin, at = begin * volume + first; row < end; ++row, at += volume) {
      const auto is_pair = [=](int k) { return in_range(table[at + k], sources); };
      // Reading on into the next row leaves the loop with whole vectors alone.
      uint32_t present = at + 31 <= last_cell ? bits_where(32, is_pair) & ~0u >> (32 - offsets)
                                              : bits_where(offsets, is_pair);
      for (; present; present &= present - 1) {
        const int k = __builtin_ctz(present);
        *ends[k]++ = {table[at + k], row - begin};
      }
    }
    for (int k = 0; k < offsets; ++k) std::fill_n(ends[k], kSparePairs, Pair{0, end - begin});
  }

  void run_block(int begin, int end, int panel, T* sums, Pair* lists) const {
    const int width = width_of(panel);
    std::fill_n(sums, (end - begin + 1) * width, T(0));
    for (int first = 0; first < volume; first += kListedOffsets) {
      const int offsets = std::min(kListedOffsets, volume - first);
      Pair* ends[kListedOffsets];
      list_pairs(begin, end, first, offsets, lists, ends);
      for (int k = 0; k < offsets; ++k)
        for (int input = 0; input < inputs; input += kSlabDepth)
          multiply({weights_of(panel, first + k) + input * width, input,
                    std::min(kSlabDepth, inputs - input), width, lists + k * kListPitch, ends[k],
                    sums});
    }
    finish(begin, end, panel, sums);
  }

  MMS_CPU_OUTLINED void finish(int begin, int end, int panel, const T* __restrict sum) const {
    const int first = panel * kPanelWidth, width = width_of(panel);
    const int used = std::min(width, outputs - first);
    T* __restrict out = static_cast<T*>(job.out.data);
    const T* residual = static_cast<const T*>(job.residual);
    const T floor = job.relu ? T(0) : -T(INFINITY);
    const T *scale = this->scale + first, *shift = this->shift + first;
    const auto write = [&, outputs = outputs](auto added) {
      for (int64_t row = begin; row < end; ++row, sum += width) {
        const int64_t at = row * outputs + first;
#pragma omp simd
        for (int c = 0; c < used; ++c) {
          const T value = sum[c] * scale[c] + shift[c] + added(at + c);
          out[at + c] = value < floor ? floor : value;
        }
      }
    };
    residual ? write([=](int64_t i) { return residual[i]; }) : write([](int64_t) { return T(0); });
  }

  // Each block's first row, and the last one's end. Large blocks reuse the weights better, and
  // small ones at the end of each thread's run let the threads finish together.
  std::vector<int> cut_blocks(int threads) const {
    const int64_t rows = job.rows.live();
    const int64_t length = std::max<int64_t>(ceil_div(rows, threads), 48);
    std::vector<int> starts = {0};
    for (int run = 0; run < threads; ++run)
      for (int64_t done = 0; done < length && starts.back() < rows;) {
        const int64_t left = length - done, share = threads == 1 ? left : left * panels / 3;
        done += std::min(left, std::clamp<int64_t>(share, 192, kMaxBlockRows));
        starts.push_back(int(std::min(run * length + done, rows)));
      }
    return starts;
  }

  void run(const Context& context) {
    for (int c = 0; c < outputs; ++c)
      job.affine.fold([&](auto& vector, T otherwise) { return read_channel(vector, c, otherwise); },
                      scale[c], shift[c]);
    std::atomic<bool> finite = true;
    const int grain = int(ceil_div(16384, inputs * width_of(0)));
    parallel_for(context, panels * volume, grain, [&](int begin, int end) {
      dispatch_cpu_floating(job.weight.dtype, [&](auto stored) {
        for (int i = begin; i < end; ++i)
          if (!pack<decltype(stored)>(i / volume, i % volume)) finite = false;
      });
    });
    skip_zeros = finite && worth_skipping_zeros();  // zero times infinity is not zero
    if (skip_zeros)
      parallel_for(context, job.features.rows, ceil_div(1 << 16, inputs), [&](int begin, int end) {
        for (int row = begin; row < end; ++row) mark_nonzero(row);
      });
    const std::vector<int> starts = cut_blocks(context.threads);
    parallel_for(context, (starts.size() - 1) * panels, 1, [&](int64_t task, int64_t) {
      const int64_t block = task / panels, thread = thread_index(context);
      run_block(starts[block], starts[block + 1], int(task % panels), sums + thread * sums_size,
                lists + thread * kListedOffsets * kListPitch);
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
