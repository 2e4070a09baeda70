// A thread takes a row's pairs in chunks. Every step is made of dot products and weighted sums over
// a chunk, with vectors along a head's channels.
#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/attention.h"
#include "common/simd.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kChunk = 128;

void exponentiate(double* values, int count, double shift) {
  for (int i = 0; i < count; ++i) values[i] = std::exp(values[i] - shift);
}

// exp(x) = 2^n exp(x - n ln 2), and seven terms of the series give the latter to an ulp or two.
// Runs on to the end of the last vector.
void exponentiate(float* values, int count, float shift) {
  using Lanes = Simd<float>;
  typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
  constexpr float kRounder = 12582912.f + 127;  // leaves n's biased exponent in the low bits
  const Lanes::Vector zero = {};
  for (int i = 0; i < count; i += Lanes::kLanes) {
    const Lanes::Vector given = Lanes::load(values + i) - shift;
    Lanes::Vector x = given > 88.f ? zero + 88.f : given;
    x = given < -80.f ? zero : x;
    const Lanes::Vector rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
    x = x - n * 0.693359375f + n * 2.12194440e-4f;
    Lanes::Vector series = zero + 1.f / 720;
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * x + term;
    Lanes::store(values + i, given < -80.f ? zero : series * Lanes::Vector(Bits(rounded) << 23));
  }
}

template <class T, int kLanes>
struct Lanes {
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));

  static MMS_INLINE T total(const Vector& vector) {
    if constexpr (kLanes == 1) {
      return vector[0];
    } else {
      typename Lanes<T, kLanes / 2>::Vector halves[2];
      std::memcpy(halves, &vector, sizeof halves);
      return Lanes<T, kLanes / 2>::total(halves[0] + halves[1]);
    }
  }
};

// kLanes divides the channels.
template <class T, int kLanes>
class Walker {
 public:
  Walker(const PairJob& job, int part)
      : job_(job), part_(part), channels_(job.channels), pitch_(job.heads * job.channels) {}

  void walk(int row) {
    row_ = row;
    begin_row();
    const int end = job_.walk.start_of(row + 1);
    for (int position = job_.walk.start_of(row); position < end;) {
      for (count_ = 0; count_ < kChunk && position < end; ++position) {
        PairWalk::Pair& pair = pairs_[count_] = job_.walk.at(position);
        for (int& bin : pair.bins) bin *= channels_;
        if (pair.partner >= 0) prefetch(pair.partner), ++count_;
      }
      for (head_ = 0; count_ && head_ < job_.heads; ++head_) visit_chunk();
    }
  }

 private:
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));

  // One head of some features, with the table that goes with it. Either may be absent.
  struct Side {
    const T *features, *table;
    T scale = 1;
  };

  static MMS_INLINE Vector load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  static MMS_INLINE void add_to(T* to, Vector vector) {
    vector += load(to);
    std::memcpy(to, &vector, sizeof vector);
  }
  static MMS_INLINE Vector position(const T* table, const PairWalk::Pair& pair) {
    return load(table + pair.bins[0]) + load(table + pair.bins[1]) + load(table + pair.bins[2]);
  }

  T* head_of(const void* data, int64_t row = 0) const {
    return static_cast<T*>(const_cast<void*>(data)) + row * pitch_ + head_ * channels_;
  }
  T* own(const void* data) const { return head_of(data, row_); }
  const T* table(int role) const { return job_.packed_table<T>(role, head_); }
  T& cell(void* data, int64_t row) const { return static_cast<T*>(data)[row * job_.heads + head_]; }

  // out = <x, y> + <x, R(x's table)> + <y, R(y's table)>, for the row's x and each partner's y.
  void dot(Side x, Side y, T* __restrict out) const {
    const bool product = job_.has_product;
    for (int i = 0; i < count_; ++i) {
      const PairWalk::Pair& pair = pairs_[i];
      Vector sum = {};
      for (int c = 0; c < channels_; c += kLanes) {
        Vector partner = {}, factor = {};
        if (y.features) partner = load(y.features + pair.partner * pitch_ + c) * y.scale;
        if (product) factor = partner;
        if (x.table) factor += position(x.table + c, pair);
        if (y.table) sum += partner * position(y.table + c, pair);
        sum += load(x.features + c) * x.scale * factor;
      }
      out[i] = Lanes<T, kLanes>::total(sum);
    }
  }

  // out += scale * the sum of weights * (y + R(y's table)).
  void gather(const T* weights, Side y, T* out, T scale = 1) const {
    for (int c = 0; c < channels_; c += kLanes) {
      Vector features = {}, positions = {};
      for (int i = 0; i < count_; ++i) {
        if (y.features) features += weights[i] * load(y.features + pairs_[i].partner * pitch_ + c);
        if (y.table) positions += weights[i] * position(y.table + c, pairs_[i]);
      }
      add_to(out + c, (features * y.scale + positions) * scale);
    }
  }

  // Adds weights * x to each pair's bins of table gradient number `sum`.
  void spread(const T* weights, const T* x, int sum, T scale = 1) const {
    if (!job_.table_grads[sum]) return;
    T* partial = job_.partial<T>(part_, sum, head_);
    for (int c = 0, channels = channels_; c < channels; c += kLanes) {
      const Vector scaled = load(x + c) * scale;
      for (int i = 0, count = count_; i < count; ++i) {
        const Vector share = weights[i] * scaled;
        for (int bin : pairs_[i].bins) add_to(partial + bin + c, share);
      }
    }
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
      Vector sum = {};
      for (int c = 0; c < channels_; c += kLanes)
        sum += load(own(job_.grad) + c) * load(own(job_.out) + c);
      cell(job_.deltas, row_) = Lanes<T, kLanes>::total(sum);
    }
  }

  void visit_chunk() {
    const T scale = T(job_.scale);
    const auto partner = [&](const void* data) {
      return job_.has_partner ? head_of(data) : nullptr;
    };
    if (job_.step == PairStep::Sum) {
      for (int i = 0; i < count_; ++i) weights_[i] = cell(job_.weights, pairs_[i].number);
      if (job_.has_out) gather(weights_, {partner(job_.v), table(kV)}, own(job_.out));
      if (job_.sums) spread(weights_, own(job_.grad), 0);
    } else if (job_.step == PairStep::KeyGrad) {
      dot({own(job_.k), table(kK)}, {head_of(job_.q), table(kQ), scale}, weights_);
      dot({own(job_.v), nullptr}, {head_of(job_.grad), table(kV)}, slopes_);
      for (int i = 0; i < count_; ++i) {
        weights_[i] -= cell(job_.log_sums, pairs_[i].partner);
        slopes_[i] -= cell(job_.deltas, pairs_[i].partner);
      }
      differentiate(0, 0);
      gather(slopes_, {head_of(job_.q), table(kK), scale}, own(job_.grad_own));
      gather(weights_, {head_of(job_.grad), nullptr}, own(job_.grad_v));
      spread(slopes_, own(job_.k), 0);
    } else {
      dot({own(job_.q), table(kQ), scale}, {partner(job_.k), table(kK)}, weights_);
      if (job_.step == PairStep::Attend) return attend();
      if (job_.step == PairStep::QueryGrad) return query_grad();
      for (int i = 0; i < count_; ++i) cell(job_.weights, pairs_[i].number) = weights_[i];
    }
  }

  // The earlier chunks count as one more pair, whose score is their log-sum.
  void attend() {
    T &log_sum = cell(job_.log_sums, row_), top = log_sum, total = 0;
    weights_[count_] = log_sum;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < count_; ++i) top = weights_[i] > top ? weights_[i] : top;
    exponentiate(weights_, count_ + 1, top);
#pragma omp simd reduction(+ : total)
    for (int i = 0; i <= count_; ++i) total += weights_[i];
    log_sum = top + std::log(total);
    T *out = own(job_.out), kept = weights_[count_] / total;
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
    exponentiate(weights_, count_, log_sum);
    for (int i = 0; i < count_; ++i) slopes_[i] = (slopes_[i] - delta) * weights_[i];
  }

  const PairJob job_;
  const int part_, channels_;
  const int64_t pitch_;
  int row_ = 0, head_ = 0, count_ = 0;
  PairWalk::Pair pairs_[kChunk];
  T weights_[kChunk + Simd<T>::kLanes] = {}, slopes_[kChunk];
};

template <class T, int kLanes>
void walk_part(const PairJob& job, int part) {
  if (job.sums) std::fill_n(job.partial<T>(part, 0, 0), job.sums * job.table_size(), T(0));
  Walker<T, kLanes> walker(job, part);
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
      parallel_for(context, int64_t(job.walk.pairs) * job.heads, 1 << 18,
                   [&](int64_t begin, int64_t end) {
                     std::fill_n(static_cast<T*>(job.weights) + begin, end - begin, zero);
                   });
    constexpr int kWide = Simd<T>::kLanes, kNarrow = 16 / sizeof(T);
    const auto walk = job.channels % kWide == 0     ? walk_part<T, kWide>
                      : job.channels % kNarrow == 0 ? walk_part<T, kNarrow>
                                                    : walk_part<T, 1>;
    parallel_for(context, job.parts, 1, [&](int part, int) { walk(job, part); });
    for (int sum = 0; sum < job.sums; ++sum)
      if (job.table_grads[sum]) merge_partials<T>(context, job, sum);
  });
}

}  // namespace mmsparse::MMS_ISA
