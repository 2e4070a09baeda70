// A bias and a batch norm with known statistics, folded into one scale and shift for each channel.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace mmsparse {

// An optional (channels,) tensor of any floating type.
struct ChannelVector {
  void* data = nullptr;
  DType dtype = DType::Other;
};

struct Affine {
  ChannelVector bias, gamma, beta, mean, variance;
  double eps = 0;

  MMS_INLINE bool empty() const {
    return !bias.data && !gamma.data && !beta.data && !variance.data;
  }

  // read(vector, otherwise) gives this channel's value.
  template <class T, class Read>
  MMS_INLINE void fold(Read read, T& scale, T& shift) const {
    scale = read(gamma, T(1));
    if (variance.data) scale /= std::sqrt(read(variance, T(1)) + T(eps));
    shift = (read(bias, T(0)) - read(mean, T(0))) * scale + read(beta, T(0));
  }
};

}  // namespace mmsparse
