// A warp serves one query. Its lanes test 32 boxes or points at once, and hold the 32 best so far.
#include "search/z_order.cuh"

namespace mmsparse::cuda {
namespace {

constexpr int kSearchBlock = 128;
constexpr int kMostInsertions = 10;  // more newcomers than this are sorted and merged instead
constexpr int kFreeRows = 384, kRowsPerHit = 128;  // how far a ball query reads in row order

template <class T>
__device__ __forceinline__ Rank<T> rank_of_lane(Rank<T> rank, int lane) {
  return {of_lane(rank.row, lane), of_lane(rank.bits, lane)};
}

// One step of a sorting network: the lane whose bit `step` is clear keeps the lower rank.
template <class T>
__device__ __forceinline__ Rank<T> exchange(Rank<T> own, int partner, int step) {
  const Rank<T> other{__shfl_xor_sync(kAllLanes, own.row, partner),
                      __shfl_xor_sync(kAllLanes, own.bits, partner)};
  return (other < own) != bool(lane_index() & step) ? other : own;
}

template <class T>
__device__ __forceinline__ Rank<T> warp_sort(Rank<T> rank) {
  MMS_UNROLL
  for (int half = 1; half < kWarp; half *= 2) {
    MMS_UNROLL
    for (int step = half; step; step /= 2)
      rank = exchange(rank, step == half ? 2 * half - 1 : step, step);
  }
  return rank;
}

// The lower half of two sorted lists, in order.
template <class T>
__device__ __forceinline__ Rank<T> warp_merge(Rank<T> first, Rank<T> second) {
  second = rank_of_lane(second, kWarp - 1 - lane_index());
  Rank<T> rank = second < first ? second : first;
  MMS_UNROLL
  for (int step = kWarp / 2; step; step /= 2) rank = exchange(rank, step, step);
  return rank;
}

// Finds up to 32 neighbours. With kMany, from the rank `floor` on, so that rounds give any number.
template <class T, bool kBall, bool kMany>
struct Walk {
  const Point<T>* points;
  const Box<T>* boxes;
  Span cloud;
  Point<T> query;
  Shell<T> shell;
  int wanted;
  Rank<T> floor;
  Span seeded = {0, 0};             // places that are in the list already
  Rank<T> list = Rank<T>::none();   // ascending over the lanes
  Rank<T> limit = Rank<T>::none();  // what a point must beat

  __device__ __forceinline__ Rank<T> rank_point(int at) const {
    if (at < cloud.begin || at >= cloud.end) return Rank<T>::none();
    const Point<T> point = load_point(points + at);
    const T squared = squared_distance(point, query);
    const auto rank = Rank<T>::of(kBall ? 0 : squared, point.row);
    bool counts = kBall ? shell.meets(squared, squared) : at < seeded.begin || at >= seeded.end;
    if (kMany) counts &= !(rank < floor);
    return counts ? rank : Rank<T>::none();
  }

  // No point of the box has a lower rank.
  __device__ __forceinline__ Rank<T> rank_box(const BoxLevels& levels, int level, int index) const {
    const int shift = 5 * (level + 1);
    if (index < cloud.begin >> shift || index > (cloud.end - 1) >> shift) return Rank<T>::none();
    const Box<T>* stored = boxes + levels.first[level] + index;
    const Box<T> box{load_point(&stored->low), load_point(&stored->high)};
    const T near = box.to_near_side(query);
    const bool counts = kBall ? shell.meets(near, box.to_far_side(query))
                              : !kMany || box.to_far_side(query) >= floor.squared();
    return counts ? Rank<T>::of(kBall ? 0 : near, box.low.row) : Rank<T>::none();
  }

  // The points around the query's place on the curve give a close limit from the start.
  __device__ __forceinline__ void seed(int place) {
    const int first = max(cloud.begin, min(place - kWarp / 2, cloud.end - kWarp));
    const Rank<T> rank = rank_point(first + lane_index());
    list = warp_sort(rank < limit ? rank : limit);
    limit = rank_of_lane(list, wanted - 1);
    seeded = {first, first + kWarp};
  }

  __device__ __forceinline__ void visit_leaf(int index) {
    const Rank<T> rank = rank_point(index * kWarp + lane_index());
    unsigned newcomers = lanes_where(rank < limit);
    if (!newcomers) return;
    if (__popc(newcomers) > kMostInsertions) {
      list = warp_merge(list, warp_sort(rank));
    } else {
      for (; newcomers; newcomers &= newcomers - 1) {
        const Rank<T> newcomer = rank_of_lane(rank, first_lane(newcomers));
        const Rank<T> previous{__shfl_up_sync(kAllLanes, list.row, 1),
                               __shfl_up_sync(kAllLanes, list.bits, 1)};
        if (newcomer < list) list = lane_index() && newcomer < previous ? previous : newcomer;
      }
    }
    limit = rank_of_lane(list, wanted - 1);
  }

  // Calls visit(index) on each of 32 boxes that can still hold a neighbour, roughly best first.
  template <class Visit>
  __device__ __forceinline__ void each_open(Rank<T> bound, int first, Visit visit) {
    const uint32_t priority =
        kBall ? bits_of(float(bound.row)) : uint32_t(bound.bits >> (8 * sizeof(T) - 32));
    for (uint32_t ticket = priority / kWarp * kWarp + lane_index();;) {
      const uint32_t best = warp_min(bound < limit ? ticket : UINT_MAX);
      if (best == UINT_MAX) return;
      if (best == ticket) ticket = UINT_MAX;
      visit(first + best % kWarp);
    }
  }

  // Levels above `top` pass straight down, which keeps the walk's stack in registers.
  template <int kLevel>
  __device__ __forceinline__ void descend(const BoxLevels& levels, int top, int first) {
    const int lane = lane_index();
    if (kLevel >= top) first = cloud.begin >> 5 * (kLevel + 1);
    const Rank<T> bound = kLevel <= top ? rank_box(levels, kLevel, first + lane)
                                        : Rank<T>::of(lane ? INFINITY : 0, 0);
    each_open(bound, first, [&](int index) {
      if constexpr (kLevel == 0)
        visit_leaf(index);
      else
        descend<kLevel - 1>(levels, top, index * kWarp);
    });
  }

  __device__ __forceinline__ void run(const BoxLevels& levels, int place) {
    if (!kBall) seed(place);
    int top = 0;
    while (((cloud.end - 1) >> 5 * (top + 1)) - (cloud.begin >> 5 * (top + 1)) >= kWarp) ++top;
    descend<kMaxBoxLevels - 1>(levels, top, 0);
  }
};

// About where `query` would be among the sorted points of a cloud.
template <class T>
__device__ __forceinline__ int place_on_curve(const Point<T>* points, Span span, Point<T> query) {
  while (span.end - span.begin > 2) {
    const int step = (span.end - span.begin + kWarp - 1) / kWarp;
    const int probe = span.begin + lane_index() * step;
    const int before =
        __popc(lanes_where(probe < span.end && z_before(load_point(points + probe), query)));
    span.begin += max(before - 1, 0) * step;
    span.end = min(span.end, span.begin + step);
  }
  return span.end;
}

// Answers a ball query without the boxes. False if it gave up.
template <class T>
__device__ __forceinline__ bool scan_rows(const NeighbourJob& job, Span cloud, Point<T> query,
                                          Shell<T> shell) {
  const int lane = lane_index();
  Rank<T> first = Rank<T>::none();
  int count = 0;
  for (int begin = cloud.begin; begin < cloud.end && count < job.k; begin += kWarp) {
    if (begin - cloud.begin - kFreeRows > int64_t(count) * kRowsPerHit) return false;
    const int row = begin + lane;
    const T squared =
        squared_distance(Point<T>::read(job.points.xyz, min(row, cloud.end - 1)), query);
    const bool hit = row < cloud.end && shell.meets(squared, squared);
    const unsigned hits = lanes_where(hit);
    if (!hits) continue;
    if (!count) first = Rank<T>::of(0, begin + first_lane(hits));
    const int slot = count + __popc(hits & ((1u << lane) - 1));
    if (hit && slot < job.k)
      job.write(query.row, slot, Rank<T>::of(0, row), first, cloud.begin, cloud.end);
    count += __popc(hits);
  }
  for (int slot = count + lane; slot < job.k; slot += kWarp)
    job.write(query.row, slot, Rank<T>::none(), first, cloud.begin, cloud.end);
  return true;
}

template <class T, bool kBall, bool kMany>
__global__ void __launch_bounds__(kSearchBlock, sizeof(T) == 4 ? 8 : 4)
    neighbours_kernel(NeighbourJob job, SortedClouds<T> sorted, BoxLevels levels, Shell<T> shell) {
  const int item = blockIdx.x * (kSearchBlock / kWarp) + threadIdx.x / kWarp;
  if (item >= job.queries.clouds.rows) return;
  const Span cloud = sorted.clouds.rows_of(sorted.partners.cloud_of(item));
  const Point<T> query =
      job.self ? load_point(sorted.points + item) : read_canonical<T>(job.queries.xyz, item);
  if (kBall) {
    if (scan_rows(job, cloud, query, shell)) return;
    __syncwarp();  // other lanes will overwrite what it wrote
  }
  const int place = kBall || job.self ? item : place_on_curve(sorted.points, cloud, query);
  bool more = cloud.begin < cloud.end && query.finite();
  Rank<T> first, floor = Rank<T>::of(0, 0);
  for (int done = 0; done < job.k; done += kWarp) {
    Walk<T, kBall, kMany> walk{
        sorted.points, sorted.boxes, cloud, query, shell, min(kWarp, job.k - done), floor};
    if (more) walk.run(levels, place);
    if (!done) first = rank_of_lane(walk.list, 0);
    if (lane_index() < walk.wanted)
      job.write(query.row, done + lane_index(), walk.list, first, cloud.begin, cloud.end);
    if (!kMany) break;
    more = walk.limit < Rank<T>::none();
    floor = {walk.limit.row + 1, walk.limit.bits};
  }
}

template <class T>
void search(const Context& context, const NeighbourJob& job, char* workspace) {
  const auto sorted = sort_clouds<T>(context, job.points, job.queries.clouds, workspace);
  const BoxLevels levels = build_boxes(context, sorted, job.points.clouds.rows);
  const auto kernel = job.ball        ? neighbours_kernel<T, true, true>
                      : job.k > kWarp ? neighbours_kernel<T, false, true>
                                      : neighbours_kernel<T, false, false>;
  const int blocks = ceil_div(job.queries.clouds.rows, kSearchBlock / kWarp);
  kernel<<<blocks, kSearchBlock, 0, stream_of(context)>>>(job, sorted, levels, job.shell<T>());
}

}  // namespace

void find_neighbours(const Context& context, const NeighbourJob& job, char* workspace) {
  job.points.dtype == DType::Float64 ? search<double>(context, job, workspace)
                                     : search<float>(context, job, workspace);
}

}  // namespace mmsparse::cuda
