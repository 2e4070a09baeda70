#include "common/warp.cuh"
#include "pillars/pillars.h"

namespace mmsparse::cuda {
namespace {

__global__ void fold_kernel(const PillarJob job) {
  const int channel = int(item_index());
  if (channel >= job.channels) return;
  job.fold(channel, [&](const ChannelVector& vector, float otherwise) {
    return read_channel(vector, channel, otherwise);
  });
}

// A warp for each pillar.
__global__ void encode_pillars_kernel(const PillarJob job) {
  const int64_t row = item_index() / kWarp;
  if (row >= job.pillars) return;
  const auto pillar = job.pillar(row);
  if (!pillar.count) return;
  for (int channel = lane_index(); channel < job.channels; channel += kWarp)
    store_as(job.out, job.dtype, pillar.cell * job.channels + channel, job.encode(pillar, channel));
}

}  // namespace

void pillar_map(const Context& context, const PillarJob& job) {
  fill_bytes(context, job.out, 0, job.out_bytes());
  launch_items(context, fold_kernel, job.channels, job);
  launch_items(context, encode_pillars_kernel, int64_t(job.pillars) * kWarp, job);
}

}  // namespace mmsparse::cuda
