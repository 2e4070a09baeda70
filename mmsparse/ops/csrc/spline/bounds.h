// Which cell of an axis a node stands for, wherever the node lies.
#pragma once

#include <cmath>

#include "spline/spline.h"

namespace mmsparse {

// A node of sign 0 gets the index of the edge beside it. A sample that also has real nodes touches
// that cell anyway, so kernels need no test for each node, and a NaN in the field stays local.
struct Cell {
  int index, sign;
};

// 0 where the boundary does not repeat.
MMS_INLINE int period_of(int size, Bound bound) {
  switch (bound) {
    case Bound::Dct1:
      return size > 1 ? 2 * size - 2 : 1;
    case Bound::Dct2:
    case Bound::Dst2:
      return 2 * size;
    case Bound::Dst1:
      return 2 * size + 2;
    case Bound::Dft:
      return size;
    default:
      return 0;
  }
}

MMS_RARE Cell outer_cell(int node, int size, Bound bound) {
  const int period = period_of(size, bound);
  if (!period) return {node < 0 ? 0 : size - 1, bound == Bound::Replicate};
  int rest = node % period;
  if (rest < 0) rest += period;
  if (rest < size) return {rest, 1};
  if (bound == Bound::Dct1) return {period - rest, 1};
  if (bound != Bound::Dst1) return {period - 1 - rest, bound == Bound::Dct2 ? 1 : -1};
  if (rest == size) return {size - 1, 0};
  return rest == period - 1 ? Cell{0, 0} : Cell{2 * size - rest, -1};
}

MMS_INLINE Cell cell_of(int node, int size, Bound bound) {
  return in_range(node, size) ? Cell{node, 1} : outer_cell(node, size, bound);
}

constexpr int kFarNode = 1 << 30;

// An int that stands for the same cell as `node`, a finite whole number beyond kFarNode.
MMS_RARE int nearer_node(double node, int size, Bound bound) {
  const int period = period_of(size, bound);
  return period ? int(fmod(node, double(period))) : node < 0 ? -kFarNode : kFarNode;
}

}  // namespace mmsparse
