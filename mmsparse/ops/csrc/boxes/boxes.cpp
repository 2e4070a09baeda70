#include "boxes/boxes.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {
namespace {

Reals read_reals(const Call& call, const char* name, const Tensor& tensor, Shape shape) {
  call.expect(name, tensor, accumulator_of(tensor.dtype), shape);
  return {tensor.data, tensor.dtype == DType::Float64};
}

BoxRows read_boxes(const Call& call, const char* name, const Tensor& boxes, Shape shape,
                   bool clockwise) {
  const Reals values = read_reals(call, name, boxes, shape);
  const int64_t columns = boxes.shape[boxes.ndim - 1];
  call.check(columns == 5 || columns == 7, name, " must have 5 or 7 columns, got ", columns);
  const int64_t count = boxes.numel() / columns;
  call.check(count <= INT_MAX / 2, count, " boxes are more than the limit of ", INT_MAX / 2);
  return {values, count, int(columns), clockwise};
}

}  // namespace

void box_overlaps(const Tensor& first, const Tensor& second, bool over_first, bool clockwise,
                  const Tensor& out) {
  Call call("box_overlaps", first);
  OverlapJob job{};
  job.aligned = out.ndim == 1;
  job.first = read_boxes(call, "the first set of boxes", first, {kAny, kAny}, clockwise);
  job.second = read_boxes(call, "the second set of boxes", second,
                          {job.aligned ? job.first.count : kAny, job.first.columns}, clockwise);
  job.kind = job.first.columns == 7 ? Overlap::Iou3d : over_first ? Overlap::Iof : Overlap::Iou;
  job.out = job.aligned ? read_reals(call, "out", out, {job.first.count})
                        : read_reals(call, "out", out, {job.first.count, job.second.count});
  if (!out.numel()) return;
  job.boxes = call.scratch<ScreenedBox>(job.first.count + job.second.count);
  MMS_RUN(call, box_overlaps, job);
}

void points_in_boxes(const Tensor& points, const Tensor& boxes, const Tensor& out) {
  Call call("points_in_boxes", points);
  InsideJob job{};
  job.points = read_reals(call, "points", points, {kAny, kAny, 3});
  job.samples = points.shape[0];
  job.points_each = points.shape[1];
  job.rows = read_boxes(call, "boxes", boxes, {job.samples, kAny, 7}, true);
  job.boxes_each = int(boxes.shape[1]);
  job.all = out.ndim == 3;
  if (job.all)
    call.expect("out", out, DType::Int32, {job.samples, job.points_each, boxes.shape[1]});
  else
    call.expect("out", out, DType::Int32, {job.samples, job.points_each});
  if (!out.numel()) return;
  job.out = out.as<int>();
  job.boxes = call.scratch<ScreenedBox>(job.rows.count);
  MMS_RUN(call, points_in_boxes, job);
}

void suppress_boxes(const Tensor& boxes, const Tensor& scores, const Tensor& labels,
                    double iou_threshold, std::optional<double> score_threshold, bool clockwise,
                    const Tensor& keep, const Tensor& kept) {
  Call call("nms", boxes);
  NmsJob job{};
  job.rows = read_boxes(call, "boxes", boxes, {kAny, kAny, kAny}, clockwise);
  const int64_t samples = boxes.shape[0], count = boxes.shape[1], classes = scores.shape[2];
  job.scores = read_reals(call, "scores", scores, {samples, count, kAny});
  call.check(count <= kMaxNmsBoxes, count, " boxes are more than the limit of ", kMaxNmsBoxes,
             "; keep the best by score first");
  call.check(scores.numel() <= INT_MAX / 2 && samples * classes <= INT_MAX / 2,
             "there are more scores than the limit of ", INT_MAX / 2);
  call.check(iou_threshold >= 0, "iou_threshold must be 0 or more, got ", iou_threshold);
  call.check(!std::isnan(score_threshold.value_or(0)), "score_threshold must not be NaN");
  call.expect_optional("labels", labels, DType::Int64, {samples, count});
  call.expect_optional("keep", keep, DType::UInt8, {samples, count, classes});
  call.expect_optional("kept", kept, DType::Int64, {samples * classes, count + 1});
  job.labels = labels.as<int64_t>();
  job.groups = int(samples * classes);
  job.count = int(count);
  job.classes = int(classes);
  job.iou_threshold = iou_threshold;
  job.rounded_iou_threshold = float(iou_threshold);
  job.thresholded = score_threshold.has_value();
  job.score_threshold = score_threshold.value_or(0);
  if (!job.scores.wide) job.score_threshold = float(job.score_threshold);  // as `scores > t` does
  job.keep = keep.as<uint8_t>();
  job.kept = kept.as<int64_t>();
  if (!job.groups) return;
  const int64_t workspace_each = call.on_cuda() ? job.words() * 4 : sizeof(NmsJob::Ranked);
  job.candidates = reinterpret_cast<Candidate*>(
      call.scratch(scores.numel() * (sizeof(Candidate) + workspace_each)));
  MMS_RUN(call, suppress_boxes, job, job.candidates + scores.numel());
}

}  // namespace mmsparse
