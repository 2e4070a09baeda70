#include <algorithm>

#include "search/slots.h"

namespace mmsparse::MMS_ISA {
namespace {

// For each child of a node, its point furthest from the picks so far.
template <class T>
struct alignas(64) Furthest {
  T squared[kFanOut];
  int rows[kFanOut];
};

// Takes a new pick into account, in those subtrees alone where it can be the closest to a point.
template <class T>
struct Update {
  using S = Slots<T>;
  struct Winner {
    T squared;
    int row;
  };

  const Forest<T>& forest;
  const Tree& tree;
  T* closest;  // for each slot of each leaf, d² to the closest pick
  Furthest<T>* furthest;
  Point<T> pick;
  bool first;  // nothing is stored yet

  static MMS_INLINE Winner winner(const T* squared, const int* rows) {
    auto tops = S::load(squared);
    for (int slot = S::kLanes; slot < kFanOut; slot += S::kLanes)
      tops = S::larger(tops, S::load(squared + slot));
    T top = tops[0];
    for (int lane = 1; lane < S::kLanes; ++lane) top = std::max(top, T(tops[lane]));
    unsigned tied = S::where([&](int slot) { return S::load(squared + slot) == top; });
    int row = rows[first_slot(tied)];
    while (tied &= tied - 1) row = std::min(row, rows[first_slot(tied)]);
    return {top, row};
  }

  MMS_INLINE Winner leaf(int index) {
    const Leaf<T>& leaf = forest.leaves[tree.first_leaf + index];
    T* squared = closest + (tree.first_leaf + index) * kFanOut;
    for (int slot = 0; first && slot < kFanOut; ++slot)
      squared[slot] = index * kFanOut + slot < tree.size ? INFINITY : 0;
    for (int slot = 0; slot < kFanOut; slot += S::kLanes) {
      const auto now = S::to_points(leaf, slot, pick.xyz), before = S::load(squared + slot);
      S::store(squared + slot, now < before ? now : before);
    }
    return winner(squared, leaf.rows);
  }

  [[gnu::noinline]] Winner node(int level, int index) {
    const Node<T>& boxes = forest.nodes[tree.first_node[level] + index];
    Furthest<T>& own = furthest[tree.first_node[level] + index];
    if (first) own = {};
    unsigned open = S::where([&](int slot) {
      return first ? S::load(boxes.low[0] + slot) <= S::load(boxes.high[0] + slot)
                   : S::to_near_side(boxes, slot, pick.xyz) < S::load(own.squared + slot);
    });
    for (; open; open &= open - 1) {
      const int slot = first_slot(open), child = index * kFanOut + slot;
      const Winner best = level ? node(level - 1, child) : leaf(child);
      own.squared[slot] = best.squared;
      own.rows[slot] = best.row;
    }
    return winner(own.squared, own.rows);
  }
};

template <class T>
void sample(const Context& context, const SamplingJob& job) {
  const Forest<T> forest(context, job.points);
  const std::unique_ptr<T[]> closest(new T[forest.leaf_count * kFanOut]);
  const std::unique_ptr<Furthest<T>[]> furthest(new Furthest<T>[forest.node_count]);
  parallel_for(context, job.picks.count, 1, [&](int cloud, int) {
    const Tree& tree = forest.trees[cloud];
    int* out = job.indices + job.picks.stated_begin(cloud);
    const int picks = int(job.picks.stated_end(cloud) - job.picks.stated_begin(cloud));
    std::fill_n(out, picks, job.index_of(tree.begin, tree.begin, tree.end));
    for (int i = 1, row = tree.begin; tree.size && i < picks; ++i) {
      const auto pick = Point<T>::read(job.points.xyz, row);
      Update<T> update{forest, tree, closest.get(), furthest.get(), pick, i == 1};
      const auto best = update.node(tree.top, 0);
      if (best.squared == 0) break;  // every position is taken
      row = best.row;
      out[i] = job.index_of(row, tree.begin, tree.end);
    }
  });
}

}  // namespace

void sample_furthest(const Context& context, const SamplingJob& job, char*) {
  dispatch_cpu_floating(job.points.dtype, [&](auto zero) { sample<decltype(zero)>(context, job); });
}

}  // namespace mmsparse::MMS_ISA
