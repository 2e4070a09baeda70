// A thread takes a row's pairs in chunks. Every step is made of dot products and weighted sums over
// a chunk, with vectors along a head's channels.
#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/attention.h"
#include "common/exponential.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kChunk = 128;

// Runs on to the end of the last vector.
template <class T>
__attribute__((noinline)) void exponentiate(T* values, int count, T shift) {
  for (int i = 0; i < count; i += Simd<T>::kLanes)
    Simd<T>::store(values + i, exponential(Simd<T>::load(values + i) - shift));
}

struct Chunk {
  int channels, count;
  int64_t pitch;                 // between rows
  PairWalk::Pair pairs[kChunk];  // with bins multiplied by the channels
};

// One head of some features, with the table that goes with it. Either may be absent.
template <class T>
struct Side {
  const T *features, *table;
  T scale = 1;
};

// The arithmetic on a chunk, where kLanes divides the channels.
template <class T, int kLanes>
struct Lanes : Simd<T, kLanes> {
  using Simd<T, kLanes>::load, Simd<T, kLanes>::store;
  using Vector = typename Simd<T, kLanes>::Vector;

  static MMS_INLINE T total(const Vector& vector) {
    if constexpr (kLanes == 1) {
      return vector[0];
    } else {
      typename Lanes<T, kLanes / 2>::Vector halves[2];
      std::memcpy(halves, &vector, sizeof halves);
      return Lanes<T, kLanes / 2>::total(halves[0] + halves[1]);
    }
  }
  static MMS_INLINE void add_to(T* to, Vector vector) { store(to, vector + load(to)); }
  static MMS_INLINE Vector position(const T* table, const PairWalk::Pair& pair) {
    return load(table + pair.bins[0]) + load(table + pair.bins[1]) + load(table + pair.bins[2]);
  }

  // out = <x, y> + <x, R(x's table)> + <y, R(y's table)>, for the row's x and each partner's y.
  static void dot(const Chunk& chunk, Side<T> x, Side<T> y, bool product, T* __restrict out) {
    for (int i = 0; i < chunk.count; ++i) {
      const PairWalk::Pair& pair = chunk.pairs[i];
      Vector sum = {};
      for (int c = 0; c < chunk.channels; c += kLanes) {
        Vector partner = {}, factor = {};
        if (y.features) partner = load(y.features + pair.partner * chunk.pitch + c) * y.scale;
        if (product) factor = partner;
        if (x.table) factor += position(x.table + c, pair);
        if (y.table) sum += partner * position(y.table + c, pair);
        sum += load(x.features + c) * x.scale * factor;
      }
      out[i] = total(sum);
    }
  }

  // out += scale * the sum of weights * (y + R(y's table)).
  static void gather(const Chunk& chunk, const T* weights, Side<T> y, T* out, T scale) {
    for (int c = 0; c < chunk.channels; c += kLanes) {
      Vector features = {}, positions = {};
      for (int i = 0; i < chunk.count; ++i) {
        const PairWalk::Pair& pair = chunk.pairs[i];
        if (y.features) features += weights[i] * load(y.features + pair.partner * chunk.pitch + c);
        if (y.table) positions += weights[i] * position(y.table + c, pair);
      }
      add_to(out + c, (features * y.scale + positions) * scale);
    }
  }

  // Adds scale * weights * x to each pair's bins of `table`.
  static void spread(const Chunk& chunk, const T* weights, const T* x, T* table, T scale) {
    for (int c = 0, channels = chunk.channels; c < channels; c += kLanes) {
      const Vector scaled = load(x + c) * scale;
      for (int i = 0, count = chunk.count; i < count; ++i) {
        const Vector share = weights[i] * scaled;
        for (int bin : chunk.pairs[i].bins) add_to(table + bin + c, share);
      }
    }
  }
};

// Called through pointers, so that everything else is compiled once for all widths.
template <class T>
struct Arithmetic {
  decltype(&Lanes<T, 1>::dot) dot;
  decltype(&Lanes<T, 1>::gather) gather;
  decltype(&Lanes<T, 1>::spread) spread;

  template <int kLanes>
  static Arithmetic of() {
    return {Lanes<T, kLanes>::dot, Lanes<T, kLanes>::gather, Lanes<T, kLanes>::spread};
  }
  static Arithmetic widest(int channels) {
    constexpr int kWide = Simd<T>::kLanes, kNarrow = 16 / sizeof(T);
    return channels % kWide == 0 ? of<kWide>() : channels % kNarrow == 0 ? of<kNarrow>() : of<1>();
  }
};

template <class T>
class Walker {
 public:
  Walker(const PairJob& job, int part)
      : job_(job),
        part_(part),
        channels_(job.channels),
        pitch_(job.heads * job.channels),
        arithmetic_(Arithmetic<T>::widest(channels_)),
        chunk_{channels_, 0, pitch_} {}

  void walk(int row) {
    row_ = row;
    begin_row();
    const int end = job_.walk.start_of(row + 1);
    for (int position = job_.walk.start_of(row); position < end;) {
      for (chunk_.count = 0; chunk_.count < kChunk && position < end; ++position) {
        PairWalk::Pair& pair = chunk_.pairs[chunk_.count] = job_.walk.at(position);
        for (int& bin : pair.bins) bin *= channels_;
        if (pair.partner >= 0) prefetch(pair.partner), ++chunk_.count;
      }
      for (head_ = 0; chunk_.count && head_ < job_.heads; ++head_) visit_chunk();
    }
  }

 private:
  T* head_of(const void* data, int64_t row = 0) const {
    return static_cast<T*>(const_cast<void*>(data)) + row * pitch_ + head_ * channels_;
  }
  T* own(const void* data) const { return head_of(data, row_); }
  const T* table(int role) const { return job_.packed_table<T>(role, head_); }
  T& cell(void* data, int64_t row) const { return static_cast<T*>(data)[row * job_.heads + head_]; }

  void dot(Side<T> x, Side<T> y, T* out) const {
    arithmetic_.dot(chunk_, x, y, job_.has_product, out);
  }
  void gather(const T* weights, Side<T> y, T* out, T scale = 1) const {
    arithmetic_.gather(chunk_, weights, y, out, scale);
  }
  void spread(const T* weights, const T* x, int sum, T scale = 1) const {
    if (job_.table_grads[sum])
      arithmetic_.spread(chunk_, weights, x, job_.partial<T>(part_, sum, head_), scale);
  }

  // Partners lie anywhere, and a head's turn alone would ask for too few of them at a time.
  MMS_INLINE void prefetch(int partner) const {
    constexpr int64_t kLine = 64 / sizeof(T);
    const bool by_key = job_.step == PairStep::KeyGrad;
    for (const void* data : {by_key ? job_.q : job_.k, by_key ? job_.grad : job_.v})
      for (int64_t c = 0; data && c < std::min(pitch_, 8 * kLine); c += kLine)
        __builtin_prefetch(static_cast<const T*>(data) + partner * pitch_ + c, 0, 2);
  }

  void begin_row() {
    head_ = 0;
    const bool fills_out = job_.step == PairStep::Attend || job_.step == PairStep::Sum;
    for (void* sums : {fills_out ? job_.out : nullptr, job_.grad_own, job_.grad_v})
      if (sums) std::fill_n(own(sums), pitch_, T(0));
    for (; job_.step == PairStep::Attend && head_ < job_.heads; ++head_)
      cell(job_.log_sums, row_) = std::numeric_limits<T>::lowest();
    for (; job_.step == PairStep::QueryGrad && head_ < job_.heads; ++head_) {
      const T *grad = own(job_.grad), *out = own(job_.out);
      T sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int c = 0; c < channels_; ++c) sum += grad[c] * out[c];
      cell(job_.deltas, row_) = sum;
    }
  }

  void visit_chunk() {
    const T scale = T(job_.scale);
    const auto partner = [&](const void* data) {
      return job_.has_partner ? head_of(data) : nullptr;
    };
    if (job_.step == PairStep::Sum) {
      for (int i = 0; i < chunk_.count; ++i)
        weights_[i] = cell(job_.weights, chunk_.pairs[i].number);
      if (job_.has_out) gather(weights_, {partner(job_.v), table(kV)}, own(job_.out));
      if (job_.sums) spread(weights_, own(job_.grad), 0);
    } else if (job_.step == PairStep::KeyGrad) {
      dot({own(job_.k), table(kK)}, {head_of(job_.q), table(kQ), scale}, weights_);
      dot({own(job_.v), nullptr}, {head_of(job_.grad), table(kV)}, slopes_);
      for (int i = 0; i < chunk_.count; ++i) {
        weights_[i] -= cell(job_.log_sums, chunk_.pairs[i].partner);
        slopes_[i] -= cell(job_.deltas, chunk_.pairs[i].partner);
      }
      differentiate(0, 0);
      gather(slopes_, {head_of(job_.q), table(kK), scale}, own(job_.grad_own));
      gather(weights_, {head_of(job_.grad), nullptr}, own(job_.grad_v));
      spread(slopes_, own(job_.k), 0);
    } else {
      dot({own(job_.q), table(kQ), scale}, {partner(job_.k), table(kK)}, weights_);
      if (job_.step == PairStep::Attend) return attend();
      if (job_.step == PairStep::QueryGrad) return query_grad();
      for (int i = 0; i < chunk_.count; ++i)
        cell(job_.weights, chunk_.pairs[i].number) = weights_[i];
    }
  }

  // The earlier chunks count as one more pair, whose score is their log-sum.
  void attend() {
    T &log_sum = cell(job_.log_sums, row_), top = log_sum, total = 0;
    weights_[chunk_.count] = log_sum;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < chunk_.count; ++i) top = weights_[i] > top ? weights_[i] : top;
    exponentiate(weights_, chunk_.count + 1, top);
#pragma omp simd reduction(+ : total)
    for (int i = 0; i <= chunk_.count; ++i) total += weights_[i];
    log_sum = top + std::log(total);
    T *out = own(job_.out), kept = weights_[chunk_.count] / total;
    for (int c = 0; c < channels_; ++c) out[c] *= kept;
    gather(weights_, {head_of(job_.v), table(kV)}, out, 1 / total);
  }

  void query_grad() {
    dot({own(job_.grad), table(kV)}, {head_of(job_.v), nullptr}, slopes_);
    differentiate(cell(job_.log_sums, row_), cell(job_.deltas, row_));
    gather(slopes_, {head_of(job_.k), table(kQ)}, own(job_.grad_own), T(job_.scale));
    spread(slopes_, own(job_.q), 0, T(job_.scale));
    spread(weights_, own(job_.grad), 1);
  }

  // Turns scores into probabilities, and the gradients of those into the gradients of the scores.
  void differentiate(T log_sum, T delta) {
    exponentiate(weights_, chunk_.count, log_sum);
    for (int i = 0; i < chunk_.count; ++i) slopes_[i] = (slopes_[i] - delta) * weights_[i];
  }

  const PairJob job_;
  const int part_, channels_;
  const int64_t pitch_;
  const Arithmetic<T> arithmetic_;
  Chunk chunk_;
  int row_ = 0, head_ = 0;
  T weights_[kChunk + Simd<T>::kLanes] = {}, slopes_[kChunk];
};

template <class T>
__attribute__((noinline)) void walk_part(const PairJob& job, int part) {
  if (job.sums) std::fill_n(job.partial<T>(part, 0, 0), job.sums * job.table_size(), T(0));
  Walker<T> walker(job, part);
  const int64_t rows = job.walk.rows;
  for (int64_t row = rows * part / job.parts; row < rows * (part + 1) / job.parts; ++row)
    walker.walk(int(row));
}

template <class T>
void merge_partials(const Context& context, const PairJob& job, int sum) {
  constexpr int kCells = 1024;
  parallel_for(context, job.table_size(), kCells, [&](int64_t begin, int64_t end) {
    T totals[kCells] = {};
    for (int part = 0; part < job.parts; ++part) {
      const T* partial = job.partial<T>(part, sum, 0) + begin;
      for (int i = 0; i < end - begin; ++i) totals[i] += partial[i];
    }
    for (int64_t cell = begin; cell < end; ++cell)
      static_cast<T*>(job.table_grads[sum])[job.unpacked(cell)] = totals[cell - begin];
  });
}

}  // namespace

void walk_pairs(const Context& context, const PairJob& job) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(context, job.table_size(), 4096, [&](int64_t begin, int64_t end) {
      for (int64_t cell = begin; cell < end; ++cell) job.pack<T>(cell);
    });
    if (job.step == PairStep::Dot)  // pairs that no row visits score 0
      fill_bytes(context, job.weights, 0, sizeof(T) * job.walk.pairs * job.heads);
    parallel_for(context, job.parts, 1, [&](int part, int) { walk_part<T>(job, part); });
    for (int sum = 0; sum < job.sums; ++sum)
      if (job.table_grads[sum]) merge_partials<T>(context, job, sum);
  });
}

}  // namespace mmsparse::MMS_ISA
