// A voxel is known by its owner, the lowest of its points. One scan, over a flag and a point count
// for each owner, gives both its number and its place in `members`.
#include <climits>

#include "common/cuda.cuh"
#include "common/primitives.h"
#include "voxels/voxels.h"

namespace mmsparse::cuda {
namespace {

// Up to this many points a voxel, inserting each point into its list is cheaper than a sort.
constexpr int kMaxInserted = 64;
constexpr int kVacant = INT_MAX;

struct Workspace {
  SiteIndex index;
  uint32_t* owners;  // of each point; `points` for one outside the grid
  int* tally;        // (2 * points + 1,): the flags, then the counts
  int* firsts;       // (samples + 1,) points
  int* bases;        // (samples,) output rows
  bool sorts;
  int* identity;  // 0, 1, 2, ... for the sort
  uint32_t* sorted_owners;
  void* primitives;
  int64_t bytes = 0;

  // The word after the index. It starts as all ones, like the entries.
  MMS_INLINE SiteIndex::Entry& fault() const { return index.entries[int64_t(index.mask) + 1]; }

  Workspace(const GroupJob& job, void* memory) : sorts(job.max_points > kMaxInserted) {
    const int count = job.cloud.count;
    int64_t entries = 32;
    while (entries < 2 * int64_t(count)) entries *= 2;
    index = {take<SiteIndex::Entry>(memory, entries + 1), uint32_t(entries - 1)};
    owners = take<uint32_t>(memory, count);
    tally = take<int>(memory, 2 * count + 1);
    firsts = take<int>(memory, job.samples + 1);
    bases = take<int>(memory, job.samples);
    identity = take<int>(memory, sorts ? count : 0);
    sorted_owners = take<uint32_t>(memory, sorts ? count : 0);
    primitives = take<char>(memory, 0);
  }

  template <class T>
  T* take(void* memory, int64_t count) {
    T* part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory) + bytes);
    bytes += round_up(count * int64_t(sizeof(T)), 256);
    return part;
  }
};

// A faulty batch index is only ever hashed and compared here.
__device__ __forceinline__ Cell cell_of(const GroupJob& job, int point) {
  return job.cloud.cell(point, int(job.sample_of(point)));
}

__global__ void cells_kernel(const Cloud cloud, int* out) {
  const int point = item_index();
  if (point < cloud.count) cloud.write_zyx(point, out);
}

// Also clears what the next kernels add to, which saves launches.
__global__ void claim_kernel(const GroupJob job, const Workspace space) {
  const int point = item_index(), count = job.cloud.count;
  if (point > count) return;
  if (!job.mark_samples(point, space.firsts)) SiteIndex::lower(&space.fault(), 0);
  space.tally[count + point] = 0;
  if (point == count) return;
  job.members[point] = kVacant;
  if (space.sorts) space.identity[point] = point;
  const Cell cell = cell_of(job, point);
  if (cell.at[1] >= 0) space.index.insert(cell, point, [&](int id) { return cell_of(job, id); });
}

__global__ void tally_kernel(const GroupJob job, const Workspace space) {
  const int point = item_index(), count = job.cloud.count;
  if (point >= count) return;
  const Cell cell = cell_of(job, point);
  const int owner = cell.at[1] >= 0 ? space.index.find(cell, SiteIndex::probe_for(cell), count,
                                                       [&](int id) { return cell_of(job, id); })
                                    : -1;
  space.owners[point] = owner >= 0 ? owner : count;
  space.tally[point] = owner == point;
  if (owner >= 0) atomicAdd(space.tally + count + owner, 1);
}

// The first warp gives each sample its first output row, 32 samples at a time.
__global__ void cap_kernel(const GroupJob job, const Workspace space) {
  const int lane = threadIdx.x;
  if (lane >= 32) return;
  const bool sound = space.fault() == SiteIndex::kEmpty;
  int total = 0;
  for (int first = 0; sound && first < job.samples; first += 32) {
    const int sample = first + lane;
    int own = 0;
    if (sample < job.samples)
      own = min(space.tally[space.firsts[sample + 1]] - space.tally[space.firsts[sample]],
                job.max_voxels);
    int sum = own;
    for (int step = 1; step < 32; step *= 2) {
      const int below = __shfl_up_sync(kAllLanes, sum, step);
      if (lane >= step) sum += below;
    }
    if (sample < job.samples) space.bases[sample] = total + sum - own;
    total += __shfl_sync(kAllLanes, sum, 31);
  }
  if (lane == 0) *job.total = sound ? total : -1;
}

__global__ void place_kernel(const GroupJob job, const Workspace space) {
  const int point = item_index(), count = job.cloud.count;
  if (point >= count || space.fault() != SiteIndex::kEmpty) return;
  const int owner = space.owners[point], sample = job.sample_of(point);
  if (owner == count) return;
  const int voxel = space.tally[owner] - space.tally[space.firsts[sample]];
  if (voxel >= job.max_voxels) return;
  const int* sums = space.tally + count;
  const int start = sums[owner] - sums[0],
            kept = min(sums[owner + 1] - sums[owner], job.max_points);
  int* list = job.members + start;
  if (point == owner) {
    const int row = space.bases[sample] + voxel;
    job.coords.store(row, cell_of(job, point));
    job.starts[row] = start;
    job.counts[row] = kept;
    if (!space.sorts) list[0] = point;
  } else if (!space.sorts) {
    // Each slot keeps the least point that reaches it and passes the other on, so the list ends
    // up sorted whatever order the threads arrive in.
    for (int slot = 1, carried = point; slot < kept && carried != kVacant; ++slot)
      carried = max(carried, atomicMin(list + slot, carried));
  }
}

template <class T>
__global__ void reduce_kernel(const ReduceJob job) {
  const int64_t item = item_index(), row = item / job.channels;
  if (row < job.rows.live()) job.reduce<T, 1>(int(row), int(item - row * job.channels));
}

template <class T>
__global__ void pad_kernel(const ReduceJob job) {
  const int64_t item = item_index(), place = item / job.channels, row = place / job.slots;
  if (row >= job.rows.live()) return;
  const int slot = int(place - row * job.slots);
  const T* from = slot < job.count_of(int(row)) ? job.member<T>(int(row), slot) : nullptr;
  static_cast<T*>(job.out)[item] = from ? from[item - place * job.channels] : T(0);
}

}  // namespace

void voxel_cells(const Context& context, const Cloud& cloud, int* out) {
  launch_items(context, cells_kernel, cloud.count, cloud, out);
}

int64_t grouping_workspace_bytes(const GroupJob& job) {
  const Workspace space(job, nullptr);
  return space.bytes + std::max(scan_workspace_bytes(2 * job.cloud.count + 1),
                                space.sorts ? sort_workspace_bytes(job.cloud.count) : int64_t(0));
}

void group_points(const Context& context, const GroupJob& job, void* workspace) {
  const Workspace space(job, workspace);
  const int count = job.cloud.count;
  fill_bytes(context, space.index.entries, 0xff, (int64_t(space.index.mask) + 2) * 8);
  launch_items(context, claim_kernel, count + 1, job, space);
  launch_items(context, tally_kernel, count, job, space);
  exclusive_sum(context, space.tally, space.tally, 2 * count + 1, space.primitives);
  launch_items(context, cap_kernel, 32, job, space);
  launch_items(context, place_kernel, count, job, space);
  if (space.sorts)  // by owner, which is the order that the scan laid the lists out in
    sort_pairs(context, space.owners, space.identity, space.sorted_owners, job.members, count,
               32 - __builtin_clz(count), space.primitives);
}

void reduce_groups(const Context& context, const ReduceJob& job) {
  const int64_t items = int64_t(job.rows.capacity) * job.slots * job.channels;
  if (job.reduction == Reduction::Pad)
    launch_items(context, job.wide ? pad_kernel<double> : pad_kernel<float>, items, job);
  else
    launch_items(context, job.wide ? reduce_kernel<double> : reduce_kernel<float>, items, job);
}

}  // namespace mmsparse::cuda
