// A block samples one cloud. Each thread keeps the box and the furthest point of one bucket of
// sorted points in registers, and its warp revisits the bucket only if a pick comes close enough.
// The buckets of a large cloud are cut into smaller ones in turn, which are kept in memory.
#include "search/z_order.cuh"

namespace mmsparse::cuda {
namespace {

template <class T>
constexpr int kMostThreads = sizeof(T) == 4 ? 1024 : 512;

constexpr int kLargeCloud = 1 << 18;
constexpr int kPart = 4 * kWarp;  // points in each of those smaller buckets

// A point and its d² to the closest pick.
template <class T>
struct Candidate {
  Point<T> point;
  T squared;

  __device__ __forceinline__ void keep_better(const Candidate& other) {
    if (other.squared > squared || (other.squared == squared && other.point.row < point.row))
      *this = other;
  }
};

template <class T>
struct Bucket {
  Box<T> box = Box<T>::empty();
  Candidate<T> furthest = {};

  __device__ __forceinline__ bool reached_by(const Point<T>& pick) const {
    return box.to_near_side(pick) < furthest.squared;
  }
};

// The lane with the largest d², and among those the lowest row.
template <class T>
__device__ __forceinline__ int winning_lane(T squared, int row) {
  const BitsOf<T> inverse = ~bits_of(squared);
  const auto high = uint32_t(inverse >> (8 * sizeof(T) - 32));
  bool wins = high == warp_min(high);
  const unsigned lanes = lanes_where(wins);
  if (!(lanes & (lanes - 1))) return first_lane(lanes);
  if (sizeof(T) == 8) wins &= uint32_t(inverse) == warp_min(wins ? uint32_t(inverse) : UINT_MAX);
  wins &= uint32_t(row) == warp_min(wins ? uint32_t(row) : UINT_MAX);
  return first_lane(lanes_where(wins));
}

template <class T>
__device__ __forceinline__ Candidate<T> best_of_warp(const Candidate<T>& own) {
  const int lane = winning_lane(own.squared, own.point.row);
  const T* xyz = own.point.xyz;
  return {{{of_lane(xyz[0], lane), of_lane(xyz[1], lane), of_lane(xyz[2], lane)},
           of_lane(own.point.row, lane)},
          of_lane(own.squared, lane)};
}

// A warp's work on buckets of points. `start` takes the first pick, and `update` a later one.
template <class T, int kLoads>
struct PlainBuckets {
  static constexpr int kUnit = kWarp;
  const Point<T>* points;
  T* closest;  // d² from each point to its closest pick

  __device__ PlainBuckets(const SortedClouds<T>& sorted, Span)
      : points(sorted.points), closest(static_cast<T*>(sorted.spare)) {}

  __device__ __forceinline__ Bucket<T> start(Span span, const Point<T>& pick) const {
    Box<T> box = Box<T>::empty();
    for (int at = span.begin + lane_index(); at < span.end; at += kWarp) {
      const Point<T> point = load_point(points + at);
      box.cover(point, point);
      closest[at] = point.finite() ? INFINITY : 0;
    }
    box.cover_warp();
    return {box, update(span, pick)};
  }

  __device__ __forceinline__ Candidate<T> update(Span span, const Point<T>& pick) const {
    Candidate<T> best{};
    for (int first = span.begin + lane_index(); first < span.end; first += kLoads * kWarp) {
      Candidate<T> loaded[kLoads] = {};
      MMS_UNROLL
      for (int i = 0; i < kLoads; ++i)
        if (const int at = first + i * kWarp; at < span.end)
          loaded[i] = {load_point(points + at), closest[at]};
      MMS_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const T squared = squared_distance(loaded[i].point, pick);
        if (squared < loaded[i].squared) closest[first + i * kWarp] = loaded[i].squared = squared;
        best.keep_better(loaded[i]);
      }
    }
    return best_of_warp(best);
  }
};

// The same on buckets of parts. A part is always read and written by the same lane.
template <class T>
struct NestedBuckets {
  static constexpr int kUnit = kPart;
  PlainBuckets<T, kPart / kWarp> plain;
  Bucket<T>* parts;
  int origin;

  // The room for boxes holds a part for every 64 rows, so large clouds cannot overlap there.
  __device__ NestedBuckets(const SortedClouds<T>& sorted, Span cloud)
      : plain(sorted, cloud),
        parts(reinterpret_cast<Bucket<T>*>(sorted.boxes) + cloud.begin / 64),
        origin(cloud.begin) {
    static_assert(sizeof(Bucket<T>) <= 2 * sizeof(Box<T>));
  }

  __device__ __forceinline__ Bucket<T> start(Span span, const Point<T>& pick) const {
    Bucket<T> whole;
    for (int begin = span.begin; begin < span.end; begin += kPart) {
      const Bucket<T> part = plain.start({begin, min(begin + kPart, span.end)}, pick);
      if (lane_index() == (begin - span.begin) / kPart % kWarp)
        parts[(begin - origin) / kPart] = part;
      whole.box.cover(part.box.low, part.box.high);
      whole.furthest.keep_better(part.furthest);
    }
    return whole;
  }

  __device__ __forceinline__ Candidate<T> update(Span span, const Point<T>& pick) const {
    Candidate<T> best{};
    for (int first = span.begin; first < span.end; first += kWarp * kPart) {
      Bucket<T>* stored = parts + (first - origin) / kPart + lane_index();
      Bucket<T> own = first + lane_index() * kPart < span.end ? *stored : Bucket<T>();
      for (unsigned reached = lanes_where(own.reached_by(pick)); reached; reached &= reached - 1) {
        const int owner = first_lane(reached), begin = first + owner * kPart;
        const Candidate<T> furthest = plain.update({begin, min(begin + kPart, span.end)}, pick);
        if (lane_index() == owner) stored->furthest = own.furthest = furthest;
      }
      best.keep_better(own.furthest);
    }
    return best_of_warp(best);
  }
};

template <class T, class Buckets, int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    sampling_kernel(SamplingJob job, SortedClouds<T> sorted) {
  // Each warp's candidate. Picks alternate between two sets, so one barrier a pick is enough.
  __shared__ Point<T> posted_points[2][kWarp];
  __shared__ T posted_squared[2][kWarp];
  const Span cloud = sorted.clouds.rows_of(blockIdx.x), picks = sorted.partners.rows_of(blockIdx.x);
  if ((cloud.end - cloud.begin > kLargeCloud) != std::is_same_v<Buckets, NestedBuckets<T>>) return;
  const int lane = lane_index(), warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  for (int i = picks.begin + threadIdx.x; i < picks.end; i += blockDim.x)
    job.indices[i] = job.index_of(cloud.begin, cloud.begin, cloud.end);
  if (cloud.begin == cloud.end || picks.end - picks.begin < 2) return;

  // Neighbouring buckets, which a pick tends to reach together, belong to different warps.
  const int size = round_up(ceil_div(cloud.end - cloud.begin, blockDim.x), Buckets::kUnit);
  const auto span_of = [&](int owner) -> Span {
    const int begin = cloud.begin + (owner * warps + warp) * size;
    return {begin, min(begin + size, cloud.end)};
  };
  const Buckets buckets(sorted, cloud);
  Bucket<T> own;
  for (int owner = 0; owner < kWarp && span_of(owner).begin < cloud.end; ++owner) {
    const auto bucket = buckets.start(span_of(owner), Point<T>::read(job.points.xyz, cloud.begin));
    if (lane == owner) own = bucket;
  }
  int leader = winning_lane(own.furthest.squared, own.furthest.point.row);

  for (int i = picks.begin + 1; i < picks.end; ++i) {
    Point<T>* points = posted_points[i & 1];
    T* squared = posted_squared[i & 1];
    if (lane == leader) points[warp] = own.furthest.point, squared[warp] = own.furthest.squared;
    __syncthreads();
    const int winner =
        winning_lane(lane < warps ? squared[lane] : 0, lane < warps ? points[lane].row : INT_MAX);
    const Point<T> pick = load_point(points + winner);
    if (squared[winner] == 0) return;  // every position is taken
    if (threadIdx.x == 0) job.indices[i] = job.index_of(pick.row, cloud.begin, cloud.end);
    unsigned reached = lanes_where(own.reached_by(pick));
    if (!reached) continue;
    for (; reached; reached &= reached - 1) {
      const Candidate<T> furthest = buckets.update(span_of(first_lane(reached)), pick);
      if (lane == first_lane(reached)) own.furthest = furthest;
    }
    leader = winning_lane(own.furthest.squared, own.furthest.point.row);
  }
}

template <class T>
void sample(const Context& context, const SamplingJob& job, char* workspace) {
  const auto sorted = sort_clouds<T>(context, job.points, job.picks, workspace);
  const Clouds& clouds = job.points.clouds;
  const int mean_size = clouds.rows / clouds.count;
  const int threads = mean_size > 512 * kWarp ? kMostThreads<T> : 512;
  const int loads = ceil_div(mean_size, threads * kWarp);  // that a lane makes for a bucket
  const auto kernel = loads > 2    ? sampling_kernel<T, PlainBuckets<T, 4>, kMostThreads<T>>
                      : loads == 2 ? sampling_kernel<T, PlainBuckets<T, 2>, kMostThreads<T>>
                                   : sampling_kernel<T, PlainBuckets<T, 1>, kMostThreads<T>>;
  kernel<<<clouds.count, threads, 0, stream_of(context)>>>(job, sorted);
  constexpr int kNestedThreads = kMostThreads<T> / 2;  // for want of registers
  if ((clouds.packed ? clouds.rows : mean_size) > kLargeCloud)
    sampling_kernel<T, NestedBuckets<T>, kNestedThreads>
        <<<clouds.count, kNestedThreads, 0, stream_of(context)>>>(job, sorted);
}

}  // namespace

void sample_furthest(const Context& context, const SamplingJob& job, char* workspace) {
  job.points.dtype == DType::Float64 ? sample<double>(context, job, workspace)
                                     : sample<float>(context, job, workspace);
}

}  // namespace mmsparse::cuda
