#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "common/cpu.h"
#include "coords/coords.h"

namespace mmsparse::cpu {
namespace {

constexpr int kRowGrain = 512, kSlotGrain = 4096;

void clear(const Context& context, SiteIndex::Entry* entries, int64_t count) {
  fill_bytes(context, entries, 0xff, count * sizeof(SiteIndex::Entry));
}

template <class Visit>
MMS_INLINE void for_each_bit(uint64_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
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

// Fills a neighbour table. It chains the index's sites anew, by a hash that is linear in the
// coordinates: a neighbour's hash is then its query's plus a constant of the offset, and trying an
// offset costs one addition and one load.
template <int W>
class NeighborSearch {
 public:
  explicit NeighborSearch(const LookupJob& job)
      : job_(job),
        candidates_(job.rule, job.offsets_to_try()),
        bits_(__builtin_ctzll(uint64_t(job.index.mask) + 1) + 1),
        heads_(new int[int64_t(1) << bits_]),
        next_(new int[job.site_count]) {
    // A step along the last axis moves on by 1.618 buckets, and so stays in the cache line.
    factors_[job.rule.axes] = 0xcf1bbcdcbfa53e0a >> (bits_ - 1) | 1;
    for (int k = 0; k < job.offsets_to_try(); ++k) {
      Site<W>& offset = offsets_.emplace_back();
      std::copy_n(job.rule.offsets + k * job.rule.axes, job.rule.axes, offset.at + 1);
      moves_.push_back(job.rule.divide ? -scaled_hash(offset) : hash(offset));
    }
    link_sites();
  }

  void look_up(int begin, int end) const {
    const int *heads = heads_.get(), shift = 64 - bits_;
    const uint64_t* moves = moves_.data();
    Lead leads[64];
    int count = 0;
    for (int row = begin; row < end; ++row) {
      const auto query = job_.queries.load<W>(row);
      const uint64_t start = scaled_hash(query);
      for (const int k : candidates_.from(query)) {
        leads[count++] = {row, k, heads[(start + moves[k]) >> shift]};
        if (count == 64) follow(leads, std::exchange(count, 0));
      }
    }
    follow(leads, count);
  }

 private:
  // Site `id`, or one further down its chain, may be where offset k leads from query `row`.
  struct Lead {
    int row, k, id;
  };

  uint64_t hash(const Site<W>& site) const {
    uint64_t sum = 0;
    for (int j = 0; j < W; ++j) sum += site.at[j] * factors_[j];
    return sum;
  }

  // That of the site times the rule's stride, or divided by it and rounded down.
  uint64_t scaled_hash(const Site<W>& site) const {
    uint64_t sum = site.at[0] * factors_[0];
    for (int j = 1; j < W; ++j) {
      const int at = site.at[j], stride = job_.rule.stride[j];
      const int64_t scaled = !job_.rule.divide ? int64_t(at) * stride
                             : stride <= 2     ? at >> (stride - 1)
                                               : at / stride - (at % stride < 0);
      sum += scaled * factors_[j];
    }
    return sum;
  }

  // On one thread: several would lose more by taking cache lines from each other than they gain.
  void link_sites() {
    const SiteIndex index = job_.index;
    const Coords sites = job_.sites;
    int last = -1;  // spare rows may follow, which are not in the index
    for (int64_t slot = 0; slot <= index.mask; ++slot)
      last = std::max(last, int(index.entries[slot]));
    std::fill_n(heads_.get(), int64_t(1) << bits_, -1);
    for (int id = std::min(last, job_.site_count - 1); id >= 0; --id)
      next_[id] = std::exchange(heads_[hash(sites.load<W>(id)) >> (64 - bits_)], id);
  }

  // All go down their chains together, picked by masks: a branch on each would be hard to guess.
  MMS_CPU_OUTLINED void follow(Lead* leads, int count) const {
    const LookupJob job = job_;
    const Site<W>* offsets = offsets_.data();
    const bool divide = job.rule.divide;
    const Coords coarse = divide ? job.sites : job.queries, fine = divide ? job.queries : job.sites;
    uint64_t open = 0;
    for (int i = count; i--;) open = 2 * open + (leads[i].id >= 0);
    while (open) {
      uint64_t matches = 0;
      for_each_bit(open, [&](int i) {
        const auto [row, k, id] = leads[i];
        const auto from = coarse.load<W>(divide ? id : row), to = fine.load<W>(divide ? row : id);
        int64_t differs = from.at[0] ^ to.at[0];
        for (int j = 1; j < W; ++j)
          differs |= (int64_t(from.at[j]) * job.rule.stride[j] + offsets[k].at[j]) ^ to.at[j];
        matches |= uint64_t(!differs) << i;
      });
      for_each_bit(matches, [&](int i) { job.record(leads[i].row, leads[i].k, leads[i].id); });
      for_each_bit(std::exchange(open, 0) & ~matches, [&](int i) {
        leads[i].id = next_[leads[i].id];
        open |= uint64_t(leads[i].id >= 0) << i;
      });
    }
  }

  const LookupJob& job_;
  const Candidates candidates_;
  const int bits_;  // of a bucket's number
  // The square roots of the first primes, after the point.
  uint64_t factors_[kMaxColumns] = {0x6a09e667f3bcc909, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                    0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                    0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
  std::vector<Site<W>> offsets_;
  std::vector<uint64_t> moves_;  // what each offset adds to a hash
  std::unique_ptr<int[]> heads_, next_;
};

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
  dispatch_columns(job.queries.columns, [&](auto width) {
    const NeighborSearch<width()> search(job);
    parallel_for(context, job.rows.live(), kRowGrain,
                 [&](int begin, int end) { search.look_up(begin, end); });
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
