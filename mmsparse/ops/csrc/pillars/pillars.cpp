#include "pillars/pillars.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {

void pillar_map(const Tensor& points, const Tensor& coords, const Tensor& counts,
                const Tensor& origin, const Tensor& step, const Tensor& weight, const Tensor& gamma,
                const Tensor& beta, const Tensor& mean, const Tensor& variance, double eps,
                const Tensor& out) {
  Call call("pillar_map", points);
  PillarJob job{};
  call.expect("points", points, DType::Float32, {kAny, kAny, kAny});
  call.check(points.shape[2] >= 3, "points must start with x, y and z, got ", points.shape[2],
             " columns");
  job.pillars = call.rows(points).capacity;
  job.slots = call.at_most(points.shape[1], INT_MAX, "points in a pillar");
  job.values = call.at_most(points.shape[2], kMaxChannels, "values in a point");
  call.expect("coords", coords, DType::Int32, {job.pillars, 4});
  call.expect("num_points", counts, DType::Int32, {job.pillars});
  call.expect("origin", origin, DType::Float32, {3});
  call.expect("step", step, DType::Float32, {3});
  call.expect("weight", weight, DType::Float32, {kAny, job.values + 6});
  job.channels = call.at_most(weight.shape[0], kMaxChannels, "channels");
  job.norm = {{},
              call.channel_vector("the norm's weight", gamma, job.channels),
              call.channel_vector("the norm's bias", beta, job.channels),
              call.channel_vector("running_mean", mean, job.channels),
              call.channel_vector("running_var", variance, job.channels),
              eps};
  job.dtype = call.on_cuda() ? call.floating("out", out) : DType::Float32;
  call.expect("out", out, job.dtype, {kAny, kAny, kAny, job.channels});
  if (!out.numel()) return;
  job.samples = call.at_most(out.shape[0], INT_MAX, "samples");
  job.height = call.at_most(out.shape[1], INT_MAX, "cells along y");
  job.width = call.at_most(out.shape[2], INT_MAX, "cells along x");
  job.points = points.as<float>();
  job.coords = coords.as<int>();
  job.counts = counts.as<int>();
  job.origin = origin.as<float>();
  job.step = step.as<float>();
  job.weight = weight.as<float>();
  job.folded = call.scratch<float>(int64_t(job.values + 4) * job.channels);
  job.out = call.to_fill(out);
  MMS_RUN(call, pillar_map, job);
}

}  // namespace mmsparse
