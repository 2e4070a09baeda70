// The CPU's index: a k-d tree for each cloud, stored four splits at a time so that SIMD code tests
// 16 boxes or points at once. Points that are not finite are left out.
#pragma once

#include <memory>
#include <vector>

#include "search/search.h"

namespace mmsparse::cpu {

constexpr int kFanOut = 16;
constexpr int kMaxTreeLevels = 7;

// Spare slots hold NaN.
template <class T>
struct alignas(64) Leaf {
  T xyz[3][kFanOut];
  int rows[kFanOut];
};

// The box and the lowest row of each child. A spare box is infinitely far from everything.
template <class T>
struct alignas(64) Node {
  T low[3][kFanOut], high[3][kFanOut];
  int rows[kFanOut];
};

// Node i of level 0 has the leaves from 16 i on, and one of a higher level the nodes below it.
struct Tree {
  int begin, end;  // the cloud's rows
  int size;        // how many of them are finite
  int top;         // the level that has one node
  int64_t first_leaf, first_node[kMaxTreeLevels];
};

template <class T>
struct Forest {
  Forest(const Context& context, const Points& source);

  std::vector<Tree> trees;
  std::unique_ptr<Point<T>[]> points;  // each cloud in the order of its leaves, then the rest
  int64_t leaf_count = 0, node_count = 0;
  std::unique_ptr<Leaf<T>[]> leaves;
  std::unique_ptr<Node<T>[]> nodes;
};

}  // namespace mmsparse::cpu
