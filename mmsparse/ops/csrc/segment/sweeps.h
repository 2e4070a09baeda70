// How segments are cut into pieces, and each sweep's arithmetic on one channel. Shared by the CPU
// and CUDA kernels.
#pragma once

#include <climits>
#include <cmath>

#include "segment/segment.h"

namespace mmsparse {

// Positions [begin, end) of a segment that has `size` members from position `start` on.
struct Piece {
  int segment = -1, start = 0, size = 0, begin = 0, end = 0;

  MMS_INLINE bool exists() const { return segment >= 0; }
  MMS_INLINE bool whole() const { return end - begin == size; }
};

MMS_INLINE Piece first_piece(const SweepJob& job, int segment) {
  const int start = job.start_of(segment), stop = job.start_of(segment + 1);
  const int size = stop > start ? stop - start : 0;
  return {segment, start, size, start, start + (size < job.span ? size : job.span)};
}

// Later pieces begin at least a span apart, so a chunk of `span` positions holds the beginning of
// at most one. It belongs to the segment that the chunk starts in, so it takes no search to find.
MMS_INLINE Piece later_piece(const SweepJob& job, int chunk) {
  const int position = chunk * job.span;
  Piece piece = first_piece(job, job.segment_of(job.member_at(position)));
  const int stop = piece.start + piece.size;
  piece.begin = position + piece.start % job.span;
  if (piece.begin <= piece.start || piece.begin >= stop) return {};
  piece.end = stop - piece.begin < job.span ? stop : piece.begin + job.span;
  return piece;
}

// There are count + 1 + chunks tasks, and not all of them have a piece.
MMS_INLINE Piece piece_of(const SweepJob& job, int64_t task) {
  if (task <= job.count) return first_piece(job, int(task));
  return task - job.count <= job.chunks ? later_piece(job, int(task - job.count - 1)) : Piece{};
}

// Segments of several pieces are found among the segments or the chunks, whichever are fewer.
MMS_INLINE int merge_tasks(const SweepJob& job) {
  return job.count < job.chunks ? job.count : job.chunks;
}
MMS_INLINE Piece segment_to_merge(const SweepJob& job, int task) {
  const bool by_chunk = job.count >= job.chunks;
  const Piece piece = by_chunk ? later_piece(job, task) : first_piece(job, task);
  if (piece.size <= job.span || piece.segment == job.count) return {};
  return !by_chunk || piece.begin == piece.start + job.span ? piece : Piece{};
}

// A sweep keeps two running values for each channel, `a` and `b`, and these constants.
template <class Sum>
struct Constants {
  Sum mean, scale, shift, slope;
  int winner;
};

// The defaults. `visit` takes a member's values and gives its output; `finish` gives the result.
template <class Value>
struct SweepBase {
  using T = Value;
  using Sum = Accumulator<T>;
  using Second = Sum;
  static constexpr int kInputs = 1, kStates = 1;
  static constexpr bool kWritesRows = false, kHasResult = true, kWeighted = false, kRanks = false;

  static MMS_INLINE void reset(Sum& a, Second& b) { a = b = 0; }
  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob&, const Piece&, int, Read) {
    return {};
  }
  template <class A, class B>
  static MMS_INLINE void merge(A& a, B& b, Sum other_a, Second other_b) {
    a += other_a, b += other_b;
  }
  static MMS_INLINE Sum finish(const SweepJob& job, const Piece& piece, int, Sum a, Second&) {
    return job.average && piece.size ? a / piece.size : a;
  }

  static MMS_INLINE int64_t cell(const SweepJob& job, const Piece& piece, int c) {
    return int64_t(piece.segment) * job.channels + c;
  }
  static MMS_INLINE Sum given(const SweepJob& job, const Piece& piece, int c) {
    return Sum(static_cast<const T*>(job.given)[cell(job, piece, c)]);
  }
  // Of a (2, count, channels) tensor.
  static MMS_INLINE Sum& entry(const SweepJob& job, void* data, int i, const Piece& piece, int c) {
    return static_cast<Sum*>(data)[int64_t(i) * job.count * job.channels + cell(job, piece, c)];
  }
};

// Where piece number `index` of a segment leaves its running values.
template <class Op>
struct Partial {
  typename Op::Sum* a;
  typename Op::Second* b;

  MMS_INLINE Partial(const SweepJob& job, const Piece& piece, int index) {
    const int64_t row = piece.start / job.span + (index ? index : job.chunks);
    const auto all = static_cast<typename Op::Sum*>(job.partials);
    a = all + row * job.channels;
    b = reinterpret_cast<typename Op::Second*>(a + 2 * int64_t(job.chunks) * job.channels);
  }
};

template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct SumSweep : Base {
  static MMS_INLINE Sum visit(Sum& a, Sum&, const Constants<Sum>&, Sum x, Sum, int) {
    return a += x;
  }
};

template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct WeightedSumSweep : Base {
  static constexpr bool kWeighted = true;
  static MMS_INLINE Sum visit(Sum& a, Sum&, const Constants<Sum>&, Sum x, Sum weight, int) {
    return a += x * weight;
  }
};

// `b` is the first member that attains the maximum. NaN wins, as in torch.max.
template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct MaxSweep : Base {
  using Second = int;
  static constexpr int kStates = 2;
  static constexpr bool kRanks = true;

  static MMS_INLINE bool beats(Sum x, Sum best) { return !(x <= best) & (best == best); }
  static MMS_INLINE void reset(Sum& a, int& b) { a = -Sum(INFINITY), b = INT_MAX; }
  static MMS_INLINE Sum visit(Sum& a, int& b, const Constants<Sum>&, Sum x, Sum, int member) {
    const bool better = beats(x, a);
    b = better ? member : b;
    return a = better ? x : a;
  }
  template <class A>
  static MMS_INLINE void merge(A& a, int& b, Sum other_a, int other_b) {
    if (beats(other_a, Sum(a)) || (!beats(Sum(a), other_a) && other_b < b))
      a = other_a, b = other_b;
  }
  static MMS_INLINE Sum finish(const SweepJob& job, const Piece& piece, int, Sum a, int& b) {
    if (b == INT_MAX) b = piece.size ? job.member_at(piece.start) : -1;
    return piece.size ? a : 0;
  }
};

// The gradient of a sum, a mean or a maximum.
template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct SpreadSweep : Base {
  static constexpr int kInputs = 0, kStates = 0;
  static constexpr bool kWritesRows = true;

  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob& job, const Piece& piece, int c, Read) {
    const Sum grad = Base::given(job, piece, c);
    return {0, job.average ? grad / piece.size : grad, 0, 0,
            job.winners ? job.winners[Base::cell(job, piece, c)] : -1};
  }
  static MMS_INLINE Sum visit(Sum&, Sum&, const Constants<Sum>& k, Sum, Sum, int member) {
    return (k.winner < 0) | (k.winner == member) ? k.scale : 0;
  }
};

// Both gradients of y * given, where x is the product's.
template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct ProductGradSweep : Base {
  static constexpr int kInputs = 2;
  static constexpr bool kWritesRows = true;

  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob& job, const Piece& piece, int c, Read) {
    return {0, Base::given(job, piece, c)};
  }
  static MMS_INLINE Sum visit(Sum& a, Sum&, const Constants<Sum>& k, Sum x, Sum y, int) {
    a += x * y;
    return x * k.scale;
  }
};

// Sums are taken about the segment's first row, so that a large mean does not swamp the variance.
template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct MomentsSweep : Base {
  static constexpr int kStates = 2;
  static constexpr bool kHasResult = false;

  static MMS_INLINE Sum pivot(const SweepJob& job, const Piece& piece, int c) {
    return Sum(static_cast<const T*>(job.x)[job.member_at(piece.start) * job.pitch + c]);
  }
  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob& job, const Piece& piece, int c, Read) {
    return {pivot(job, piece, c)};
  }
  static MMS_INLINE Sum visit(Sum& a, Sum& b, const Constants<Sum>& k, Sum x, Sum, int) {
    a += x - k.mean;
    return b += (x - k.mean) * (x - k.mean);
  }
  static MMS_INLINE Sum finish(const SweepJob& job, const Piece& piece, int c, Sum a, Sum& b) {
    Sum mean = 0, inverse_std = 0;
    if (piece.size) {
      const Sum shift = a / piece.size, variance = b / piece.size - shift * shift;
      mean = pivot(job, piece, c) + shift;
      inverse_std = 1 / std::sqrt((variance < 0 ? 0 : variance) + Sum(job.eps));
    }
    Base::entry(job, job.statistics, 0, piece, c) = mean;
    return Base::entry(job, job.statistics, 1, piece, c) = inverse_std;
  }
};

template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct NormSweep : Base {
  static constexpr int kStates = 0;
  static constexpr bool kWritesRows = true;

  // read(vector, c, otherwise) gives a parameter.
  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob& job, const Piece& piece, int c,
                                             Read read) {
    return {Base::entry(job, job.statistics, 0, piece, c),
            Base::entry(job, job.statistics, 1, piece, c) * read(job.gamma, c, Sum(1)),
            read(job.beta, c, Sum(0))};
  }
  static MMS_INLINE Sum visit(Sum&, Sum&, const Constants<Sum>& k, Sum x, Sum, int) {
    return (x - k.mean) * k.scale + k.shift;
  }
};

// In the two sweeps of the norm's gradient, y is the output's.
template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct NormSumsSweep : Base {
  static constexpr int kInputs = 2, kStates = 2;
  static constexpr bool kHasResult = false;

  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob& job, const Piece& piece, int c, Read) {
    return {Base::entry(job, job.statistics, 0, piece, c)};
  }
  static MMS_INLINE Sum visit(Sum& a, Sum& b, const Constants<Sum>& k, Sum x, Sum y, int) {
    a += y;
    return b += y * (x - k.mean);
  }
  static MMS_INLINE Sum finish(const SweepJob& job, const Piece& piece, int c, Sum a, Sum& b) {
    Base::entry(job, job.sums, 1, piece, c) = b * Base::entry(job, job.statistics, 1, piece, c);
    return Base::entry(job, job.sums, 0, piece, c) = a;
  }
};

template <class T, class Base = SweepBase<T>, class Sum = typename Base::Sum>
struct NormGradSweep : Base {
  static constexpr int kInputs = 2, kStates = 0;
  static constexpr bool kWritesRows = true;

  template <class Read>
  static MMS_INLINE Constants<Sum> constants(const SweepJob& job, const Piece& piece, int c,
                                             Read read) {
    const Sum inverse_std = Base::entry(job, job.statistics, 1, piece, c);
    return {Base::entry(job, job.statistics, 0, piece, c), inverse_std * read(job.gamma, c, Sum(1)),
            Base::entry(job, job.sums, 0, piece, c) / piece.size,
            Base::entry(job, job.sums, 1, piece, c) / piece.size * inverse_std};
  }
  static MMS_INLINE Sum visit(Sum&, Sum&, const Constants<Sum>& k, Sum x, Sum y, int) {
    return (y - k.shift - (x - k.mean) * k.slope) * k.scale;
  }
};

// Finishes one channel of a segment and stores it.
template <class Op>
MMS_INLINE void store_result(const SweepJob& job, const Piece& piece, int c, typename Op::Sum a,
                             typename Op::Second b) {
  using T = typename Op::T;
  [[maybe_unused]] const auto value = Op::finish(job, piece, c, a, b);
  if constexpr (Op::kHasResult) static_cast<T*>(job.result)[Op::cell(job, piece, c)] = T(value);
  if constexpr (Op::kRanks)
    if (job.winners) job.winners[Op::cell(job, piece, c)] = b;
}

// Calls body(Op()) with the arithmetic of `sweep` on values of type T.
template <class T, class Body>
void dispatch_sweep(Sweep sweep, Body body) {
  switch (sweep) {
    case Sweep::Sum:
      return body(SumSweep<T>());
    case Sweep::WeightedSum:
      return body(WeightedSumSweep<T>());
    case Sweep::Max:
      return body(MaxSweep<T>());
    case Sweep::Spread:
      return body(SpreadSweep<T>());
    case Sweep::ProductGrad:
      return body(ProductGradSweep<T>());
    case Sweep::Moments:
      return body(MomentsSweep<T>());
    case Sweep::Norm:
      return body(NormSweep<T>());
    case Sweep::NormSums:
      return body(NormSumsSweep<T>());
    case Sweep::NormGrad:
      return body(NormGradSweep<T>());
  }
}

}  // namespace mmsparse
