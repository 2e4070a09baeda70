#include <algorithm>
#include <vector>

#include "common/cpu.h"
#include "coords/coords.h"

namespace mmsparse::cpu {
namespace {

constexpr int kRowGrain = 512, kSlotGrain = 4096;

void clear(const Context& context, SiteIndex::Entry* entries, int64_t count) {
  fill_bytes(context, entries, 0xff, count * sizeof(SiteIndex::Entry));
}

// The offsets that can lead anywhere from a site. Halving an axis rules out those of the wrong
// parity, which is most of them.
class Candidates {
 public:
  Candidates(const Rule& rule, int offsets) {
    for (int j = 0; j < rule.axes; ++j)
      halved_ |= (rule.divide && rule.stride[j + 1] % 2 == 0) << j;
    by_parity_.resize(halved_ + 1);
    for (int k = 0; k < offsets; ++k)
      by_parity_[parity(rule.offsets + k * rule.axes, rule.axes)].push_back(k);
  }

  template <int W>
  const std::vector<int>& from(const Site<W>& site) const {
    return by_parity_[parity(site.at + 1, W - 1)];
  }

 private:
  int parity(const int* values, int axes) const {
    int bits = 0;
    for (int j = 0; j < axes; ++j) bits |= (values[j] & 1) << j;
    return bits & halved_;
  }

  int halved_ = 0;
  std::vector<std::vector<int>> by_parity_;
};

// Lookups are queued, so that their entries arrive in the cache before they are read.
template <int W>
void look_up_rows(const LookupJob job, const Candidates& candidates, int begin, int end) {
  struct Pending {
    Site<W> site;
    SiteIndex::Probe probe;
    int row, k;
  } queue[64];
  int queued = 0;
  const auto resolve = [&] {
    int kept = 0;
    for (int i = 0; i < queued; ++i) {  // most miss at once, which need not cost a branch
      queue[kept] = queue[i];
      kept += job.index.entries[queue[i].probe.slot & job.index.mask] != SiteIndex::kEmpty;
    }
    for (int i = 0; i < kept; ++i)
      job.record(queue[i].row, queue[i].k, job.find(queue[i].site, queue[i].probe));
    queued = 0;
  };
  for (int row = begin; row < end; ++row) {
    const auto query = job.queries.load<W>(row);
    for (const int k : candidates.from(query)) {
      Site<W> site = query;
      if (!job.rule.step(site, k)) continue;
      const auto probe = SiteIndex::probe_for(site);
      __builtin_prefetch(job.index.entries + (probe.slot & job.index.mask));
      queue[queued++] = {site, probe, row, k};
      if (queued == int(std::size(queue))) resolve();
    }
  }
  resolve();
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

void neighbor_table(const Context& context, const LookupJob& job) {
  fill_bytes(context, job.table, 0xff, job.cells() * sizeof(int));
  const Candidates candidates(job.rule, job.offsets_to_try());
  dispatch_columns(job.queries.columns, [&](auto width) {
    parallel_for(context, job.rows.live(), kRowGrain,
                 [&](int begin, int end) { look_up_rows<width()>(job, candidates, begin, end); });
  });
}

void rank_sites(const Context& context, const SitesJob& job, void*) {
  const int64_t entries = int64_t(job.index.mask) + 1;
  clear(context, job.index.entries, entries);
  const Candidates candidates(job.rule, job.rule.volume);
  dispatch_columns(job.coords.columns, [&](auto width) {
    parallel_for(context, job.rows.live(), kRowGrain, [&](int begin, int end) {
      for (int row = begin; row < end; ++row) {
        const auto site = job.coords.load<width()>(row);
        for (const int k : candidates.from(site)) job.propose(site, row, k);
      }
    });
  });
  std::fill(job.owners, job.owners + job.words, 0);
  parallel_for(context, entries, kSlotGrain, [&](int64_t begin, int64_t end) {
    int found[kSlotGrain], count = 0;
    for (int64_t slot = begin; slot < end; ++slot)
      count += (found[count] = int(job.index.entries[slot])) >= 0;
    for (int i = 0; i < count; ++i)
      __atomic_fetch_or(job.owners + found[i] / 32, 1u << found[i] % 32, __ATOMIC_RELAXED);
  });
  job.pass_on_fault();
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

void corner_table(const Context& context, const CornerJob& job) {
  dispatch_columns(job.sites.columns, [&](auto width) {
    constexpr int W = width();
    parallel_for(context, int64_t(job.count) << job.axes(), 4096, [&](int64_t begin, int64_t end) {
      for (int64_t cell = begin; cell < end; ++cell)
        job.wide ? job.find<double, W>(cell) : job.find<float, W>(cell);
    });
  });
}

}  // namespace mmsparse::cpu
