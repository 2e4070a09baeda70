// Compiled for each instruction set, since only the wider ones can round in one instruction.
#include "attention/stratified.h"
#include "common/cpu.h"

namespace mmsparse::MMS_ISA {

void stratified_cells(const Context& context, const WindowCellJob& job) {
  parallel_for(context, job.items(), 4096, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) job.visit(i);
  });
}

void stratified_pairs(const Context& context, const StratifiedJob& shared_job, bool list) {
  parallel_for(context, shared_job.count, 256, [&](int begin, int end) {
    const StratifiedJob job = shared_job;  // a copy cannot alias the output
    for (int query = begin; query < end; ++query) {
      const StratifiedJob::Candidates all = job.candidates(query);
      if (list) {
        int64_t pair = job.offsets[query];
        for (int i = 0; i < all.total; ++i)
          if (const int key = job.key(all, i); key >= 0) job.write(pair++, query, key);
        continue;
      }
      int found = all.total;
      if (!job.hopeless(all))
        for (int i = all.small; i < all.total; ++i) found -= job.key(all, i) < 0;
      job.counts[query] = found;
    }
  });
}

}  // namespace mmsparse::MMS_ISA
