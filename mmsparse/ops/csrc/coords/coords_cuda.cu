#include "common/cuda.cuh"
#include "common/primitives.h"
#include "coords/coords.h"
#include "maps/fill.cuh"

namespace mmsparse::cuda {
namespace {

template <int W>
__global__ void index_kernel(const IndexJob job) {
  const int row = item_index();
  if (row < job.rows.live()) job.add<W>(row);
}

template <int W>
__global__ void lookup_kernel(const LookupJob job) {
  const unsigned item = item_index(), tried = job.offsets_to_try();
  const int row = item / tried, k = item % tried;
  if (row >= job.rows.capacity) return;
  int found = -1;
  if (row < job.rows.live()) {
    Site<W> site = job.queries.load<W>(row);
    if (job.rule.step(site, k)) found = job.find(site, SiteIndex::probe_for(site));
  }
  if (found >= 0 || job.mode == Lookup::Gather) job.record(row, k, found);
}

// Halving an axis rules out the offsets of the wrong parity, which is most of them. The kernels
// for such rules give each row a few threads, which share out the others.
bool halves(const Rule& rule) {
  return rule.divide && std::any_of(rule.stride, rule.stride + kMaxColumns,
                                    [](int stride) { return stride % 2 == 0; });
}

// Of those threads, a power of two: one for each offset that is left, or two if rows are few.
int row_thread_bits(const Context& context, const Rule& rule, int rows) {
  int left = rule.volume, bits = 0;
  for (const int stride : rule.stride) left = stride % 2 ? left : (left + 1) / 2;
  while (bits < 2 && 1 << bits < left) ++bits;
  return bits + (bits && rows < 256 * context.multiprocessors);
}

// Calls visit(site, row, k). Every thread of the warp must come here.
template <int W, class Visit>
__device__ __forceinline__ void for_each_candidate(const Coords& coords, int live, const Rule& rule,
                                                   int thread_bits, Visit visit) {
  const int lane = threadIdx.x % 32, row = item_index() >> thread_bits, threads = 1 << thread_bits;
  const Site<W> site = row < live ? coords.load<W>(row) : Site<W>{};
  for (int first = 0; first < rule.volume; first += 32) {
    const int own = min(first + lane, rule.volume - 1);
    uint32_t left = __ballot_sync(kAllLanes, own == first + lane);
    MMS_UNROLL
    for (int j = 1; j < W; ++j) {
      if (rule.stride[j] % 2) continue;
      const uint32_t odd = __ballot_sync(kAllLanes, rule.offsets[own * rule.axes + j - 1] & 1);
      left &= site.at[j] & 1 ? odd : ~odd;
    }
    if (row >= live) continue;
    const auto skip = [&](int count) {
      MMS_UNROLL
      for (int i = 0; i < 8; ++i)
        if (i < count) left &= left - 1;
    };
    skip(lane & (threads - 1));
    while (left) {
      visit(site, row, first + __ffs(left) - 1);
      skip(threads);
    }
  }
}

template <int W>
__global__ void lookup_halving_kernel(const LookupJob job, int thread_bits) {
  for_each_candidate<W>(job.queries, job.rows.live(), job.rule, thread_bits,
                        [&](Site<W> site, int row, int k) {
                          if (job.rule.step(site, k))
                            job.record(row, k, job.find(site, SiteIndex::probe_for(site)));
                        });
}

// Both proposing kernels also clear the owner bits and their counts, which saves a launch.
template <int W>
__global__ void propose_halving_kernel(const SitesJob job, int thread_bits) {
  for (int64_t word = item_index(); word <= job.words; word += int64_t(gridDim.x) * kBlock) {
    if (word < job.words) job.owners[word] = 0;
    job.ranks[word] = 0;
  }
  for_each_candidate<W>(job.coords, job.rows.live(), job.rule, thread_bits,
                        [&](const Site<W>& site, int row, int k) { job.propose(site, row, k); });
}

template <int W>
__global__ void propose_kernel(const SitesJob job) {
  const unsigned candidate = item_index(), volume = job.rule.volume;
  if (candidate < job.words) job.owners[candidate] = 0;
  if (candidate <= job.words) job.ranks[candidate] = 0;
  const int row = candidate / volume;
  if (row < job.rows.live()) job.propose(job.coords.load<W>(row), row, candidate % volume);
}

__global__ void mark_owners_kernel(const SitesJob job) {
  const int64_t slot = item_index();
  if (slot == 0) job.pass_on_fault();
  if (slot > job.index.mask) return;
  const int owner = int(job.index.entries[slot]);
  if (owner < 0) return;
  atomicOr(job.owners + owner / 32, 1u << owner % 32);
  atomicAdd(job.ranks + owner / 32, 1);
}

// Four threads share a word of owner bits.
template <int W>
__global__ void write_sites_kernel(const SitesJob job, const SitesOutput out) {
  const int word = item_index() / 4, first_bit = threadIdx.x % 4 * 8;
  if (word >= job.words) return;
  const uint32_t owners = job.owners[word];
  int row = job.ranks[word] + __popc(owners & ((1u << first_bit) - 1));
  for (uint32_t bits = owners & 0xffu << first_bit; bits; bits &= bits - 1)
    out.write<W>(job, word * 32 + __ffs(bits) - 1, row++);
}

template <class T, int W>
__global__ void corner_kernel(const CornerJob job) {
  if (item_index() >> job.axes() < job.count) job.find<T, W>(item_index());
}

}  // namespace

void build_index(const Context& context, const IndexJob& job) {
  fill_empty(context, job.index.entries, (int64_t(job.index.mask) + 2) * 8);
  dispatch_columns(job.coords.columns, [&](auto width) {
    launch_items(context, index_kernel<width()>, job.rows.capacity, job);
  });
}

void neighbor_table(const Context& context, const LookupJob& job) {
  const bool halving = halves(job.rule) && job.mode != Lookup::Mirror;
  if (halving || job.mode != Lookup::Gather)
    fill_empty(context, job.table, job.cells() * sizeof(int));
  const int64_t rows = job.rows.capacity;
  const int bits = row_thread_bits(context, job.rule, job.rows.capacity);
  dispatch_columns(job.queries.columns, [&](auto width) {
    if (halving)
      return launch_items(context, lookup_halving_kernel<width()>, rows << bits, job, bits);
    launch_items(context, lookup_kernel<width()>, rows * job.offsets_to_try(), job);
  });
}

void rank_sites(const Context& context, const SitesJob& job, void* scan_workspace) {
  const int64_t entries = int64_t(job.index.mask) + 1;
  fill_empty(context, job.index.entries, entries * 8);
  const int64_t rows = job.rows.capacity;
  const int bits = row_thread_bits(context, job.rule, job.rows.capacity);
  dispatch_columns(job.coords.columns, [&](auto width) {
    if (halves(job.rule))
      return launch_items(context, propose_halving_kernel<width()>, (rows << bits) + 1, job, bits);
    launch_items(context, propose_kernel<width()>, rows * job.rule.volume + 1, job);
  });
  launch_items(context, mark_owners_kernel, entries, job);
  exclusive_sum(context, job.ranks, job.ranks, job.words + 1, scan_workspace);
}

void write_sites(const Context& context, const SitesJob& job, const SitesOutput& out) {
  dispatch_columns(job.coords.columns, [&](auto width) {
    launch_items(context, write_sites_kernel<width()>, int64_t(job.words) * 4, job, out);
  });
}

void corner_table(const Context& context, const CornerJob& job) {
  dispatch_columns(job.sites.columns, [&](auto width) {
    constexpr int W = decltype(width)::value;
    launch_items(context, job.wide ? corner_kernel<double, W> : corner_kernel<float, W>,
                 int64_t(job.count) << job.axes(), job);
  });
}

}  // namespace mmsparse::cuda
