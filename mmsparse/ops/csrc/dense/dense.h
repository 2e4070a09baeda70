// Copies rows of features to their sites in a dense grid, or back.
#pragma once

#include "common/context.h"
#include "coords/site_index.h"

namespace mmsparse {

struct DenseJob {
  int value_bytes, channels;
  Coords coords;
  Rows rows;
  Bounds bounds;
  int64_t strides[kMaxColumns], channel_stride;  // of the grid, in values
  void *features, *grid;
  bool to_grid;

  // Where a row's site starts in the grid, or -1 outside it.
  MMS_INLINE int64_t place_of(int row) const {
    const auto site = coords.load<kMaxColumns>(row);
    if (!bounds.contain(site)) return -1;
    int64_t place = 0;
    MMS_UNROLL
    for (int j = 0; j < kMaxColumns; ++j) place += site.at[j] * strides[j];
    return place;
  }

  template <class Value>
  MMS_INLINE void copy(int64_t row, int64_t place, int channel) const {
    Value& feature = static_cast<Value*>(features)[row * channels + channel];
    if (!to_grid)
      feature = place < 0 ? Value(0) : static_cast<Value*>(grid)[place + channel * channel_stride];
    else if (place >= 0)
      static_cast<Value*>(grid)[place + channel * channel_stride] = feature;
  }

  // Calls body(Value()) with an integer as wide as the values, whose meaning does not matter here.
  template <class Body>
  void dispatch(Body body) const {
    value_bytes == 2 ? body(uint16_t()) : value_bytes == 4 ? body(uint32_t()) : body(uint64_t());
  }
};

MMS_LAUNCHERS(void copy_sites(const Context&, const DenseJob& job);)

// `grid` is (batch, *extents, channels), with any strides.
void copy_sites(const Tensor& features, const Tensor& coords, const Tensor& count,
                const Tensor& grid, bool to_grid);

template <class Module>
void bind_dense(Module& module) {
  module.def("copy_sites", &copy_sites);
}

}  // namespace mmsparse
