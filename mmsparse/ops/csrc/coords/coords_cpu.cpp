#include <algorithm>
#include <cstring>

#include "common/cpu.h"
#include "coords/coords.h"

namespace mmsparse::cpu {
namespace {

constexpr int kRowGrain = 1024;

void clear(const Context& context, SiteIndex::Entry* entries, int64_t count) {
  parallel_for(context, count, 1 << 15, [&](int64_t begin, int64_t end) {
    std::fill(entries + begin, entries + end, SiteIndex::kEmpty);
  });
}

}  // namespace

void build_index(const Context& context, const IndexJob& job) {
  clear(context, job.index.entries, int64_t(job.index.mask) + 2);
  dispatch_columns(job.coords.columns, [&](auto width) {
    parallel_for(context, job.rows.live(), 4 * kRowGrain, [&](int begin, int end) {
      for (int row = begin; row < end; ++row) job.add<width()>(row);
    });
  });
}

void neighbor_table(const Context& context, const LookupJob& shared_job) {
  const int live = shared_job.rows.live(), volume = shared_job.rule.volume;
  std::fill(shared_job.table + live * volume, shared_job.table + shared_job.rows.capacity * volume, -1);
  dispatch_columns(shared_job.queries.columns, [&](auto width) {
    parallel_for(context, live, kRowGrain, [&](int begin, int end) {
      const LookupJob job = shared_job;  // a copy cannot alias the table
      for (int row = begin; row < end; ++row) {
        const auto site = job.queries.load<width()>(row);
        for (int k = 0; k < volume; ++k) job.table[row * volume + k] = job.find(site, k);
      }
    });
  });
}

void rank_sites(const Context& context, const SitesJob& job, void*) {
  const int64_t entries = int64_t(job.index.mask) + 1;
  clear(context, job.index.entries, entries);
  dispatch_columns(job.coords.columns, [&](auto width) {
    parallel_for(context, job.rows.live(), kRowGrain, [&](int begin, int end) {
      for (int row = begin; row < end; ++row) {
        const auto site = job.coords.load<width()>(row);
        for (int k = 0; k < job.rule.volume; ++k) job.propose(site, row, k);
      }
    });
  });
  std::fill(job.owners, job.owners + job.words, 0);
  parallel_for(context, entries, 1 << 15, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      const int owner = int(job.index.entries[slot]);
      if (owner >= 0) __atomic_fetch_or(job.owners + owner / 32, 1u << owner % 32, __ATOMIC_RELAXED);
    }
  });
  job.ranks[0] = 0;
  for (int word = 0; word < job.words; ++word)
    job.ranks[word + 1] = job.ranks[word] + __builtin_popcount(job.owners[word]);
}

void write_sites(const Context& context, const SitesJob& job, const SitesOutput& out) {
  dispatch_columns(job.coords.columns, [&](auto width) {
    parallel_for(context, job.words, 2048, [&](int begin, int end) {
      for (int word = begin; word < end; ++word) {
        unsigned row = job.ranks[word];
        for (uint32_t bits = job.owners[word]; bits; bits &= bits - 1)
          out.write<width()>(job, word * 32 + __builtin_ctz(bits), int(row++));
      }
    });
  });
}

}  // namespace mmsparse::cpu
