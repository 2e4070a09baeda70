// The jobs and launchers behind grouping.h. An edge is one cell of a table of neighbours.
#pragma once

#include "segment/segment.h"

namespace mmsparse {

constexpr int kStripBytes = 64;  // CPU: the widest vector, and so the most channels of one task
constexpr int kRowPack = 8;      // the rows that edge_rows writes are padded to a multiple of this

struct Span {
  int first, count;

  MMS_INLINE int row_of(int index) const { return in_range(index, count) ? first + index : -1; }
};

// columns[group, c, q] = the sum over t of weights[group, q, t] * (point ids[group, q, t])[c].
struct ColumnJob {
  DType dtype;
  int groups, channels, length, fan;
  int sources;  // the points of each cloud, or if stacked, of all
  bool stacked, weighted;
  const int* ids;
  const void* weights;  // of the accumulator type
  void *features, *columns;
  int clouds;
  const int *source_counts, *group_counts;
  void* strips;  // CPU: (threads, sources + 1, kStripBytes)

  // The points that a group may index, numbered through all clouds. The counts may be anything.
  MMS_INLINE Span cloud_of(int group) const {
    if (!stacked) return {group * sources, sources};
    int first = 0;
    for (int cloud = 0; cloud < clouds; ++cloud) {
      const int stated = source_counts[cloud], left = sources - first;
      const int count = stated < 0 ? 0 : stated < left ? stated : left;
      if (group < group_counts[cloud]) return {first, count};
      if (group_counts[cloud] > 0) group -= group_counts[cloud];
      first += count;
    }
    return {0, 0};
  }
};

struct NeighbourJob {
  DType dtype;
  int queries, fan, sources, channels;
  const int* idx;      // (queries, fan)
  const void* source;  // (sources, channels)
};

struct SubtractJob : NeighbourJob {
  bool subtracts;
  const void* own;  // (queries, channels)
  void* out;        // (queries, fan, channels)
};

struct AggregateJob : NeighbourJob {
  int groups;  // channel c is weighed by group c % groups
  bool softmax;
  const void *position, *weight;
  void* statistics;  // (2, queries, groups) of the accumulator type
  void* out;         // (queries, channels): the result, or in backward its gradient
  void *grad_source, *grad_position, *grad_weight;  // null if unwanted or empty
  Grouping edges;                                   // CUDA: by source
};

struct AssignJob {
  DType dtype;
  int batch, sources, centres, fan, matrices, channels;
  const int* idx;
  const void *scores, *points, *centre_points;
  void* out;

  const void* grad_rows;  // (edges, pitch)
  int pitch;
  // The edges by source, then the centres by source, as segments `batch * sources` and up.
  Grouping grouping;
  void *grad_scores, *grad_points, *grad_centres;  // null if unwanted or empty

  MMS_INLINE int edges() const { return batch * centres * fan; }
  MMS_INLINE Span cloud_of(int centre) const { return {centre / centres * sources, sources}; }
  MMS_INLINE int source_of(int edge) const { return cloud_of(edge / fan).row_of(idx[edge]); }
  MMS_INLINE int centre_of(int edge) const { return source_of(edge - edge % fan); }
  MMS_INLINE int segment_of(int member) const {
    if (member < edges()) return source_of(member);
    const int row = source_of((member - edges()) * fan);
    return row < 0 ? -1 : batch * sources + row;
  }
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void gather_columns(const Context&, const ColumnJob& job);
    void scatter_columns(const Context&, const ColumnJob& job);
    // Turns job.columns into (groups * length, channels padded to kRowPack) rows.
    void edge_rows(const Context&, const ColumnJob& job, void* rows);
    void subtract_rows(const Context&, const SubtractJob& job);
    void aggregate(const Context&, const AggregateJob& job);
    void aggregate_backward(const Context&, const AggregateJob& job);
    void assign_scores(const Context&, const AssignJob& job);
    void assign_segments(const Context&, const AssignJob& job, int* ids);
    void assign_scores_backward(const Context&, const AssignJob& job);)
// clang-format on

// CPU threads add into parts of the result that they own. CUDA sorts the edges by point instead,
// except for small jobs.
MMS_ISA_LAUNCHERS(void scatter_rows(const Context&, const NeighbourJob& job, const void* rows,
                                    void* sums);)
namespace cuda {
// Whether scatter_columns, one launch with no scratch memory, beats the dozen launches of a sort.
bool scatters_directly(const Context&, const ColumnJob& job);
void edge_sources(const Context&, const ColumnJob& job, int* ids);
// Turns (points, channels padded to kRowPack) rows into job.features.
void point_columns(const Context&, const ColumnJob& job, const void* rows);
}  // namespace cuda

}  // namespace mmsparse
