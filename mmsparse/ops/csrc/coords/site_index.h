// The hash table behind every coordinate lookup, and the rule that steps from a site to another.
// Shared by the CPU and CUDA kernels.
#pragma once

#include "common/tensor.h"

namespace mmsparse {

constexpr int kMaxColumns = 8;  // the batch index and up to seven axes
constexpr int kUsualColumns = 4;

// Kernels are compiled for kUsualColumns and for kMaxColumns, where spare columns hold zeros.
template <int W>
struct Site {
  int at[W];

  MMS_INLINE bool operator==(const Site& other) const {
    bool same = true;
    MMS_UNROLL
    for (int j = 0; j < W; ++j) same &= at[j] == other.at[j];
    return same;
  }
};

struct Coords {
  int* data;
  int columns;

  template <int W>
  MMS_INLINE Site<W> load(int64_t row) const {
    Site<W> site;
    const int width = W == kUsualColumns ? W : columns;
    MMS_UNROLL
    for (int j = 0; j < W; ++j) site.at[j] = j < width ? data[row * width + j] : 0;
    return site;
  }
  template <int W>
  MMS_INLINE void store(int64_t row, const Site<W>& site) const {
    MMS_UNROLL
    for (int j = 0; j < W; ++j)
      if (j < columns) data[row * columns + j] = site.at[j];
  }
};

// The exclusive upper limit of each column. Without limits, coordinates may be negative.
struct Bounds {
  bool limited = false;
  int extent[kMaxColumns] = {1, 1, 1, 1, 1, 1, 1, 1};

  template <int W>
  MMS_INLINE bool contain(const Site<W>& site) const {
    bool inside = true;
    MMS_UNROLL
    for (int j = 0; j < W; ++j) inside &= in_range(site.at[j], extent[j]);
    return inside || !limited;
  }
};

// Offset k leads from `site` to site * stride + offset, or, when dividing, to
// (site - offset) / stride if that is whole.
struct Rule {
  const int* offsets;  // (volume, axes)
  int volume, axes;
  bool divide;
  int stride[kMaxColumns] = {1, 1, 1, 1, 1, 1, 1, 1};

  template <int W>
  MMS_INLINE bool step(Site<W>& site, int k) const {
    const int count = W == kUsualColumns ? W - 1 : axes;
    bool exists = true;
    MMS_UNROLL
    for (int j = 1; j < W; ++j) {
      if (j > count) break;
      const int64_t offset = offsets[k * count + j - 1];
      const int64_t wide = divide ? site.at[j] - offset : int64_t(site.at[j]) * stride[j] + offset;
      int value = int(wide);
      exists &= value == wide;
      if (divide && stride[j] == 2) {
        exists &= !(value & 1);
        value >>= 1;
      } else if (divide && stride[j] != 1) {
        exists &= value % stride[j] == 0;
        value /= stride[j];
      }
      site.at[j] = value;
    }
    return exists;
  }
};

// Open addressing over entries of (32-bit fingerprint, 32-bit id). The sites themselves are not
// stored: `site_of(id)` gives them, so coordinates may be of any size and sign.
struct SiteIndex {
  using Entry = unsigned long long;
  static constexpr Entry kEmpty = ~Entry(0);

  Entry* entries;
  uint32_t mask;  // the number of entries, a power of two, less one

  struct Probe {
    uint32_t slot, step, fingerprint;
  };

  // Runs of eight sites along the last axis start in adjacent slots, and so share cache lines.
  template <int W>
  static MMS_INLINE Probe probe_for(const Site<W>& site) {
    uint64_t hash = 0x243f6a8885a308d3;
    MMS_UNROLL
    for (int j = 0; j < W; ++j) {
      hash = (hash ^ uint32_t(j == W - 1 ? site.at[j] >> 3 : site.at[j])) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 29;
    }
    const uint32_t place = site.at[W - 1] & 7, low = uint32_t(hash);
    return {uint32_t(hash >> 32) + place, low >> 3 | 1, low ^ place};
  }

  template <int W, class SiteOf>
  MMS_INLINE int find(const Site<W>& site, Probe probe, int ids, SiteOf site_of) const {
    for (uint32_t tried = 0; tried <= mask; ++tried, probe.slot += probe.step) {
      const Entry entry = entries[probe.slot & mask];
      if (entry == kEmpty) break;
      const int id = int(entry);
      if (entry >> 32 == probe.fingerprint && in_range(id, ids) && site_of(id) == site) return id;
    }
    return -1;
  }

  // Keeps the lowest id of each site, whatever order threads arrive in. False for a known site.
  template <int W, class SiteOf>
  MMS_INLINE bool insert(const Site<W>& site, int id, SiteOf site_of) const {
    Probe probe = probe_for(site);
    const Entry own = Entry(probe.fingerprint) << 32 | uint32_t(id);
    for (uint32_t tried = 0; tried <= mask; ++tried, probe.slot += probe.step) {
      Entry* slot = entries + (probe.slot & mask);
      const Entry entry = claim(slot, own);
      if (entry == kEmpty) return true;
      if (entry >> 32 == probe.fingerprint && site_of(int(entry)) == site) {
        if (own < entry) lower(slot, own);
        break;
      }
    }
    return false;
  }

  // Fills `slot` if it is empty, and returns what it held.
  static MMS_INLINE Entry claim(Entry* slot, Entry own) {
#ifdef __CUDA_ARCH__
    return atomicCAS(slot, kEmpty, own);
#else
    Entry seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
    if (seen == kEmpty)
      __atomic_compare_exchange_n(slot, &seen, own, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return seen;
#endif
  }

  static MMS_INLINE void lower(Entry* slot, Entry own) {
#ifdef __CUDA_ARCH__
    atomicMin(slot, own);
#else
    Entry seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
    while (own < seen && !__atomic_compare_exchange_n(slot, &seen, own, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
    }
#endif
  }
};

}  // namespace mmsparse
