#include <algorithm>

#include "common/cpu.h"
#include "segment/sweeps.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kTile = 256;  // channels whose running values are kept at once
constexpr int kAhead = 8;   // rows, which may lie anywhere, are fetched this far ahead

// Channels [first, first + width) of a piece.
template <class Op, class T = typename Op::T>
MMS_INLINE void sweep_piece(const SweepJob& job, const Piece& piece, int first, int width) {
  alignas(64) T a[kTile], mean[kTile], scale[kTile], shift[kTile], slope[kTile];
  alignas(64) typename Op::Second b[kTile];
  alignas(64) int winner[kTile];
  for (int c = 0; c < width; ++c) Op::reset(a[c], b[c]);
  for (int c = 0; piece.size && c < width; ++c) {
    const auto k = Op::constants(job, piece, first + c, read_channel<T>);
    mean[c] = k.mean, scale[c] = k.scale, shift[c] = k.shift, slope[c] = k.slope;
    winner[c] = k.winner;
  }
  const auto x_of = [&](int member) {
    return static_cast<const T*>(job.x) + (Op::kWeighted ? member / job.fan : member) * job.pitch +
           first;
  };
  for (int position = piece.begin; position < piece.end; ++position) {
    const int member = job.member_at(position);
    const int64_t at = int64_t(member) * job.channels + first;
    const T* x = Op::kInputs ? x_of(member) : nullptr;
    const T* y = Op::kInputs == 2 ? static_cast<const T*>(job.y) + at : nullptr;
    T* out = Op::kWritesRows ? static_cast<T*>(job.out) + at : nullptr;
    const T weight = Op::kWeighted ? static_cast<const T*>(job.weights)[member] : 0;
    if (Op::kInputs && position + kAhead < job.members)
      prefetch_row(x_of(job.member_at(position + kAhead)), width);
#pragma GCC ivdep
    for (int c = 0; c < width; ++c) {
      const T value = Op::visit(a[c], b[c], {mean[c], scale[c], shift[c], slope[c], winner[c]},
                                Op::kInputs ? x[c] : 0, Op::kInputs == 2 ? y[c] : weight, member);
      if (Op::kWritesRows) out[c] = value;
    }
  }
  if (!Op::kStates) return;
  if (piece.whole()) {
    for (int c = 0; c < width; ++c) store_result<Op>(job, piece, first + c, a[c], b[c]);
    return;
  }
  const Partial<Op> partial(job, piece, (piece.begin - piece.start) / job.span);
  std::copy_n(a, width, partial.a + first);
  std::copy_n(b, width, partial.b + first);
}

// In double, since there may be very many pieces.
template <class Op>
void merge_pieces(const SweepJob& job, const Piece& piece, int first, int width) {
  double a[kTile];
  std::conditional_t<Op::kRanks, int, double> b[kTile];
  const Partial<Op> head(job, piece, 0);
  std::copy_n(head.a + first, width, a);
  std::copy_n(head.b + first, width, b);
  for (int index = 1; index < ceil_div(piece.size, job.span); ++index) {
    const Partial<Op> partial(job, piece, index);
    for (int c = 0; c < width; ++c)
      Op::merge(a[c], b[c], partial.a[first + c], partial.b[first + c]);
  }
  for (int c = 0; c < width; ++c) store_result<Op>(job, piece, first + c, a[c], b[c]);
}

template <class Op, class T = typename Op::T>
void sweep(const Context& context, const SweepJob& shared_job) {
  const int channels = shared_job.channels;
  const int64_t tasks = int64_t(shared_job.count) + 1 + shared_job.chunks;
  const int64_t grain = ceil_div(tasks << 15, (shared_job.members + tasks) * channels);
  parallel_for(context, tasks, grain, [&](int64_t begin, int64_t end) {
    const SweepJob job = shared_job;  // a copy cannot alias the output
    for (int64_t task = begin; task < end; ++task) {
      const Piece piece = piece_of(job, task);
      if (in_range(piece.segment, job.count)) {
        for (int first = 0; first < channels; first += kTile)
          sweep_piece<Op>(job, piece, first, std::min(kTile, channels - first));
      } else if (Op::kWritesRows) {
        for (int position = piece.begin; position < piece.end; ++position)
          std::fill_n(static_cast<T*>(job.out) + int64_t(job.member_at(position)) * channels,
                      channels, T(0));
      }
    }
  });
  if constexpr (Op::kStates > 0)
    parallel_for(context, merge_tasks(shared_job), 64, [&](int begin, int end) {
      for (int task = begin; task < end; ++task) {
        const Piece piece = segment_to_merge(shared_job, task);
        for (int first = 0; piece.exists() && first < channels; first += kTile)
          merge_pieces<Op>(shared_job, piece, first, std::min(kTile, channels - first));
      }
    });
}

template <class T>
MMS_INLINE void gather_row(const GatherJob& job, int64_t row) {
  const int channels = job.channels;
  const auto source_of = [&](int id) {
    return static_cast<const T*>(job.source) + int64_t(id) * channels;
  };
  T* out = static_cast<T*>(job.out) + row * job.pitch;
  if (job.combine == Combine::Weigh) {
    std::fill_n(out, channels, T(0));
    for (int64_t cell = row * job.fan; cell < (row + 1) * job.fan; ++cell) {
      if (!in_range(job.ids[cell], job.sources)) continue;
      const T *source = source_of(job.ids[cell]), weight = static_cast<const T*>(job.weights)[cell];
#pragma omp simd
      for (int c = 0; c < channels; ++c) out[c] += weight * source[c];
    }
    return;
  }
  const int id = job.ids ? job.ids[row] : int(row);
  const T* x = job.x ? static_cast<const T*>(job.x) + row * channels : nullptr;
  if (!in_range(id, job.sources)) {
    job.combine == Combine::Add ? std::copy_n(x, channels, out) : std::fill_n(out, channels, T(0));
    return;
  }
  const T* source = source_of(id);
  if (job.combine == Combine::Add) {
#pragma omp simd
    for (int c = 0; c < channels; ++c) out[c] = x[c] + source[c];
  } else if (job.combine == Combine::Multiply) {
#pragma omp simd
    for (int c = 0; c < channels; ++c) out[c] = x[c] * source[c];
  } else {
    std::copy_n(source, channels, out);
  }
}

}  // namespace

void sweep_segments(const Context& context, const SweepJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    dispatch_sweep<decltype(zero)>(job.sweep, [&](auto op) { sweep<decltype(op)>(context, job); });
  });
}

void gather_rows(const Context& context, const GatherJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    parallel_for(context, job.rows, ceil_div(1 << 15, job.channels), [&](int begin, int end) {
      for (int row = begin; row < end; ++row) gather_row<decltype(zero)>(job, row);
    });
  });
}

}  // namespace mmsparse::MMS_ISA
