// A block samples one cloud. Each thread keeps the box and the furthest point of one bucket of
// sorted points in registers, and its warp revisits the bucket only if a pick comes close enough.
#include <cstdlib>

#include "search/z_order.cuh"

namespace mmsparse::cuda {
namespace {

template <class T>
constexpr int kMostThreads = sizeof(T) == 4 ? 1024 : 512;

// A point and its d² to the closest pick.
template <class T>
struct Candidate {
  Point<T> point;
  T squared;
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

// Brings a bucket up to date with a pick, and returns its furthest point to every lane.
template <int kLoads, class T>
__device__ __forceinline__ Candidate<T> update_bucket(const Point<T>* points, T* closest, Span span,
                                                      const Point<T>& pick) {
  Candidate<T> best{};
  for (int first = span.begin + lane_index(); first < span.end; first += kLoads * kWarp) {
    Candidate<T> loaded[kLoads] = {};
    MMS_UNROLL
    for (int i = 0; i < kLoads; ++i)
      if (const int at = first + i * kWarp; at < span.end)
        loaded[i] = {load_point(points + at), closest[at]};
    MMS_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      Candidate<T>& one = loaded[i];
      const T squared = squared_distance(one.point, pick);
      if (squared < one.squared) closest[first + i * kWarp] = one.squared = squared;
      if (one.squared > best.squared ||
          (one.squared == best.squared && one.point.row < best.point.row))
        best = one;
    }
  }
  const int lane = winning_lane(best.squared, best.point.row);
  const T* xyz = best.point.xyz;
  return {{{of_lane(xyz[0], lane), of_lane(xyz[1], lane), of_lane(xyz[2], lane)},
           of_lane(best.point.row, lane)},
          of_lane(best.squared, lane)};
}

template <class T, int kLoads>
__global__ void __launch_bounds__(kMostThreads<T>, 1)
    sampling_kernel(SamplingJob job, SortedClouds<T> sorted) {
  // Each warp's candidate. Picks alternate between two sets, so one barrier a pick is enough.
  __shared__ Point<T> posted_points[2][kWarp];
  __shared__ T posted_squared[2][kWarp];
  const Span cloud = sorted.clouds.rows_of(blockIdx.x), picks = sorted.partners.rows_of(blockIdx.x);
  const int lane = lane_index(), warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  for (int i = picks.begin + threadIdx.x; i < picks.end; i += blockDim.x)
    job.indices[i] = job.index_of(cloud.begin, cloud.begin, cloud.end);
  if (cloud.begin == cloud.end || picks.end - picks.begin < 2) return;

  // Neighbouring buckets, which a pick tends to touch together, belong to different warps.
  const int size = round_up(ceil_div(cloud.end - cloud.begin, blockDim.x), kWarp);
  const auto bucket_of = [&](int owner) -> Span {
    const int begin = cloud.begin + (owner * warps + warp) * size;
    return {begin, min(begin + size, cloud.end)};
  };
  T* closest = static_cast<T*>(sorted.spare);
  unsigned touched = lanes_where(bucket_of(lane).begin < cloud.end);
  Box<T> box = Box<T>::empty();
  for (unsigned rest = touched; rest; rest &= rest - 1) {
    const Span span = bucket_of(first_lane(rest));
    Box<T> cover = Box<T>::empty();
    for (int at = span.begin + lane; at < span.end; at += kWarp) {
      const Point<T> point = load_point(sorted.points + at);
      cover.cover(point, point);
      closest[at] = point.finite() ? INFINITY : 0;
    }
    cover.cover_warp();
    if (lane == first_lane(rest)) box = cover;
  }

  Point<T> pick = Point<T>::read(job.points.xyz, cloud.begin);
  Candidate<T> own{};
  int leader = 0;
  for (int i = picks.begin + 1; i < picks.end; ++i) {
    if (touched) {
      for (; touched; touched &= touched - 1) {
        const int owner = first_lane(touched);
        const auto best = update_bucket<kLoads>(sorted.points, closest, bucket_of(owner), pick);
        if (lane == owner) own = best;
      }
      leader = winning_lane(own.squared, own.point.row);
    }
    Point<T>* points = posted_points[i & 1];
    T* squared = posted_squared[i & 1];
    if (lane == leader) points[warp] = own.point, squared[warp] = own.squared;
    __syncthreads();
    const int winner =
        winning_lane(lane < warps ? squared[lane] : 0, lane < warps ? points[lane].row : INT_MAX);
    pick = load_point(points + winner);
    if (squared[winner] == 0) return;  // every position is taken
    if (threadIdx.x == 0) job.indices[i] = job.index_of(pick.row, cloud.begin, cloud.end);
    touched = lanes_where(box.to_near_side(pick) < own.squared);
  }
}

template <class T>
void sample(const Context& context, const SamplingJob& job, char* workspace) {
  const auto sorted = sort_clouds<T>(context, job.points, job.picks, workspace);
  const int mean_size = job.points.clouds.rows / job.picks.count;
  int threads = 256;
  while (threads < kMostThreads<T> && threads * kWarp < mean_size) threads *= 2;
  int loads = mean_size > 2 * kWarp * threads ? 4 : mean_size > kWarp * threads ? 2 : 1;
  if (const char* t = getenv("MMS_FPS_THREADS")) threads = atoi(t);
  if (const char* t = getenv("MMS_FPS_LOADS")) loads = atoi(t);
  const auto kernel = loads == 4   ? sampling_kernel<T, 4>
                      : loads == 2 ? sampling_kernel<T, 2>
                                   : sampling_kernel<T, 1>;
  kernel<<<job.picks.count, threads, 0, stream_of(context)>>>(job, sorted);
}

}  // namespace

void sample_furthest(const Context& context, const SamplingJob& job, char* workspace) {
  job.points.dtype == DType::Float64 ? sample<double>(context, job, workspace)
                                     : sample<float>(context, job, workspace);
}

}  // namespace mmsparse::cuda
