#include "search/kd_tree.h"

#include <algorithm>
#include <climits>

#include "common/cpu.h"

namespace mmsparse::cpu {
namespace {

constexpr int kTaskPoints = 2048;

template <class T>
struct Box {
  T low[3] = {INFINITY, INFINITY, INFINITY}, high[3] = {-INFINITY, -INFINITY, -INFINITY};
  int row = INT_MAX;

  Box() = default;
  Box(const Point<T>* points, int count) {
    for (const Point<T>* point = points; point < points + count; ++point) {
      for (int axis = 0; axis < 3; ++axis) cover(axis, point->xyz[axis], point->xyz[axis]);
      row = std::min(row, point->row);
    }
  }
  explicit Box(const Node<T>& node) {
    for (int slot = 0; slot < kFanOut; ++slot) {
      for (int axis = 0; axis < 3; ++axis) cover(axis, node.low[axis][slot], node.high[axis][slot]);
      row = std::min(row, node.rows[slot]);
    }
  }

  void cover(int axis, T from, T to) {
    low[axis] = std::min(low[axis], from);
    high[axis] = std::max(high[axis], to);
  }
  void store(Node<T>* level, int child) const {
    Node<T>& node = level[child / kFanOut];
    for (int axis = 0; axis < 3; ++axis) {
      node.low[axis][child % kFanOut] = low[axis];
      node.high[axis][child % kFanOut] = high[axis];
    }
    node.rows[child % kFanOut] = row;
  }
};

// Moves the points for which `goes_first` holds to the front, with no branch to mispredict.
template <class T, class Test>
Point<T>* partition(Point<T>* begin, Point<T>* end, Test goes_first) {
  Point<T>* border = begin;
  for (Point<T>* at = begin; at < end; ++at) {
    const bool first = goes_first(*at);
    std::swap(*at, *border);
    border += first;
  }
  return border;
}

// std::nth_element, which takes over if the pivots are poor.
template <class T, class Key>
void select(Point<T>* begin, Point<T>* nth, Point<T>* end, Key key) {
  for (int tries = 32; tries && end - begin > 3; --tries) {
    const auto quarter = (end - begin) / 4;
    const auto a = key(begin[quarter]), b = key(begin[2 * quarter]), c = key(begin[3 * quarter]);
    const auto pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    Point<T>* border = partition(begin, end, [&](auto& point) { return key(point) < pivot; });
    if (border == begin) {
      border = partition(begin, end, [&](auto& point) { return key(point) == pivot; });
      if (nth < border) return;
    }
    if (border == nth) return;
    (nth < border ? end : begin) = border;
  }
  std::nth_element(begin, nth, end, [&](auto& a, auto& b) { return key(a) < key(b); });
}

// Consecutive points of a tree, which make a subtree.
struct Run {
  const Tree* tree;
  int first, count;
};

// Cuts across the widest axis. The first part is a full subtree, so no node needs pointers.
template <class T>
std::pair<Run, Run> split(Forest<T>& forest, Run run) {
  Point<T>* points = &forest.points[run.tree->begin + run.first];
  const Box<T> box(points, run.count);
  const auto extent = [&](int axis) { return box.high[axis] - box.low[axis]; };
  int axis = extent(1) > extent(0);
  if (extent(2) > extent(axis)) axis = 2;
  int half = kFanOut;
  while (2 * half < run.count) half *= 2;
  if (extent(axis) > 0)
    select(points, points + half, points + run.count, [=](auto& point) { return point.xyz[axis]; });
  else  // of equal points, searches want the lowest rows
    select(points, points + half, points + run.count, [](auto& point) { return point.row; });
  return {{run.tree, run.first, half}, {run.tree, run.first + half, run.count - half}};
}

template <class T>
[[gnu::noinline]] void build_leaves(Forest<T>& forest, Run run) {
  if (run.count > kFanOut) {
    const auto [first, second] = split(forest, run);
    build_leaves(forest, first);
    return build_leaves(forest, second);
  }
  const Point<T>* points = &forest.points[run.tree->begin + run.first];
  Leaf<T>& leaf = forest.leaves[run.tree->first_leaf + run.first / kFanOut];
  for (int slot = 0; slot < kFanOut; ++slot) {
    const Point<T> point = slot < run.count ? points[slot] : Point<T>{{NAN, NAN, NAN}, INT_MAX};
    for (int axis = 0; axis < 3; ++axis) leaf.xyz[axis][slot] = point.xyz[axis];
    leaf.rows[slot] = point.row;
  }
  Box<T>(points, run.count).store(&forest.nodes[run.tree->first_node[0]], run.first / kFanOut);
}

// Everything but the leaves' own boxes.
template <class T>
[[gnu::noinline]] void build_nodes(Forest<T>& forest, const Tree& tree) {
  int children = ceil_div(tree.size, kFanOut);
  for (int level = 0; level <= tree.top; ++level, children = ceil_div(children, kFanOut)) {
    Node<T>* nodes = &forest.nodes[tree.first_node[level]];
    for (int child = 0; level && child < children; ++child)
      Box<T>(forest.nodes[tree.first_node[level - 1] + child]).store(nodes, child);
    for (int child = children; child % kFanOut; ++child) Box<T>().store(nodes, child);
  }
}

}  // namespace

template <class T>
Forest<T>::Forest(const Context& context, const Points& source)
    : trees(source.clouds.count), points(new Point<T>[source.clouds.rows]) {
  const auto each = [&](size_t count, auto body) {
    parallel_for(context, count, 1 + count / 256, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  };
  each(trees.size(), [&](int cloud) {
    Tree& tree = trees[cloud];
    tree.begin = int(source.clouds.stated_begin(cloud));
    tree.end = int(source.clouds.stated_end(cloud));
    for (int row = tree.begin, rest = tree.end; row < tree.end; ++row) {
      const auto point = Point<T>::read(source.xyz, row);
      points[point.finite() ? tree.begin + tree.size++ : --rest] = point;
    }
  });

  std::vector<Run> large, small;
  const auto queue = [&](Run run) { (run.count > kTaskPoints ? large : small).push_back(run); };
  for (Tree& tree : trees) {
    if (!tree.size) continue;
    int64_t count = ceil_div(tree.size, kFanOut);
    tree.first_leaf = leaf_count;
    leaf_count += count;
    for (tree.top = 0;; ++tree.top) {
      tree.first_node[tree.top] = node_count;
      node_count += count = ceil_div(count, kFanOut);
      if (count == 1) break;
    }
    queue({&tree, 0, tree.size});
  }
  leaves.reset(new Leaf<T>[leaf_count]);
  nodes.reset(new Node<T>[node_count]);

  while (!large.empty()) {
    std::vector<std::pair<Run, Run>> halves(large.size());
    each(large.size(), [&](int i) { halves[i] = split(*this, large[i]); });
    large.clear();
    for (const auto& [first, second] : halves) queue(first), queue(second);
  }
  each(small.size(), [&](int i) { build_leaves(*this, small[i]); });
  each(trees.size(), [&](int cloud) {
    if (trees[cloud].size) build_nodes(*this, trees[cloud]);
  });
}

template struct Forest<float>;
template struct Forest<double>;

}  // namespace mmsparse::cpu
