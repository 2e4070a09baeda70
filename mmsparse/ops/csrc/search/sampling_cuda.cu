// Furthest point sampling in rounds, each of which takes many picks at once.
//
// Call a point's d² to the closest pick its gap. Picks come in order of falling gap, then rising
// row, and a pick narrows only the gaps of points that lie within its own. So if no point within
// p's gap ranks above p, nothing can narrow that gap before p's turn, and p can be taken now.
// Sorting by the gaps at which points were taken then gives the order of one pick at a time.
//
// A team of blocks samples a cloud, and each block has 32 buckets of its sorted points. In a round
// every bucket nominates its furthest point. Each block then refuses the nominees that one of its
// points outranks in that way, and narrows its gaps around those that nobody refused.
#include "common/carver.h"
#include "search/z_order.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kMostTeamed = 256;  // blocks in a launch that has teams of several
constexpr int kRowsPerBlock = 512;
constexpr int kStaticShared = 10 << 10;  // bytes that the kernel's own arrays may take

template <class T>
struct Candidate {
  Point<T> point;
  T gap;
  int refused;  // of a nominee

  __device__ __forceinline__ bool outranks(const Candidate& other) const {
    return gap > other.gap || (gap == other.gap && point.row < other.point.row);
  }
  __device__ __forceinline__ bool objects_to(const Candidate& other) const {
    return outranks(other) && squared_distance(point, other.point) < other.gap;
  }
  __device__ __forceinline__ bool reaches(const Box<T>& box) const {
    return box.to_near_side(point) < gap;
  }
  __device__ __forceinline__ Candidate from_lane(int lane) const {
    const T* xyz = point.xyz;
    return {{{of_lane(xyz[0], lane), of_lane(xyz[1], lane), of_lane(xyz[2], lane)},
             of_lane(point.row, lane)},
            of_lane(gap, lane)};
  }
};

__device__ __forceinline__ uint32_t warp_max(uint32_t value) { return ~warp_min(~value); }

// 32 bits that never fall as the gap grows, and are 0 only for a gap of 0.
template <class T>
__device__ __forceinline__ uint32_t level_of(T gap) {
  return max(uint32_t(bits_of(gap) >> (8 * sizeof(T) - 32)), uint32_t(gap > 0));
}

template <class T>
__device__ __forceinline__ Candidate<T> best_of_warp(const Candidate<T>& own) {
  const BitsOf<T> bits = bits_of(own.gap);
  const auto high = uint32_t(bits >> (8 * sizeof(T) - 32));
  bool wins = high == warp_max(high);
  if (sizeof(T) == 8) wins &= uint32_t(bits) == warp_max(wins ? uint32_t(bits) : 0);
  wins &= uint32_t(own.point.row) == warp_min(wins ? uint32_t(own.point.row) : UINT_MAX);
  return own.from_lane(first_lane(lanes_where(wins)));
}

// A number that rises as the gap falls, up to infinity for a gap of 0.
template <class T>
__device__ __forceinline__ T turn_of(T gap) {
  const BitsOf<T> bits = bits_of(T(INFINITY)) - bits_of(gap);
  T turn;
  memcpy(&turn, &bits, sizeof turn);
  return turn;
}

struct Counters {
  unsigned arrivals;  // at the team's barrier
  int settled;        // picks that rank above every point that is left
};

// What the blocks of a team share.
template <class T>
struct Board {
  Candidate<T>* nominees;  // two sets for alternate rounds, each with an entry for every warp
  Counters* counters;
};

template <class T>
struct Workspace {
  char* sort;
  T* turns;  // (rows, 3): turn_of(the gap at which the row was taken), 0, 0
  Board<T> boards;
  int64_t bytes;

  Workspace(const Points& points, char* memory) {
    Carver carver{memory};
    sort = carver.take(search_workspace_bytes(points));
    turns = carver.take<T>(3 * int64_t(points.clouds.rows));
    boards = {carver.take<Candidate<T>>(2 * kMostTeamed * kWarp),
              carver.take<Counters>(kMostTeamed)};
    bytes = carver.used;
  }
};

// Every cloud has a block, and the blocks beyond those are shared out by rows.
struct Team {
  int cloud = 0, first, size;
  unsigned arrivals = 0;

  __device__ Team(const SafeClouds& clouds) {
    const int rows = clouds.rows_of(clouds.count - 1).end;
    const int64_t spare = gridDim.x - clouds.count;
    const auto first_of = [&](int index) {
      if (index == clouds.count) return int(gridDim.x);
      return index + int(spare * clouds.rows_of(index).begin / rows);
    };
    for (int high = clouds.count; high - cloud > 1;) {
      const int middle = (cloud + high) / 2;
      (first_of(middle) <= blockIdx.x ? cloud : high) = middle;
    }
    first = first_of(cloud);
    size = first_of(cloud + 1) - first;
  }

  __device__ __forceinline__ void meet(unsigned* counter) {
    __syncthreads();
    if (size == 1) return;
    arrivals += size;
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
      unsigned seen;
      do {
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
      } while (int(seen - arrivals) < 0);
    }
    __syncthreads();
  }
};

// A block's points, cut into a bucket for each warp. Its methods are called by whole warps.
template <class T>
struct Tile {
  static constexpr int kRowBytes = sizeof(Point<T>) + sizeof(T) + sizeof(uint32_t);
  Point<T>* points;
  T* gaps;
  uint32_t* history;  // for each bucket, the levels at which its points were taken, in turn
  int size, share;

  __device__ __forceinline__ Span bucket(int index) const {
    return {min(index * share, size), min((index + 1) * share, size)};
  }

  // Takes the cloud's first pick. Returns the bucket's box.
  __device__ __forceinline__ Box<T> start(int index, const Point<T>* sorted, const Point<T>& pick,
                                          T* turns) const {
    Box<T> box = Box<T>::empty();
    for (int at = bucket(index).begin + lane_index(); at < bucket(index).end; at += kWarp) {
      const Point<T> point = points[at] = load_point(sorted + at);
      // A pick that is not finite gives NaN, which fmin passes over.
      gaps[at] = point.finite() ? fmin(squared_distance(point, pick), T(INFINITY)) : 0;
      box.cover(point, point);
      T* turn = turns + 3 * int64_t(point.row);
      turn[0] = turn_of(T(0)), turn[1] = turn[2] = 0;
    }
    box.cover_warp();
    return box;
  }

  __device__ __forceinline__ Candidate<T> furthest(int index) const {
    Candidate<T> best{};
    for (int at = bucket(index).begin + lane_index(); at < bucket(index).end; at += kWarp)
      if (const Candidate<T> next{load_point(points + at), gaps[at]}; next.outranks(best))
        best = next;
    return best_of_warp(best);
  }

  // Calls visit(place) on the points of the buckets whose bits are set.
  template <class Visit>
  __device__ __forceinline__ void each_point(unsigned buckets, Visit visit) const {
    while (buckets) {  // a run of buckets at a time
      const unsigned past = buckets + (buckets & -buckets);
      const int end = past ? bucket(first_lane(past)).begin : size;
      for (int at = bucket(first_lane(buckets)).begin + lane_index(); at < end; at += kWarp)
        visit(at);
      buckets &= past;
    }
  }

  __device__ __forceinline__ bool objects_to(const Candidate<T>& nominee, unsigned buckets) const {
    bool objects = false;
    each_point(buckets, [&](int at) {
      objects |= Candidate<T>{load_point(points + at), gaps[at]}.objects_to(nominee);
    });
    return lanes_where(objects);
  }

  __device__ __forceinline__ void narrow_gaps(const Candidate<T>& pick, unsigned buckets) const {
    using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
    each_point(buckets, [&](int at) {
      const T squared = squared_distance(load_point(points + at), pick.point);
      if (squared < pick.gap) atomicMin(reinterpret_cast<Word*>(gaps + at), Word(bits_of(squared)));
    });
  }
};

// The nominees of the same warp of every block. That shares those near a block among its warps.
template <class T>
struct Nominees {
  Candidate<T>* entries;
  int count;
  unsigned near = 0;  // bit i is for entry 32 i + lane

  // Notes which reach `box`, and returns the highest level.
  __device__ __forceinline__ uint32_t screen(const Box<T>& box) {
    uint32_t top = 0;
#pragma unroll 4
    for (int at = lane_index(); at < count; at += kWarp) {
      const Candidate<T> one{load_point(&entries[at].point), entries[at].gap};
      top = max(top, level_of(one.gap));
      near |= unsigned(one.reaches(box)) << at / kWarp;
    }
    return warp_max(top);
  }

  // The whole warp calls visit(nominee, entry) on each that is near and, if asked, not refused.
  template <bool kUnrefused, class Visit>
  __device__ __forceinline__ void each_near(Visit visit) const {
    for (int first = 0; first < count; first += kWarp) {
      Candidate<T> own{};
      bool counts = near >> first / kWarp & 1;
      if (const Candidate<T>* entry = entries + first + lane_index(); counts) {
        own = {load_point(&entry->point), entry->gap};
        counts = !(kUnrefused && entry->refused);
      }
      for (unsigned left = lanes_where(counts); left; left &= left - 1)
        visit(own.from_lane(first_lane(left)), entries + first + first_lane(left));
    }
  }
};

// `room` is how many points fit the dynamic shared memory. A larger tile stays in global memory.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sampling_kernel(SortedClouds<T> sorted, const void* xyz, T* turns, Board<T> boards, int room) {
  extern __shared__ uint4 shared_words[];
  __shared__ Candidate<T> own_nominees[2 * kWarp], furthest[kWarp];
  __shared__ Counters own_counters;
  __shared__ Box<T> boxes[kWarp], block_box;
  __shared__ uint32_t top_levels[kWarp], narrowed;

  Team team(sorted.clouds);
  const Span cloud = sorted.clouds.rows_of(team.cloud), picks = sorted.partners.rows_of(team.cloud);
  if (cloud.begin == cloud.end) return;
  const Board<T> board = team.size == 1 ? Board<T>{own_nominees, &own_counters}
                                        : Board<T>{boards.nominees + 2 * team.first * kWarp,
                                                   boards.counters + team.first};
  const int lane = lane_index(), warp = threadIdx.x / kWarp, member = blockIdx.x - team.first;
  const int most = ceil_div(cloud.end - cloud.begin, team.size);
  const int begin = min(cloud.begin + member * most, cloud.end),
            size = min(most, cloud.end - begin);

  Tile<T> tile{sorted.points + begin, static_cast<T*>(sorted.spare) + 2 * int64_t(begin)};
  if (size <= room) {
    tile.points = reinterpret_cast<Point<T>*>(shared_words);
    tile.gaps = reinterpret_cast<T*>(tile.points + size);
  }
  tile.history = reinterpret_cast<uint32_t*>(tile.gaps + size);
  tile.size = size;
  tile.share = ceil_div(size, kWarp);

  Box<T> box = tile.start(warp, sorted.points + begin, Point<T>::read(xyz, cloud.begin), turns);
  if (lane == 0) boxes[warp] = box;
  __syncthreads();
  box = boxes[lane];  // from here on, a lane stands for a bucket
  if (warp == 0) {
    Box<T> whole = box;
    whole.cover_warp();
    if (lane == 0) block_box = whole, own_counters = {}, narrowed = kAllLanes;
  }

  uint32_t* history = tile.history + tile.bucket(warp).begin;
  int taken = 0, settled = 0;  // of the warp's bucket
  for (int round = 0;; ++round) {
    __syncthreads();
    if (narrowed >> warp & 1)
      if (const Candidate<T> best = tile.furthest(warp); lane == 0) furthest[warp] = best;
    __syncthreads();
    if (threadIdx.x == 0) narrowed = 0;

    // Most nominees are outranked by another of their block, and nobody else need look at them.
    Nominees<T> nominees{board.nominees + (round % 2 * kWarp + warp) * team.size, team.size};
    const Candidate<T> rival = furthest[lane];
    Candidate<T> own = furthest[warp];
    if (lanes_where(rival.objects_to(own))) own.gap = 0;
    if (lane == 0) nominees.entries[member] = own;
    team.meet(&board.counters->arrivals);

    if (board.counters->settled >= picks.end - picks.begin - 1) return;
    if (const uint32_t top = nominees.screen(block_box); lane == 0) top_levels[warp] = top;
    nominees.template each_near<false>([&](const Candidate<T>& nominee, Candidate<T>* entry) {
      const unsigned buckets = lanes_where(rival.outranks(nominee) && nominee.reaches(box));
      if (!buckets) return;
      const bool objects =
          lanes_where(rival.objects_to(nominee)) || tile.objects_to(nominee, buckets);
      if (objects && lane == 0) atomicExch(&entry->refused, 1);
    });
    team.meet(&board.counters->arrivals);

    const uint32_t top = warp_max(top_levels[lane]);
    if (top == 0) return;  // every position is taken
    const bool stands = own.gap > 0 && !nominees.entries[member].refused;
    nominees.template each_near<true>([&](const Candidate<T>& pick, Candidate<T>*) {
      const unsigned buckets =
          lanes_where(box.to_near_side(pick.point) < fmin(pick.gap, rival.gap));
      if (buckets && lane == 0) atomicOr(&narrowed, buckets);
      tile.narrow_gaps(pick, buckets);
    });

    // Picks come out of turn. Those above every nominee have their place for good.
    const int more = __popc(lanes_where(settled + lane < taken && history[settled + lane] > top));
    if (lane == 0 && more) atomicAdd(&board.counters->settled, more);
    if (lane == 0 && stands) {
      history[taken] = level_of(own.gap);
      turns[3 * int64_t(own.point.row)] = turn_of(own.gap);
    }
    settled += more;
    taken += stands;
  }
}

// After a cloud's first row come those that were taken, and then the first row again.
template <class T>
__global__ void list_picks_kernel(SamplingJob job, SortedClouds<T> by_turn) {
  const int slot = int(item_index());
  if (slot >= job.picks.rows) return;
  const int index = by_turn.partners.cloud_of(slot);
  const Span cloud = by_turn.clouds.rows_of(index);
  const int place = slot - by_turn.partners.rows_of(index).begin - 1;
  int row = cloud.begin;
  if (in_range(place, cloud.end - cloud.begin))
    if (const Point<T> pick = load_point(by_turn.points + cloud.begin + place); pick.finite())
      row = pick.row;
  job.indices[slot] = job.index_of(row, cloud.begin, cloud.end);
}

template <class T>
void sample(const Context& context, const SamplingJob& job, char* memory) {
  Workspace<T> space(job.points, memory);
  auto sorted = sort_clouds<T>(context, job.points, job.picks, space.sort);
  const Clouds& clouds = job.points.clouds;
  const int wanted = int(ceil_div(clouds.rows, kRowsPerBlock));
  const int blocks = std::min({wanted, context.multiprocessors, kMostTeamed});
  const void* xyz = job.points.xyz;
  const int bytes = context.shared_bytes - kStaticShared;
  int room = bytes / Tile<T>::kRowBytes;
  void* arguments[] = {&sorted, &xyz, &space.turns, &space.boards, &room};
  const auto* kernel = reinterpret_cast<const void*>(sampling_kernel<T>);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  if (blocks > clouds.count) {  // blocks wait for each other, so all must run at once
    fill_bytes(context, space.boards.counters, 0, blocks * sizeof(Counters));
    check(cudaLaunchCooperativeKernel(kernel, blocks, kThreads, arguments, bytes,
                                      stream_of(context)));
  } else {
    check(cudaLaunchKernel(kernel, clouds.count, kThreads, arguments, bytes, stream_of(context)));
  }
  // On a line, the Z-order is the plain order, with ties going by row.
  const Points turns{job.points.dtype, space.turns, clouds};
  launch_items(context, list_picks_kernel<T>, job.picks.rows, job,
               sort_clouds<T>(context, turns, job.picks, space.sort));
}

}  // namespace

int64_t sampling_workspace_bytes(const Points& points) {
  return points.dtype == DType::Float64 ? Workspace<double>(points, nullptr).bytes
                                        : Workspace<float>(points, nullptr).bytes;
}

void sample_furthest(const Context& context, const SamplingJob& job, char* workspace) {
  job.points.dtype == DType::Float64 ? sample<double>(context, job, workspace)
                                     : sample<float>(context, job, workspace);
}

}  // namespace mmsparse::cuda
