#include <algorithm>

#include "common/cpu.h"
#include "voxels/voxels.h"

namespace mmsparse::cpu {
namespace {

constexpr int kPointGrain = 8192;

// A sample's share of each array starts at its first point, or at four times that in the table.
struct Workspace {
  Cell* cells;  // of each point, and then of each voxel
  int* table;   // of voxels
  int* voxels;  // of each point, or -1 if it is dropped
  int* fills;   // of each voxel: its count, and then its next place in `members`
  int* firsts;  // (samples + 1,) points
  int* bases;   // (samples + 1,) output rows

  static int64_t bytes(const GroupJob& job) {
    return (10 * int64_t(job.cloud.count) + 2 * (job.samples + 1)) * 4;
  }
  Workspace(const GroupJob& job, void* memory) {
    const int64_t count = job.cloud.count;
    cells = static_cast<Cell*>(memory);
    table = reinterpret_cast<int*>(cells + count);
    voxels = table + 4 * count;
    fills = voxels + count;
    firsts = fills + count;
    bases = firsts + job.samples + 1;
  }
};

// Numbers the voxels of a sample in point order, which makes it the work of one thread.
int number_voxels(const GroupJob& job, const Workspace& space, int sample) {
  const int first = space.firsts[sample], count = space.firsts[sample + 1] - first;
  const int max_points = job.max_points, max_voxels = job.max_voxels;
  if (!count) return 0;
  Cell* cells = space.cells + first;
  int *table = space.table + 4 * int64_t(first), *voxels = space.voxels + first,
      *fills = space.fills + first;
  // The sparser the table, the fewer mispredicted probes.
  const int bits = 63 - __builtin_clzll(std::min(4 * int64_t(count), 16 * int64_t(max_voxels)));
  const uint32_t mask = (1u << bits) - 1;
  std::fill_n(table, int64_t(mask) + 1, -1);
  int opened = 0;
  for (int point = 0; point < count; ++point) {
    const Cell cell = cells[point];
    voxels[point] = -1;
    if (cell.at[0] < 0) continue;
    uint64_t hash = cell.at[1] * 0xd6e8feb86659fd93 + cell.at[2] * 0xa0761d6478bd642f + cell.at[3];
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
    uint32_t slot = hash >> (64 - bits);
    for (uint32_t step = 1; table[slot] >= 0 && !(cells[table[slot]] == cell); ++step)
      slot = (slot + step) & mask;
    int voxel = table[slot];
    if (voxel < 0) {
      if (opened == max_voxels) continue;
      voxel = table[slot] = opened++;
      cells[voxel] = cell;
      fills[voxel] = 0;
    }
    if (fills[voxel] == max_points) continue;
    ++fills[voxel];
    voxels[point] = voxel;
  }
  return opened;
}

void write_voxels(const GroupJob& job, const Workspace& space, int sample) {
  const int first = space.firsts[sample], end = space.firsts[sample + 1];
  const int base = space.bases[sample], opened = space.bases[sample + 1] - base;
  int* fills = space.fills + first;
  for (int voxel = 0, start = first; voxel < opened; ++voxel) {
    Cell cell = space.cells[first + voxel];
    cell.at[0] = sample;
    std::copy_n(cell.at, 4, job.coords.data + 4 * int64_t(base + voxel));
    const int count = job.counts[base + voxel] = fills[voxel];
    job.starts[base + voxel] = fills[voxel] = start;
    start += count;
  }
  for (int point = first; point < end; ++point)
    if (space.voxels[point] >= 0) job.members[fills[space.voxels[point]]++] = point;
}

template <class T>
void pad_row(const ReduceJob& job, int row) {
  const int64_t channels = job.channels;
  T* out = static_cast<T*>(job.out) + row * channels * job.slots;
  std::fill_n(out, channels * job.slots, T(0));
  for (int slot = 0, count = std::min(job.count_of(row), job.slots); slot < count; ++slot)
    if (const T* from = job.member<T>(row, slot))
      std::copy_n(from, channels, out + slot * channels);
}

template <class T>
void reduce_row(const ReduceJob& job, int row) {
  int channel = 0;
  for (; channel + 16 <= job.channels; channel += 16) job.reduce<T, 16>(row, channel);
  for (; channel + 4 <= job.channels; channel += 4) job.reduce<T, 4>(row, channel);
  for (; channel < job.channels; ++channel) job.reduce<T, 1>(row, channel);
}

}  // namespace

void voxel_cells(const Context& context, const Cloud& shared_cloud, int* out) {
  parallel_for(context, shared_cloud.count, kPointGrain, [&](int begin, int end) {
    const Cloud cloud = shared_cloud;  // a copy cannot alias the output
    for (int point = begin; point < end; ++point) cloud.write_zyx(point, out);
  });
}

int64_t grouping_workspace_bytes(const GroupJob& job) { return Workspace::bytes(job); }

void group_points(const Context& context, const GroupJob& job, void* workspace) {
  const Workspace space(job, workspace);
  *job.total = -1;
  for (int point = 0; point <= job.cloud.count; ++point)
    if (!job.mark_samples(point, space.firsts)) return;
  parallel_for(context, job.cloud.count, kPointGrain, [&](int begin, int end) {
    const Cloud cloud = job.cloud;
    for (int point = begin; point < end; ++point) space.cells[point] = cloud.cell(point, 0);
  });
  const int64_t grain = 1 + int64_t(job.samples) * 1024 / (job.cloud.count + 1);
  parallel_for(context, job.samples, grain, [&](int begin, int end) {
    for (int sample = begin; sample < end; ++sample)
      space.bases[sample + 1] = number_voxels(job, space, sample);
  });
  space.bases[0] = 0;
  for (int sample = 0; sample < job.samples; ++sample)
    space.bases[sample + 1] += space.bases[sample];
  parallel_for(context, job.samples, grain, [&](int begin, int end) {
    for (int sample = begin; sample < end; ++sample) write_voxels(job, space, sample);
  });
  *job.total = space.bases[job.samples];
}

void reduce_groups(const Context& context, const ReduceJob& shared_job) {
  const int64_t grain = ceil_div(1 << 14, int64_t(shared_job.channels) * shared_job.slots);
  dispatch_cpu_floating(shared_job.wide ? DType::Float64 : DType::Float32, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(context, shared_job.rows.live(), grain, [&](int begin, int end) {
      const ReduceJob job = shared_job;
      for (int row = begin; row < end; ++row)
        job.reduction == Reduction::Pad ? pad_row<T>(job, row) : reduce_row<T>(job, row);
    });
  });
}

}  // namespace mmsparse::cpu
