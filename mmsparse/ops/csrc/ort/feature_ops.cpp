// Ops on rows of features.
#include <numeric>

#include "conv/conv.h"
#include "dense/dense.h"
#include "ort/ops.h"
#include "segment/segment.h"
#include "window/window.h"

namespace mmsparse::ort {
namespace {

Tensor unless_empty(const Tensor& tensor) { return tensor.numel() ? tensor : Tensor{}; }

Kernel sparse_conv(const Attributes& attributes) {
  const bool relu = attributes.flag("relu");
  return [=](Run& run) {
    const Tensor &features = run.input(0), &weight = run.input(1), &table = run.input(2);
    const Tensor &scale = run.input(3), &shift = run.input(4), &residual = run.input(5);
    const Tensor order = unless_empty(run.input(6)), tiles = unless_empty(run.input(7));
    const Tensor out = run.output(0, {table.shape[0], weight.shape[0]});
    conv(features, weight, int(WeightUse::Plain), table, order, tiles, {}, false, out, {}, scale,
         shift, {}, {}, 0, residual, relu);
  };
}

Kernel sparse_sum_pool(const Attributes& attributes) {
  const bool average = attributes.flag("average");
  return [=](Run& run) {
    const Tensor &features = run.input(0), &table = run.input(1);
    sum_pool(features, table, {}, average, run.output(0, {table.shape[0], features.shape[1]}), {});
  };
}

// The result has the axes (batch, *extents, channels), taken in `order`.
Kernel to_dense(const Attributes& attributes) {
  const Sizes bounds = attributes.integers("bounds", 0), order = attributes.integers("order", 0);
  Sizes axes(bounds.size() + 1);
  std::iota(axes.begin(), axes.end(), 0);
  if (axes.size() > Tensor::kMaxDims ||
      !std::is_permutation(axes.begin(), axes.end(), order.begin(), order.end()))
    fail("the attribute order must name each of the bounds and the channels once");
  return [=](Run& run) {
    const Tensor& features = run.input(0);
    Sizes shape;
    for (const size_t axis : order)
      shape.push_back(axis < bounds.size() ? bounds[axis] : features.shape[1]);
    const Tensor out = run.output(0, shape);
    Tensor grid = out;
    for (int i = 0; i < out.ndim; ++i) {
      grid.shape[order[i]] = out.shape[i];
      grid.strides[order[i]] = out.strides[i];
    }
    run.fill_zeros(out);
    copy_sites(features, run.input(1), {}, grid, true);
  };
}

Kernel gather_rows(const Attributes&) {
  return [](Run& run) {
    const Tensor &features = run.input(0), &rows = run.input(1);
    Sizes shape(rows.shape, rows.shape + rows.ndim);
    shape.push_back(features.shape[1]);
    const Tensor out = part_of(run.output(0, shape), 0, {rows.numel(), features.shape[1]});
    segment_broadcast(part_of(rows, 0, {rows.numel()}), features, {}, "copy", out);
  };
}

Kernel reduce_segments(const Attributes& attributes) {
  const std::string reduction = attributes.text("reduction");
  return [=](Run& run) {
    const Tensor &features = run.input(0), &ids = run.input(1);
    const int64_t count = run.count(2);
    const Tensor out = run.output(0, {count, features.shape[1]});
    const Tensor order = run.scratch(DType::Int32, {ids.shape[0]});
    const Tensor starts = run.scratch(DType::Int32, {count + 2});
    group_segments(ids, order, starts);
    segment_reduce(ids, order, starts, features, reduction, out, {});
  };
}

}  // namespace

std::vector<Op> feature_ops() {
  const Port features{"features", kFeatures, 2}, table{"table", kInt32, 2};
  return {
      {"SparseConv",
       {features,
        {"weight", kFeatures, kAny},
        table,
        {"scale", kFloat32, 1, Port::Optional},
        {"shift", kFloat32, 1, Port::Optional},
        {"residual", kFeatures, 2, Port::Optional},
        {"order", kInt32, 1, Port::Optional},
        {"tiles", kInt32, 1, Port::Optional}},
       {features},
       sparse_conv},
      {"SparseSumPool", {features, table}, {features}, sparse_sum_pool},
      {"ToDense", {features, {"sites", kInt32, 2}}, {{"grid", kFeatures, kAny}}, to_dense},
      {"GatherRows", {features, {"rows", kInt32, kAny}}, {{"out", kFeatures, kAny}}, gather_rows},
      {"ReduceSegments",
       {features, {"ids", kInt32, 1}, {"count", kInt64, kAny, Port::OnHost}},
       {features},
       reduce_segments},
  };
}

}  // namespace mmsparse::ort
