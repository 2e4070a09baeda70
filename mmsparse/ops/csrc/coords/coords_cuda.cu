#include "common/cuda.cuh"
#include "common/primitives.h"
#include "coords/coords.h"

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

// Also clears the owner bits and their counts, which saves a launch.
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

}  // namespace

void build_index(const Context& context, const IndexJob& job) {
  fill_bytes(context, job.index.entries, 0xff, (int64_t(job.index.mask) + 2) * 8);
  dispatch_columns(job.coords.columns, [&](auto width) {
    launch_items(context, index_kernel<width()>, job.rows.capacity, job);
  });
}

void neighbor_table(const Context& context, const LookupJob& job) {
  if (job.mode != Lookup::Gather) fill_bytes(context, job.table, 0xff, job.cells() * sizeof(int));
  dispatch_columns(job.queries.columns, [&](auto width) {
    launch_items(context, lookup_kernel<width()>, job.rows.capacity * job.offsets_to_try(), job);
  });
}

void rank_sites(const Context& context, const SitesJob& job, void* scan_workspace) {
  const int64_t entries = int64_t(job.index.mask) + 1;
  fill_bytes(context, job.index.entries, 0xff, entries * 8);
  dispatch_columns(job.coords.columns, [&](auto width) {
    launch_items(context, propose_kernel<width()>, job.rows.capacity * job.rule.volume + 1, job);
  });
  launch_items(context, mark_owners_kernel, entries, job);
  exclusive_sum(context, job.ranks, job.ranks, job.words + 1, scan_workspace);
}

void write_sites(const Context& context, const SitesJob& job, const SitesOutput& out) {
  dispatch_columns(job.coords.columns, [&](auto width) {
    launch_items(context, write_sites_kernel<width()>, int64_t(job.words) * 4, job, out);
  });
}

}  // namespace mmsparse::cuda
