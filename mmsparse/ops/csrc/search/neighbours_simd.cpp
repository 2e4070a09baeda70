#include <algorithm>

#include "search/slots.h"

namespace mmsparse::MMS_ISA {
namespace {

constexpr int kQueryGrain = 256;
constexpr int kLongestSortedList = 128;  // longer ones are heaps

constexpr int kFreeRows = 1024, kRowsPerHit = 384;  // how far a ball query reads in row order

// All rows in their own order, as leaves.
template <class T>
std::unique_ptr<Leaf<T>[]> unsorted_leaves(const Context& context, const Points& points) {
  const int rows = points.clouds.rows;
  std::unique_ptr<Leaf<T>[]> leaves(new Leaf<T>[ceil_div(rows, kFanOut)]);
  parallel_for(context, round_up(rows, kFanOut), 1024 * kFanOut, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      const auto point = Point<T>::read(points.xyz, std::min(row, rows - 1));
      for (int axis = 0; axis < 3; ++axis)
        leaves[row / kFanOut].xyz[axis][row % kFanOut] = point.xyz[axis];
    }
  });
  return leaves;
}

// Returns the new count. A full heap drops its last rank.
template <class T>
[[gnu::noinline]] int add_to_heap(Rank<T>* heap, int count, int capacity, Rank<T> rank) {
  if (count == capacity) std::pop_heap(heap, heap + count--);
  heap[count++] = rank;
  std::push_heap(heap, heap + count);
  return count;
}

template <class T>
[[gnu::noinline]] void sort_heap(Rank<T>* heap, int count) {
  std::sort_heap(heap, heap + count);
}

// One query's walk down a tree, best child first.
template <class T, bool kBall>
struct Walk {
  using S = Slots<T>;

  const Forest<T>& forest;
  const Tree& tree;
  Point<T> query;
  Shell<T> shell;
  Rank<T>* list;
  int capacity, count = 0;
  Rank<T> limit = Rank<T>::none();  // what a point must beat

  // Leaves the `count` best points in `list`, in order.
  void run() {
    if (tree.size && query.finite()) visit_node(tree.top, 0);
    if (capacity > kLongestSortedList) sort_heap(list, count);
  }

  // The same for a ball, without the tree. False if it gave up.
  bool scan(const Leaf<T>* unsorted) {
    int64_t last = tree.begin + kFreeRows;
    for (int first = tree.begin / kFanOut * kFanOut; first < tree.end; first += kFanOut) {
      if (first > last) return count = 0, false;
      unsigned hits = S::where([&](int slot) {
        const auto to = S::to_points(unsorted[first / kFanOut], slot, query.xyz);
        return shell.meets(to, to);
      });
      for (; hits; hits &= hits - 1) {
        const int row = first + first_slot(hits);
        if (row < tree.begin || row >= tree.end) continue;
        list[count++] = Rank<T>::of(0, row);
        if (count == capacity) return true;
        last += kRowsPerHit;
      }
    }
    return true;
  }

  MMS_INLINE void keep(Rank<T> rank) {
    if (capacity > kLongestSortedList) {
      count = add_to_heap(list, count, capacity, rank);
      if (count == capacity) limit = list[0];
      return;
    }
    count += count < capacity;
    Rank<T>* at = list + count - 1;
    for (; at > list && rank < at[-1]; --at) *at = at[-1];
    *at = rank;
    if (count == capacity) limit = list[count - 1];
  }

  MMS_INLINE void visit_leaf(int index) {
    const Leaf<T>& leaf = forest.leaves[tree.first_leaf + index];
    T squared[kFanOut];
    unsigned open = S::where([&](int slot) {
      const auto to = S::to_points(leaf, slot, query.xyz);
      S::store(squared + slot, to);
      return kBall ? shell.meets(to, to) : to <= limit.squared();
    });
    for (; open; open &= open - 1) {
      const int slot = first_slot(open);
      const auto rank = Rank<T>::of(kBall ? 0 : squared[slot], leaf.rows[slot]);
      if (rank < limit) keep(rank);
    }
  }

  [[gnu::noinline]] void visit_node(int level, int index) {
    const Node<T>& node = forest.nodes[tree.first_node[level] + index];
    T squared[kFanOut];
    unsigned open = S::where([&](int slot) {
      const auto near = S::to_near_side(node, slot, query.xyz);
      S::store(squared + slot, near);
      return kBall ? shell.meets(near, S::to_far_side(node, slot, query.xyz))
                   : near <= limit.squared();
    });
    while (open) {
      int best = 0;
      Rank<T> bound = limit;
      for (unsigned rest = open; rest; rest &= rest - 1) {
        const int slot = first_slot(rest);
        const auto rank = Rank<T>::of(kBall ? 0 : squared[slot], node.rows[slot]);
        const bool better = rank < bound;
        best = better ? slot : best;
        bound = better ? rank : bound;
      }
      if (!(bound < limit)) return;
      level ? visit_node(level - 1, index * kFanOut + best) : visit_leaf(index * kFanOut + best);
      open &= ~(1u << best);
      if (!kBall)
        open &= S::where([&](int slot) { return S::load(squared + slot) <= limit.squared(); });
    }
  }
};

template <class T, bool kBall>
void search(const Context& context, const NeighbourJob& job) {
  const Forest<T> forest(context, job.points);
  const auto unsorted = kBall ? unsorted_leaves<T>(context, job.points) : nullptr;
  const Clouds& clouds = job.queries.clouds;
  const int capacity = std::min(job.k, job.points.clouds.rows);
  const int64_t stride = capacity + 16;  // keeps threads off each other's cache lines
  std::vector<Rank<T>> lists(context.threads * stride);
  parallel_for(
      context, clouds.rows, kQueryGrain, [&](int begin, int end) __attribute__((noinline)) {
        Rank<T>* list = &lists[thread_index(context) * stride];
        int cloud = 0;
        for (int step = 1 << 29; step; step /= 2)
          if (cloud + step < clouds.count && clouds.stated_begin(cloud + step) <= begin)
            cloud += step;
        for (int i = begin; i < end; ++i) {
          while (clouds.stated_end(cloud) <= i) ++cloud;
          const Tree& tree = forest.trees[cloud];
          const Point<T> query = job.self ? forest.points[i] : Point<T>::read(job.queries.xyz, i);
          Walk<T, kBall> walk{forest, tree, query, job.shell<T>(), list, capacity};
          if (!kBall || !walk.scan(unsorted.get())) walk.run();
          const auto found = [&](int slot) {
            return slot < walk.count ? list[slot] : Rank<T>::none();
          };
          for (int slot = 0; slot < job.k; ++slot)
            job.write(query.row, slot, found(slot), found(0), tree.begin, tree.end);
        }
      });
}

}  // namespace

void find_neighbours(const Context& context, const NeighbourJob& job, char*) {
  dispatch_cpu_floating(job.points.dtype, [&](auto zero) {
    using T = decltype(zero);
    job.ball ? search<T, true>(context, job) : search<T, false>(context, job);
  });
}

}  // namespace mmsparse::MMS_ISA
