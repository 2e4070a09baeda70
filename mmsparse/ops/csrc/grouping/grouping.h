// Features gathered through a table of neighbours, and their gradients. Indices are int32, and one
// that is out of range stands for a point whose features are zero.
#pragma once

#include "common/tensor.h"

namespace mmsparse {

// Batched: features (B, C, N), indices (B, P) or (B, P, K) and columns (B, C, P) or (B, C, P, K).
// With weights, shaped as the indices, the last axis of the indices is summed over.
// Stacked, with both counts: features (N, C), indices (P, K) and columns (P, C, K).
void gather_columns(const Tensor& features, const Tensor& indices, const Tensor& weights,
                    const Tensor& feature_counts, const Tensor& index_counts,
                    const Tensor& columns);
// The adjoint, which fills `features`.
void scatter_columns(const Tensor& features, const Tensor& indices, const Tensor& weights,
                     const Tensor& feature_counts, const Tensor& index_counts,
                     const Tensor& columns);

// out[i, t] = source[idx[i, t]], or with `own`, own[i] - source[idx[i, t]].
void neighbour_rows(const Tensor& own, const Tensor& source, const Tensor& idx, const Tensor& out);
// The adjoint of the former: `sums` (n, c) gets the `rows` (m, K, c) of each point's edges.
void scatter_rows(const Tensor& rows, const Tensor& idx, const Tensor& sums);

// With `statistics`, (2, n, g), the weights go through a softmax; it gets the peak and inverse sum.
void vector_aggregate(const Tensor& value, const Tensor& position, const Tensor& weight,
                      const Tensor& idx, const Tensor& statistics, const Tensor& out);
// Here and below, a gradient that is None is not computed.
void vector_aggregate_backward(const Tensor& value, const Tensor& position, const Tensor& weight,
                               const Tensor& idx, const Tensor& statistics, const Tensor& grad,
                               const Tensor& grad_value, const Tensor& grad_position,
                               const Tensor& grad_weight);

void assign_score_withk_forward(const Tensor& scores, const Tensor& points, const Tensor& centres,
                                const Tensor& idx, const Tensor& out);
void assign_score_withk_backward(const Tensor& scores, const Tensor& points, const Tensor& centres,
                                 const Tensor& idx, const Tensor& grad, const Tensor& grad_scores,
                                 const Tensor& grad_points, const Tensor& grad_centres);

template <class Module>
void bind_grouping(Module& module) {
  module.def("gather_columns", &gather_columns);
  module.def("scatter_columns", &scatter_columns);
  module.def("neighbour_rows", &neighbour_rows);
  module.def("scatter_rows", &scatter_rows);
  module.def("vector_aggregate", &vector_aggregate);
  module.def("vector_aggregate_backward", &vector_aggregate_backward);
  module.def("assign_score_withk_forward", &assign_score_withk_forward);
  module.def("assign_score_withk_backward", &assign_score_withk_backward);
}

}  // namespace mmsparse
