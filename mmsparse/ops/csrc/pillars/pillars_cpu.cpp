#include "common/cpu.h"
#include "pillars/pillars.h"

namespace mmsparse::cpu {

void pillar_map(const Context& context, const PillarJob& job) {
  fill_bytes(context, job.out, 0, job.out_bytes());
  for (int channel = 0; channel < job.channels; ++channel)
    job.fold(channel, [&](const ChannelVector& vector, float otherwise) {
      return read_channel(vector, channel, otherwise);
    });
  parallel_for(context, job.pillars, 256, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const auto pillar = job.pillar(row);
      if (!pillar.count) continue;
      float* out = static_cast<float*>(job.out) + pillar.cell * job.channels;
      for (int channel = 0; channel < job.channels; ++channel)
        out[channel] = job.encode(pillar, channel);
    }
  });
}

}  // namespace mmsparse::cpu
