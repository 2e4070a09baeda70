#include "common/cpu.h"
#include "dense/dense.h"

namespace mmsparse::cpu {

void copy_sites(const Context& context, const DenseJob& shared_job) {
  shared_job.dispatch([&](auto zero) {
    parallel_for(context, shared_job.rows.live(), 512, [&](int begin, int end) {
      const DenseJob job = shared_job;  // a copy cannot alias the values
      for (int row = begin; row < end; ++row) {
        const int64_t place = job.place_of(row);
        for (int channel = 0; channel < job.channels; ++channel)
          job.copy<decltype(zero)>(row, place, channel);
      }
    });
  });
}

}  // namespace mmsparse::cpu
