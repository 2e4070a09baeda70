// A task takes one cloud and a vector's worth of channels. It holds them as a strip, one vector a
// point, so that an index moves a whole vector and no two threads ever add into the same place.
#include "grouping/jobs.h"
#include "grouping/tile.h"

namespace mmsparse::MMS_ISA {
namespace {

template <class T>
struct Task {
  using Vector = typename Tile<T>::Vector;
  static constexpr int kSide = Tile<T>::kSide;

  const ColumnJob job;
  Span groups, points;
  int channel, width;
  Vector* strip;  // its last entry stands for every index that is out of range

  Task(const Context& context, const ColumnJob& job, int cloud, int channel)
      : job(job), groups{cloud, 1}, channel(channel), width(job.channels - channel) {
    if (job.stacked) {
      groups = {0, job.group_counts[cloud]}, points = {0, job.source_counts[cloud]};
      for (int before = 0; before < cloud; ++before)
        groups.first += job.group_counts[before], points.first += job.source_counts[before];
    } else {
      points = job.cloud_of(cloud);
    }
    strip = static_cast<Vector*>(job.strips) + thread_index(context) * (job.sources + int64_t(1));
  }

  MMS_INLINE T* feature(int point) const {
    T* cloud = static_cast<T*>(job.features) + int64_t(points.first) * job.channels;
    return job.stacked ? cloud + int64_t(point) * job.channels + channel
                       : cloud + int64_t(channel) * job.sources + point;
  }
  MMS_INLINE T* column(int group, int q) const {
    return static_cast<T*>(job.columns) + (int64_t(group) * job.channels + channel) * job.length +
           q;
  }
  MMS_INLINE unsigned point_of(int cell) const {
    return std::min(unsigned(job.ids[cell]), unsigned(points.count));
  }
  MMS_INLINE T weight(int cell) const { return static_cast<const T*>(job.weights)[cell]; }

  void fill_strip() const {
    strip[points.count] = Vector{};
    if (job.stacked) {
      for (int point = 0; point < points.count; ++point)
        strip[point] = Tile<T>::load(feature(point), width);
      return;
    }
    for (int first = 0; first < points.count; first += kSide) {
      Tile<T> tile;
      tile.load_transposed(feature(first), job.sources, width, points.count - first);
      std::copy_n(tile.rows, std::min(kSide, points.count - first), strip + first);
    }
  }

  // Picking a small part of a cloud is not worth transposing all of it.
  bool picks_few() const {
    if (job.stacked || job.weighted || job.length > points.count / 3) return false;
    const int* ids = job.ids + groups.first * job.length;
    return std::all_of(ids, ids + job.length, [&](int id) { return in_range(id, points.count); });
  }

  // While one row is used at random, the next is fetched in order, if most of its lines are needed.
  template <bool kScatters>
  void by_channel() const {
    constexpr int kLine = 64 / sizeof(T), kPicks = 16;
    const int length = job.length, count = points.count, *ids = job.ids + groups.first * length;
    const int lines =
        length < count / kLine ? 0 : ceil_div(count / kLine * int64_t(kPicks), length + 1);
    for (int64_t c = 0; c < std::min(width, kSide); ++c) {
      T *row = feature(0) + c * count, *picked = column(groups.first, 0) + c * length;
      const auto move = [&](int q) {
        kScatters ? row[ids[q]] += picked[q] : picked[q] = row[ids[q]];
      };
      if (kScatters) std::fill_n(row, count, T(0));
      const T* next = row + count;
      int q = 0;
      for (; q + kPicks <= length; q += kPicks) {
        for (int line = 0; line < lines; ++line, next += kLine) __builtin_prefetch(next, kScatters);
        MMS_UNROLL
        for (int i = 0; i < kPicks; ++i) move(q + i);
      }
      for (; q < length; ++q) move(q);
    }
  }

  void gather() const {
    if (picks_few()) return by_channel<false>();
    fill_strip();
    for (int group = groups.first; group < groups.first + groups.count; ++group)
      for (int q = 0; q < job.length; q += kSide) {
        const int count = job.length - q, cell = (group * job.length + q) * job.fan;
        Tile<T> tile;
        if (count >= kSide && !job.weighted) {
          MMS_UNROLL
          for (int i = 0; i < kSide; ++i) tile.rows[i] = strip[point_of(cell + i)];
        } else {
          for (int i = 0, at = cell; i < kSide; ++i) {
            Vector sum = {};
            for (int t = 0; i < count && t < job.fan; ++t, ++at)
              sum = job.weighted ? sum + weight(at) * strip[point_of(at)] : strip[point_of(at)];
            tile.rows[i] = sum;
          }
        }
        tile.store_transposed(column(group, q), job.length, width, count);
      }
  }

  void scatter() const {
    if (picks_few()) return by_channel<true>();
    std::fill_n(strip, points.count + 1, Vector{});
    for (int group = groups.first; group < groups.first + groups.count; ++group)
      for (int q = 0; q < job.length; q += kSide) {
        const int count = job.length - q, cell = (group * job.length + q) * job.fan;
        Tile<T> tile;
        tile.load_transposed(column(group, q), job.length, width, count);
        if (count >= kSide && !job.weighted) {
          MMS_UNROLL
          for (int i = 0; i < kSide; ++i) strip[point_of(cell + i)] += tile.rows[i];
          continue;
        }
        for (int i = 0, at = cell; i < std::min(count, kSide); ++i)
          for (int t = 0; t < job.fan; ++t, ++at)
            strip[point_of(at)] += (job.weighted ? weight(at) : 1) * tile.rows[i];
      }
    if (job.stacked) {
      for (int point = 0; point < points.count; ++point)
        Tile<T>::store(feature(point), strip[point], width);
      return;
    }
    for (int first = 0; first < points.count; first += kSide) {
      Tile<T> tile;
      MMS_UNROLL
      for (int i = 0; i < kSide; ++i) tile.rows[i] = strip[std::min(first + i, points.count)];
      tile.store_transposed(feature(first), job.sources, width, points.count - first);
    }
  }
};

template <class Body>
void for_each_task(const Context& context, const ColumnJob& job, Body body) {
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using Own = Task<decltype(zero)>;
    const int64_t strips = ceil_div(job.channels, Own::kSide);
    parallel_for(context, job.clouds * strips, 1, [&](int64_t task, int64_t) {
      body(Own(context, job, task / strips, task % strips * Own::kSide));
    });
  });
}

}  // namespace

void gather_columns(const Context& context, const ColumnJob& job) {
  for_each_task(context, job, [](const auto& task) { task.gather(); });
}

void scatter_columns(const Context& context, const ColumnJob& job) {
  for_each_task(context, job, [](const auto& task) { task.scatter(); });
}

void edge_rows(const Context& context, const ColumnJob& job, void* rows) {
  constexpr int kEdges = 512;  // of a task
  const int pitch = int(round_up(job.channels, kRowPack));
  const int64_t pieces = ceil_div(job.length, kEdges);
  dispatch_cpu_floating(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSide = Tile<T>::kSide;
    parallel_for(context, job.groups * pieces, 1, [&](int64_t task, int64_t) {
      const int64_t group = task / pieces;
      const int begin = task % pieces * kEdges, end = std::min(begin + kEdges, job.length);
      for (int c = 0; c < job.channels; c += kSide)
        for (int q = begin; q < end; q += kSide) {
          Tile<T> tile;
          tile.load_transposed(
              static_cast<T*>(job.columns) + (group * job.channels + c) * job.length + q,
              job.length, job.channels - c, end - q);
          for (int i = 0; i < std::min(kSide, end - q); ++i)
            Tile<T>::store(static_cast<T*>(rows) + (group * job.length + q + i) * pitch + c,
                           tile.rows[i], pitch - c);
        }
    });
  });
}

}  // namespace mmsparse::MMS_ISA
