// Attention over a list of (query, key) pairs, fused and in single steps.
#pragma once

#include <array>
#include <tuple>

#include "common/context.h"

namespace mmsparse {

// The pairs, grouped by one of their ends: a row. The other end is the row's partner.
struct PairWalk {
  int rows, partner_rows, pairs;
  const int* starts;    // (rows + 1,): where each row's pairs begin in `order`
  const int* order;     // (pairs,), or null for pairs that are in order already
  const int* partners;  // (pairs,)
  const int* bins;      // (pairs, 3), if there are tables
  int length;           // of a table's axis, or 0

  struct Pair {
    int number, partner;  // the partner is -1 if the pair is to be skipped
    int bins[3];          // in [0, 3 * length)
  };

  MMS_INLINE int start_of(int row) const {
    const int start = starts[row];
    return start < 0 ? 0 : start < pairs ? start : pairs;
  }
  MMS_INLINE Pair at(int position) const {
    Pair pair{order ? order[position] : position, -1, {}};
    if (!in_range(pair.number, pairs)) return pair;
    const int partner = partners[pair.number];
    if (in_range(partner, partner_rows)) pair.partner = partner;
    if (!length) return pair;
    MMS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const int bin = bins[3 * int64_t(pair.number) + axis];
      pair.bins[axis] = axis * length + (bin < 0 ? 0 : bin < length ? bin : length - 1);
    }
    return pair;
  }
};

// With R(t) the sum of a pair's three bins in table t, and rows that are queries but in KeyGrad:
enum class PairStep {
  Dot,        // weights = <q, k> + <q, R(kQ)> + <k, R(kK)>
  Sum,        // out = sum of weights * (v + R(kV)), and that table's gradient for `grad`
  Attend,     // Dot, softmax and Sum
  QueryGrad,  // of Attend: q, then tables kQ and kV
  KeyGrad,    // of Attend: k and v, then table kK
};
enum TableRole { kQ, kK, kV };

struct PairJob {
  PairStep step;
  PairWalk walk;
  DType dtype;
  int heads, channels;
  double scale;  // of q
  // Which of the optional terms a Dot or a Sum has.
  bool has_product, has_partner, has_out;
  const void *q, *k, *v, *grad;  // (rows or partner rows, heads, channels)
  void *out, *grad_own, *grad_v;
  void* weights;  // (pairs, heads)

  // The rest is of the accumulator type.
  void *log_sums, *deltas;  // (queries, heads): log of softmax's denominator, and <grad, out>
  const void* tables[3];    // optional, (length, heads, channels, 3), never empty
  void* table_grads[2];     // optional, the same
  int sums;                 // how many table gradients the step keeps: 0, 1 or 2
  int width;                // channels, with padding
  void* packed;             // (3, heads, 3 * length, width): the tables with each bin contiguous
  int parts;                // the rows are shared out to this many, whatever the thread count
  void* partials;           // (parts, sums, heads, 3 * length, width)
  void* histograms;         // CUDA: for each block, unless they fit its shared memory

  MMS_INLINE int head_size() const { return 3 * walk.length * width; }
  MMS_INLINE int64_t table_size() const { return int64_t(heads) * head_size(); }

  // Where a cell of a packed table lies in the caller's, or -1 for padding.
  MMS_INLINE int64_t unpacked(int64_t cell) const {
    const int head = int(cell / head_size()), within = int(cell % head_size());
    const int channel = within % width, bin = within / width;
    const int64_t row = int64_t(bin % walk.length) * heads + head;
    return channel < channels ? (row * channels + channel) * 3 + bin / walk.length : -1;
  }
  template <class Sum>
  MMS_INLINE void pack(int64_t cell) const {
    const int64_t source = unpacked(cell);
    MMS_UNROLL
    for (int role = 0; role < 3; ++role)
      if (tables[role])
        static_cast<Sum*>(packed)[role * table_size() + cell] =
            source < 0 ? 0 : static_cast<const Sum*>(tables[role])[source];
  }
  template <class Sum>
  MMS_INLINE const Sum* packed_table(int role, int head) const {
    const int64_t start = role * table_size() + int64_t(head) * head_size();
    return tables[role] ? static_cast<const Sum*>(packed) + start : nullptr;
  }
  template <class Sum>
  MMS_INLINE Sum* partial(int part, int sum, int head) const {
    return static_cast<Sum*>(partials) +
           ((int64_t(part) * sums + sum) * heads + head) * head_size();
  }

  // CUDA: a block takes tiles of this many rows, and keeps each row's weights summed by bin.
  static constexpr int kTileRows = 32;
  MMS_INLINE int histogram_size() const { return (3 * walk.length * sums + 3) / 4 * 4; }
  int64_t histogram_bytes() const {
    return int64_t(kTileRows) * histogram_size() * size_of(accumulator_of(dtype));
  }
};

MMS_SIMD_LAUNCHERS(void walk_pairs(const Context&, const PairJob& job);)

// PairWalk's starts, order, partners, bins and partner_rows.
using WalkTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t>;
using QkvTensors = std::array<Tensor, 3>;

// `k` and the tables are optional; `product` says whether <q, k> is a term.
void pair_dot(const WalkTensors& walk, const Tensor& q, const Tensor& k, const Tensor& table_q,
              const Tensor& table_k, bool product, const Tensor& out);
// Fills `out` from the optional `v` and `table`, and `grad_table` from `grad`; each if it is given.
void pair_sum(const WalkTensors& walk, const Tensor& weights, const Tensor& v, const Tensor& table,
              const Tensor& out, const Tensor& grad, const Tensor& grad_table);
void pair_attention(const WalkTensors& walk, const QkvTensors& qkv, const QkvTensors& tables,
                    double scale, const Tensor& out, const Tensor& log_sums);
// Also fills `deltas`, for the keys' turn.
void pair_attention_query_grad(const WalkTensors& walk, const QkvTensors& qkv,
                               const QkvTensors& tables, double scale, const Tensor& grad,
                               const Tensor& log_sums, const Tensor& deltas, const Tensor& out,
                               const Tensor& grad_q, const Tensor& grad_table_q,
                               const Tensor& grad_table_v);
void pair_attention_key_grad(const WalkTensors& walk, const QkvTensors& qkv,
                             const QkvTensors& tables, double scale, const Tensor& grad,
                             const Tensor& log_sums, const Tensor& deltas, const Tensor& grad_k,
                             const Tensor& grad_v, const Tensor& grad_table_k);

template <class Module>
void bind_attention(Module& module) {
  module.def("pair_dot", &pair_dot);
  module.def("pair_sum", &pair_sum);
  module.def("pair_attention", &pair_attention);
  module.def("pair_attention_query_grad", &pair_attention_query_grad);
  module.def("pair_attention_key_grad", &pair_attention_key_grad);
}

}  // namespace mmsparse
