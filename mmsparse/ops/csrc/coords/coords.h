// Indexing coordinates, finding a layer's output sites, and looking up neighbours and corners.
#pragma once

#include <cmath>
#include <type_traits>
#include <vector>

#include "common/context.h"
#include "coords/site_index.h"

namespace mmsparse {

// An index is 2^n entries and one word more, which is -1 unless a row repeats or is out of bounds.
struct IndexJob {
  Coords coords;
  Rows rows;
  Bounds bounds;
  SiteIndex index;

  MMS_INLINE SiteIndex::Entry* fault() const { return index.entries + index.mask + 1; }

  template <int W>
  MMS_INLINE void add(int row) const {
    const Site<W> site = coords.load<W>(row);
    const bool fresh = index.insert(site, row, [&](int id) { return coords.load<W>(id); });
    if (!fresh || !bounds.contain(site)) SiteIndex::lower(fault(), 0);
  }
};

// What a query's neighbour through offset k is written as. All but the first save lookups.
enum class Lookup {
  Gather,   // table[query, k] = site
  Mirror,   // the same, for a set's own symmetric kernel: half the offsets give the other half
  Scatter,  // table[site, k] = query
};

struct LookupJob {
  Coords queries, sites;
  Rows rows;  // of the queries
  int site_count;
  Rule rule;
  SiteIndex index;
  Lookup mode;
  int* table;

  MMS_INLINE int64_t cells() const {
    return int64_t(mode == Lookup::Scatter ? site_count : rows.capacity) * rule.volume;
  }
  // A mirrored kernel's centre comes last.
  MMS_INLINE int offsets_to_try() const {
    return mode == Lookup::Mirror ? rule.volume / 2 + 1 : rule.volume;
  }

  template <int W>
  MMS_INLINE int find(const Site<W>& site, SiteIndex::Probe probe) const {
    return index.find(site, probe, site_count, [&](int id) { return sites.load<W>(id); });
  }

  // Cells that this is not called for must hold -1 already.
  MMS_INLINE void record(int query, int k, int site) const {
    if (mode != Lookup::Scatter) table[query * rule.volume + k] = site;
    if (mode == Lookup::Gather || site < 0) return;
    if (mode == Lookup::Scatter)
      table[site * rule.volume + k] = query;
    else if (2 * k + 1 != rule.volume)
      table[site * rule.volume + (rule.volume - 1 - k)] = query;
  }
};

// Candidate row * volume + k is the site that offset k leads to from that row. Each distinct site
// is owned by its lowest candidate, and output rows are numbered in the order of their owners.
struct SitesJob {
  Coords coords;
  Rows rows;
  Rule rule;
  Bounds bounds;
  const int* extents;  // optional, (samples, axes): each sample's own bounds
  int samples;
  SiteIndex index;
  uint32_t* owners;  // one bit a candidate, in `words` words
  int* ranks;        // (words + 1,): the owners before each word
  int words;
  const SiteIndex::Entry* fault;  // optional: that of the coordinates' index

  // Placed after the total, so that one read gives the host both.
  MMS_INLINE void pass_on_fault() const { ranks[words + 1] = fault ? int(*fault) : -1; }

  template <int W>
  MMS_INLINE Site<W> site_of(int candidate) const {
    Site<W> site = coords.load<W>(candidate / rule.volume);
    rule.step(site, candidate % rule.volume);
    return site;
  }

  template <int W>
  MMS_INLINE bool admits(const Site<W>& site) const {
    if (!extents) return bounds.contain(site);
    if (!in_range(site.at[0], samples)) return false;
    const int* own = extents + int64_t(site.at[0]) * rule.axes;
    bool inside = bounds.contain(site);
    MMS_UNROLL
    for (int j = 1; j < W; ++j) inside &= j > rule.axes || in_range(site.at[j], own[j - 1]);
    return inside;
  }

  template <int W>
  MMS_INLINE void propose(Site<W> site, int row, int k) const {
    if (rule.step(site, k) && admits(site))
      index.insert(site, row * rule.volume + k, [&](int id) { return site_of<W>(id); });
  }
};

struct SitesOutput {
  Coords coords;
  int capacity;
  int64_t* first;  // optional: the input row of each site's owner

  template <int W>
  MMS_INLINE void write(const SitesJob& job, int candidate, int row) const {
    if (!in_range(row, capacity) || !in_range(candidate / job.rule.volume, job.rows.capacity))
      return;
    coords.store(row, job.site_of<W>(candidate));
    if (first) first[row] = candidate / job.rule.volume;
  }
};

// The sites around each point, and their weights for linear interpolation.
struct CornerJob {
  const void* points;  // (count, columns)
  bool wide;
  int count, site_count;
  Coords sites;
  SiteIndex index;
  int step[kMaxColumns];
  int* rows;      // (count, 2^axes), the last axis fastest
  void* weights;  // the same, of the points' type

  MMS_INLINE int axes() const { return sites.columns - 1; }

  template <class T, int W>
  MMS_INLINE void find(int64_t cell) const {
    const T* point = static_cast<const T*>(points) + (cell >> axes()) * sites.columns;
    Site<W> site = {};
    double weight = 1;
    bool exists = true;
    MMS_UNROLL
    for (int j = 0; j < W; ++j) {
      if (j > axes()) break;
      double corner = std::floor(point[0] + 0.5);
      if (j) {
        const double steps = double(point[j]) / step[j], below = std::floor(steps);
        const bool upper = cell >> (axes() - j) & 1;
        corner = (below + upper) * step[j];
        weight *= upper ? steps - below : 1 - (steps - below);
      }
      exists &= fits_int(corner);
      site.at[j] = exists ? int(corner) : 0;
    }
    rows[cell] = exists ? index.find(site, SiteIndex::probe_for(site), site_count,
                                     [&](int id) { return sites.load<W>(id); })
                        : -1;
    static_cast<T*>(weights)[cell] = T(exists ? weight : 0);
  }
};

// clang-format off
MMS_LAUNCHERS(
    void build_index(const Context&, const IndexJob& job);
    void neighbor_table(const Context&, const LookupJob& job);
    void rank_sites(const Context&, const SitesJob& job, void* scan_workspace);
    void write_sites(const Context&, const SitesJob& job, const SitesOutput& out);
    void corner_table(const Context&, const CornerJob& job);)
// clang-format on

using Ints = std::vector<int64_t>;

void build_index(const Tensor& coords, const Tensor& count, const Ints& bounds,
                 const Tensor& index);
void neighbor_table(const Tensor& queries, const Tensor& count, const Tensor& offsets,
                    const Ints& stride, bool divide, const Tensor& sites, const Tensor& index,
                    int mode, const Tensor& table);
// `ranking` is (2 * words + 2,) int32. It ends with the number of sites, of which there may be at
// most `most`, and the last word of the optional `index` of `coords`.
void rank_sites(const Tensor& coords, const Tensor& count, const Tensor& offsets,
                const Ints& stride, bool divide, const Ints& bounds, int64_t most,
                const Tensor& index, const Tensor& ranking, const Tensor& extents);
void write_sites(const Tensor& coords, const Tensor& offsets, const Ints& stride, bool divide,
                 const Tensor& ranking, const Tensor& out, const Tensor& first);
void corner_table(const Tensor& points, const Tensor& sites, const Tensor& index, const Ints& step,
                  const Tensor& rows, const Tensor& weights);

template <class Module>
void bind_coords(Module& module) {
  module.def("build_index", &build_index);
  module.def("neighbor_table", &neighbor_table);
  module.def("rank_sites", &rank_sites);
  module.def("write_sites", &write_sites);
  module.def("corner_table", &corner_table);
}

// Calls body(width) with the compile-time width that serves `columns`.
template <class Body>
void dispatch_columns(int columns, Body body) {
  if (columns == kUsualColumns) return body(std::integral_constant<int, kUsualColumns>());
  body(std::integral_constant<int, kMaxColumns>());
}

}  // namespace mmsparse
