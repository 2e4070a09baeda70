// Exact neighbour search and furthest point sampling in batches of clouds, and curve codes.
//
// Every kernel computes d² as (dx·dx + dy·dy) + dz·dz with no fused multiply-add, so all devices
// agree. Rounding is monotonic, so the same sum over the gaps to a box bounds its points exactly.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "common/context.h"

namespace mmsparse {

// Rows that are cut into consecutive clouds.
struct Clouds {
  int count, rows;
  bool packed;       // or else of equal size
  bool wide;         // `ends` is int64, not int32
  const void* ends;  // (count,) if packed; checked on the CPU only

  MMS_INLINE int64_t stated_end(int cloud) const {
    if (!packed) return int64_t(rows / count) * (cloud + 1);
    return wide ? static_cast<const int64_t*>(ends)[cloud] : static_cast<const int*>(ends)[cloud];
  }
  MMS_INLINE int64_t stated_begin(int cloud) const { return cloud ? stated_end(cloud - 1) : 0; }
};

struct Points {
  DType dtype;
  const void* xyz;  // (rows, 3)
  Clouds clouds;
};

template <class T>
struct alignas(16) Point {
  T xyz[3];
  int row;

  static MMS_INLINE Point read(const void* xyz, int row) {
    const T* from = static_cast<const T*>(xyz) + int64_t(row) * 3;
    return {{from[0], from[1], from[2]}, row};
  }
  MMS_INLINE bool finite() const {
    return std::isfinite(xyz[0]) && std::isfinite(xyz[1]) && std::isfinite(xyz[2]);
  }
};

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// A place in the order of neighbours: by d², then by row. The bits of numbers that are not negative
// sort as the numbers do, and NaN comes after them all.
template <class T>
struct alignas(8) Rank {
  int row;
  BitsOf<T> bits;

  static MMS_INLINE Rank of(T squared, int row) {
    BitsOf<T> bits;
    memcpy(&bits, &squared, sizeof bits);
    return {row, bits};
  }
  // After every neighbour, and not after anything at a distance that is not finite.
  static MMS_INLINE Rank none() { return of(T(INFINITY), 0); }

  MMS_INLINE T squared() const {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  MMS_INLINE bool operator<(const Rank& other) const {
    if constexpr (sizeof(T) == 4)
      return (uint64_t(bits) << 32 | uint32_t(row)) <
             (uint64_t(other.bits) << 32 | uint32_t(other.row));
    else
      return bits < other.bits || (bits == other.bits && row < other.row);
  }
};

// The squared radii of a ball query.
template <class T>
struct Shell {
  T inner, outer;

  // Whether a d² from `near` to `far` can be a hit. Also takes SIMD vectors.
  template <class Value>
  MMS_INLINE auto meets(Value near, Value far) const {
    return (near == 0) | ((near < outer) & (far >= inner));
  }
};

// A ball query is a search for the nearest points in which all hits are at distance 0. Where
// hits are common, reading the rows in order is quicker, so that is tried while it keeps paying.
struct NeighbourJob {
  Points points, queries;
  bool self;  // the queries are the points
  bool ball;
  double min_radius, max_radius;
  int k;
  int* indices;     // (queries, k)
  bool measure;     // fill `distances`
  void* distances;  // (queries, k)
  double spare_distance;

  template <class T>
  MMS_INLINE Shell<T> shell() const {
    return {T(min_radius) * T(min_radius), T(max_radius) * T(max_radius)};
  }

  // Fills one slot of a query in the cloud of rows [begin, end). `first` is that of its slot 0.
  template <class T>
  MMS_INLINE void write(int query, int slot, Rank<T> rank, Rank<T> first, int begin,
                        int end) const {
    const bool found = rank < Rank<T>::none(), packed = points.clouds.packed;
    const int64_t at = int64_t(query) * k + slot;
    if (!ball && packed)
      indices[at] = found ? rank.row : begin < end ? begin : -1;
    else if (found)
      indices[at] = rank.row - begin;
    else if (ball && first < Rank<T>::none())
      indices[at] = first.row - begin;
    else
      indices[at] = packed && slot == 0 ? -1 : 0;
    if (measure)
      static_cast<T*>(distances)[at] = found ? std::sqrt(rank.squared()) : T(spare_distance);
  }
};

struct SamplingJob {
  Points points;
  Clouds picks;
  int* indices;  // (picks.rows,)

  // What is stored for `row` of the cloud of rows [begin, end).
  MMS_INLINE int index_of(int row, int begin, int end) const {
    return begin == end ? -1 : picks.packed ? row : row - begin;
  }
};

struct CurveJob {
  int rows, depth;
  bool hilbert, swap_xy;
  bool wide;           // `coords` is int64, not int32
  const void* coords;  // (rows, 3)
  int64_t* codes;
};

// clang-format off
MMS_SIMD_LAUNCHERS(
    void find_neighbours(const Context&, const NeighbourJob& job, char* workspace);
    void sample_furthest(const Context&, const SamplingJob& job, char* workspace);
    void curve_codes(const Context&, const CurveJob& job);)
// clang-format on

namespace cuda {
int64_t search_workspace_bytes(const Points& points);
int64_t sampling_workspace_bytes(const Points& points);
}  // namespace cuda

// Clouds are (B, N, 3) with no offsets, or (N, 3) with (B,) end rows.
void nearest_neighbours(const Tensor& xyz, const Tensor& offset, const Tensor& queries,
                        const Tensor& query_offset, double spare_distance, const Tensor& indices,
                        const Tensor& distances);
void ball_query(const Tensor& xyz, const Tensor& offset, const Tensor& queries,
                const Tensor& query_offset, double min_radius, double max_radius,
                const Tensor& indices);
void furthest_points(const Tensor& xyz, const Tensor& offset, const Tensor& new_offset,
                     const Tensor& indices);
void curve_codes(const Tensor& coords, bool hilbert, bool swap_xy, int depth, const Tensor& codes);

template <class Module>
void bind_search(Module& module) {
  module.def("nearest_neighbours", &nearest_neighbours);
  module.def("ball_query", &ball_query);
  module.def("furthest_points", &furthest_points);
  module.def("curve_codes", &curve_codes);
}

}  // namespace mmsparse
