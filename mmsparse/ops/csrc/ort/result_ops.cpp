// Ops that choose and check results.
#include <cmath>
#include <numeric>

#include "boxes/boxes.h"
#include "ort/launchers.h"
#include "ort/ops.h"

namespace mmsparse::ort {
namespace {

Kernel largest(const Attributes&) {
  return [](Run& run) {
    const Tensor& values = run.input(0);
    Call call("values", values);
    call.check(values.ndim > 0, "expected at least one axis");
    call.at_most(values.numel(), INT_MAX / 2, "values");
    Sizes shape(values.shape, values.shape + values.ndim);
    const int64_t length = shape.back(), count = shape.back() = run.count(1);
    call.check(count <= length, "cannot take ", count, " of ", length);
    const Tensor places = run.output(0, shape);
    if (!places.numel()) return;
    const LargestJob job{values.as<float>(), int(values.numel() / length), int(length), int(count),
                         places.as<int64_t>()};
    char* workspace = call.scratch(
        MMS_IF_CUDA(call, cuda::largest_workspace_bytes(job), cpu::largest_workspace_bytes(job)));
    MMS_RUN(call, find_largest, job, workspace);
  };
}

Kernel angles(const Attributes&) {
  return [](Run& run) {
    const Tensor &y = run.input(0), &x = run.input(1);
    const Sizes shape(y.shape, y.shape + y.ndim);
    if (shape != Sizes(x.shape, x.shape + x.ndim)) fail("y and x must have one shape");
    Call call("angles", y);
    float* out = run.output(0, shape).as<float>();
    MMS_RUN(call, find_angles, y.as<float>(), x.as<float>(), out, y.numel());
  };
}

float sum(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0f);
}

// `suppress` of suppression.py for one sample, without its spare rows. Overlaps are found on the
// device. The host, which must learn the number of boxes anyway, chooses among those that stay.
class Suppress {
 public:
  explicit Suppress(const Attributes& attributes)
      : threshold_(attributes.real("score_threshold")),
        iou_(attributes.reals("iou")),
        radii_(attributes.reals("radii")),
        max_in_group_(attributes.integer("max_in_group", 1)),
        max_boxes_(attributes.integer("max_boxes", 1)),
        not_finite_(attributes.text("not_finite")) {
    if (iou_.size() + !radii_.empty() > 1) fail("there may be one iou, or else radii");
  }

  void operator()(Run& run) const {
    const Tensor &boxes = run.input(0), &scores = run.input(1), &velocities = run.input(3);
    const Call call("candidates", scores);
    call.at_most(scores.numel(), INT_MAX / 16, "boxes");
    const int64_t groups = scores.shape[0], size = scores.shape[1];
    call.expect("boxes", boxes, DType::Float32, {groups, size, 7});
    call.expect("labels", run.input(2), DType::Int64, {groups, size});
    call.expect_optional("velocities", velocities, DType::Float32, {groups, size, 2});
    call.check(bool(velocities) == run.has_output(3), "velocities must go in and out, or neither");

    std::vector<uint8_t> stays(scores.numel(), true);
    if (!iou_.empty() && scores.numel()) {
      const Tensor keep = run.scratch(DType::UInt8, {groups, size, 1});
      suppress_boxes(boxes, part_of(scores, 0, {groups, size, 1}), {}, iou_[0], threshold_, true,
                     keep, {});
      stays = run.read<uint8_t>(keep);
    }
    const Candidates found{run.read<float>(boxes), run.read<float>(scores),
                           run.read<int64_t>(run.input(2))};
    if (!std::isfinite(sum(found.boxes) + sum(found.scores))) fail(not_finite_);

    Rows chosen;
    for (int first = 0; first < scores.numel(); first += size) {
      Rows rows;
      for (int row = first; row < first + size; ++row)
        if (stays[row] && found.scores[row] > threshold_) rows.push_back(row);
      found.put_best_first(rows);
      for (const int row : best_of_group(found, rows)) chosen.push_back(row);
    }
    found.put_best_first(chosen);
    chosen.resize(std::min(chosen.size(), max_boxes_));

    const int64_t count = chosen.size();
    write(run, run.output(0, {count, 7}), found.boxes, chosen);
    write(run, run.output(1, {count}), found.scores, chosen);
    write(run, run.output(2, {count}), found.labels, chosen);
    if (velocities) write(run, run.output(3, {count, 2}), run.read<float>(velocities), chosen);
  }

 private:
  using Rows = std::vector<int>;

  struct Candidates {
    std::vector<float> boxes, scores;
    std::vector<int64_t> labels;

    void put_best_first(Rows& rows) const {
      std::stable_sort(rows.begin(), rows.end(),
                       [&](int a, int b) { return scores[a] > scores[b]; });
    }
    float distance(int a, int b) const {
      return std::hypot(boxes[7 * a] - boxes[7 * b], boxes[7 * a + 1] - boxes[7 * b + 1]);
    }
  };

  float radius_of(int64_t label) const {
    if (uint64_t(label) >= radii_.size()) fail("the label ", label, " has no radius");
    return radii_[label];
  }

  Rows best_of_group(const Candidates& found, const Rows& best_first) const {
    Rows kept;
    for (const int row : best_first) {
      if (kept.size() == max_in_group_) break;
      const auto covers = [&](int better) {
        return found.distance(better, row) <= radius_of(found.labels[better]);
      };
      if (radii_.empty() || std::none_of(kept.begin(), kept.end(), covers)) kept.push_back(row);
    }
    return kept;
  }

  template <class T>
  static void write(Run& run, const Tensor& out, const std::vector<T>& field, const Rows& rows) {
    const int64_t width = out.strides[0];
    std::vector<T> values;
    for (const int row : rows)
      values.insert(values.end(), field.begin() + row * width, field.begin() + (row + 1) * width);
    run.copy(out.data, values.data(), values.size() * sizeof(T));
  }

  float threshold_;
  std::vector<float> iou_, radii_;
  size_t max_in_group_, max_boxes_;
  std::string not_finite_;
};

Kernel suppress(const Attributes& attributes) { return Suppress(attributes); }

// Handing values on puts it before whatever relies on the check.
Kernel assert_all(const Attributes& attributes) {
  const std::string message = attributes.text("message");
  return [=](Run& run) {
    const auto holds = run.read<uint8_t>(run.input(1));
    if (std::count(holds.begin(), holds.end(), 0)) fail(message);
    const Tensor& values = run.input(0);
    const Tensor out = run.output(0, Sizes(values.shape, values.shape + values.ndim));
    run.copy(out.data, values.data, bytes_of(values));
  };
}

}  // namespace

std::vector<Op> result_ops() {
  const Port reals{"values", kFloat32, kAny}, integers{"values", kInt64, kAny};
  return {
      {"Largest", {reals, {"count", kInt64, kAny, Port::OnHost}}, {integers}, largest},
      {"Atan2", {{"y", kFloat32, kAny}, {"x", kFloat32, kAny}}, {reals}, angles},
      {"Suppress",
       {{"boxes", kFloat32, 3},
        {"scores", kFloat32, 2},
        {"labels", kInt64, 2},
        {"velocities", kFloat32, 3, Port::Optional}},
       {{"boxes", kFloat32, 2},
        {"scores", kFloat32, 1},
        {"labels", kInt64, 1},
        {"velocities", kFloat32, 2, Port::Optional}},
       suppress},
      {"Assert", {integers, {"conditions", kBool, kAny}}, {integers}, assert_all},
  };
}

}  // namespace mmsparse::ort
