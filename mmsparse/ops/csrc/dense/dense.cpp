#include "dense/dense.h"

#include <climits>

#include "common/call.h"

namespace mmsparse {

void copy_sites(const Tensor& features, const Tensor& coords, const Tensor& count,
                const Tensor& grid, bool to_grid) {
  Call call("to_dense", features);
  if (size_of(features.dtype) < 2)
    fail<TypeError>("to_dense: features must be floating point, int32 or int64");
  call.expect("features", features, features.dtype, {kAny, kAny});
  const int channels = call.at_most(features.shape[1], kMaxChannels, "channels");
  call.expect_strided("grid", grid, features.dtype);
  const int columns = grid.ndim - 1;
  call.check(columns >= 2 && columns <= kMaxColumns && grid.shape[columns] == channels,
             "the grid must have a batch axis, 1 to ", kMaxColumns - 1,
             " spatial axes and the features' channels");
  call.expect("coords", coords, DType::Int32, {features.shape[0], columns});
  DenseJob job{size_of(features.dtype),
               channels,
               {coords.as<int>(), columns},
               call.rows(coords, count),
               {true},
               {},
               grid.strides[columns],
               features.data,
               grid.data,
               to_grid};
  for (int j = 0; j < columns; ++j) {
    call.check(grid.shape[j] <= INT_MAX, "an extent of ", grid.shape[j], " is not an int32");
    job.bounds.extent[j] = int(grid.shape[j]);
    job.strides[j] = grid.strides[j];
  }
  MMS_RUN(call, copy_sites, job);
}

}  // namespace mmsparse
