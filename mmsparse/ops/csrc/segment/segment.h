// Rows grouped by an id: reductions and norms over each group, and copies back to its rows.
#pragma once

#include <string>

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

// Segment s holds members order[starts[s]] to order[starts[s + 1] - 1], in rising order. Members
// whose id is out of range make up one segment more, number `count`.
struct Grouping {
  const int* ids;  // (members,)
  int *order, *starts;
  int members, count;

  MMS_INLINE int segment_of(int member) const {
    return in_range(ids[member], count) ? ids[member] : count;
  }
  MMS_INLINE int start_of(int segment) const {
    return in_range(starts[segment], members) ? starts[segment] : members;
  }
  MMS_INLINE int member_at(int position) const {
    return in_range(order[position], members) ? order[position] : 0;
  }
};

// What a sweep over the segments does; sweeps.h has the arithmetic.
enum class Sweep { Sum, WeightedSum, Max, Spread, ProductGrad, Moments, Norm, NormSums, NormGrad };

struct SweepJob : Grouping {
  Sweep sweep;
  DType dtype;
  int channels;
  const void *x, *y;  // (members, channels)
  int64_t pitch;      // between the rows of x
  void* out;          // (members, channels)
  const void* given;  // (count, channels)
  void* result;       // (count, channels)
  int* winners;       // optional, (count, channels)
  bool average;
  // These three are of the accumulator type.
  const void* weights;      // (members,)
  void *statistics, *sums;  // (2, count, channels)
  int fan;                  // with weights, this many members share a row of x
  ChannelVector gamma, beta;
  double eps;

  // Segments are cut into pieces of `span` members, so that long ones are shared out.
  int span, chunks;
  int lanes, slots;  // CUDA: a piece's threads, across its channels and down its rows
  void* partials;    // (2, 2 * chunks, channels) of the accumulator's size
};

enum class Combine { Copy, Add, Multiply, Weigh };

// out[row] = source[ids[row]], alone or combined with x[row]. Weigh sums `fan` weighted rows.
struct GatherJob {
  Combine combine;
  DType dtype;
  int rows, sources, channels, fan;
  const int* ids;  // (rows, fan); null copies the rows in place
  const void *source, *x, *weights;
  void* out;
  int64_t pitch;  // between the rows of out
};

// clang-format off
MMS_LAUNCHERS(
    int64_t segment_workspace_bytes(const Grouping& job);
    void group_segments(const Context&, const Grouping& job, void* workspace);)
MMS_SIMD_LAUNCHERS(
    void sweep_segments(const Context&, const SweepJob& job);
    void gather_rows(const Context&, const GatherJob& job);)
// clang-format on

// Below, `ids` and `order` are (members,), and `starts` is (count + 2,).
void group_segments(const Tensor& ids, const Tensor& order, const Tensor& starts);
// `reduction` is sum, mean or max. The rows of `x` may lie apart.
void segment_reduce(const Tensor& ids, const Tensor& order, const Tensor& starts, const Tensor& x,
                    const std::string& reduction, const Tensor& result, const Tensor& winners);
void segment_reduce_backward(const Tensor& ids, const Tensor& order, const Tensor& starts,
                             const Tensor& grad, bool average, const Tensor& winners,
                             const Tensor& grad_x);
// `op` is copy, add, multiply or concatenate.
void segment_broadcast(const Tensor& ids, const Tensor& rows, const Tensor& x,
                       const std::string& op, const Tensor& out);
void segment_multiply_backward(const Tensor& ids, const Tensor& order, const Tensor& starts,
                               const Tensor& grad, const Tensor& rows, const Tensor& x,
                               const Tensor& grad_rows, const Tensor& grad_x);
// `statistics` gets each segment's mean and inverse standard deviation.
void instance_norm(const Tensor& ids, const Tensor& order, const Tensor& starts, const Tensor& x,
                   const Tensor& gamma, const Tensor& beta, double eps, const Tensor& out,
                   const Tensor& statistics);
// `sums` gets each segment's share of the gradients of beta and gamma.
void instance_norm_backward(const Tensor& ids, const Tensor& order, const Tensor& starts,
                            const Tensor& x, const Tensor& grad, const Tensor& gamma,
                            const Tensor& statistics, const Tensor& grad_x, const Tensor& sums);
void weighted_gather(const Tensor& source, const Tensor& rows, const Tensor& weights,
                     const Tensor& out);
void weighted_scatter(const Tensor& ids, const Tensor& order, const Tensor& starts, const Tensor& x,
                      const Tensor& weights, const Tensor& result);

template <class Module>
void bind_segment(Module& module) {
  module.def("group_segments", &group_segments);
  module.def("segment_reduce", &segment_reduce);
  module.def("segment_reduce_backward", &segment_reduce_backward);
  module.def("segment_broadcast", &segment_broadcast);
  module.def("segment_multiply_backward", &segment_multiply_backward);
  module.def("instance_norm", &instance_norm);
  module.def("instance_norm_backward", &instance_norm_backward);
  module.def("weighted_gather", &weighted_gather);
  module.def("weighted_scatter", &weighted_scatter);
}

}  // namespace mmsparse
