// Hopper's warpgroup matrix instruction, on operands in swizzled shared memory.
#pragma once

#include "conv/ptx.cuh"

namespace mmsparse::cuda {

// The low half of a matrix descriptor, to which offsets are added in units of 16 bytes.
// `panel_bytes` separates panels of 64 columns, which only transposed operands have.
__device__ __forceinline__ uint32_t matrix_descriptor(const char* tile, int panel_bytes = 16) {
  // The shuffle shows the compiler that this is uniform, as the instruction needs it to be.
  return __shfl_sync(kAllLanes, panel_bytes / 16 << 16 | (shared_address(tile) & 0x3ffff) / 16, 0);
}

#define MMS_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define MMS_NAMES_16 MMS_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MMS_NAMES_32 MMS_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define MMS_NAMES_48 MMS_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define MMS_NAMES_64 MMS_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define MMS_NAMES_80 MMS_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define MMS_NAMES_96 MMS_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define MMS_NAMES_112 \
  MMS_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define MMS_NAMES_128 \
  MMS_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define MMS_SUMS_8(d, i)                                                                      \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define MMS_SUMS_16(d, i) MMS_SUMS_8(d, i), MMS_SUMS_8(d, i + 8)
#define MMS_SUMS_32(d, i) MMS_SUMS_16(d, i), MMS_SUMS_16(d, i + 16)
#define MMS_SUMS_48(d, i) MMS_SUMS_32(d, i), MMS_SUMS_16(d, i + 32)
#define MMS_SUMS_64(d, i) MMS_SUMS_32(d, i), MMS_SUMS_32(d, i + 32)
#define MMS_SUMS_96(d, i) MMS_SUMS_64(d, i), MMS_SUMS_32(d, i + 64)
#define MMS_SUMS_128(d, i) MMS_SUMS_64(d, i), MMS_SUMS_64(d, i + 64)

#define MMS_WGMMA_TYPED(type, columns, sums, operands)                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" MMS_NAMES_##sums "}, " operands ";"                              \
               : MMS_SUMS_##sums(d, 0)                                               \
               : "l"(a), "l"(b), "n"(int(kTransposed)))
#define MMS_WGMMA(columns, sums, descriptors, transposed)                                        \
  if constexpr (N == columns && std::is_same_v<T, __half>)                                       \
    MMS_WGMMA_TYPED("f16", columns, sums, descriptors ", 1, 1, 1, " transposed ", " transposed); \
  else if constexpr (N == columns)                                                               \
  MMS_WGMMA_TYPED("bf16", columns, sums, descriptors ", 1, 1, 1, " transposed ", " transposed)

// Starts d (64 x N) += a (64 x 16) @ b (16 x N). The summed axis runs along the rows in shared
// memory, or across them if kTransposed.
template <class T, int N, bool kTransposed>
__device__ __forceinline__ void wgmma(float (&d)[N / 2], uint32_t a_low, uint32_t b_low) {
  // The 128-byte swizzle, with groups of eight rows 1024 bytes apart.
  constexpr uint64_t kHigh = uint64_t(1) << 62 | uint64_t(1024 / 16) << 32;
  const uint64_t a = kHigh | a_low, b = kHigh | b_low;
  static_assert(N == 16 || N == 32 || N == 64 || N == 96 || N == 128 || N == 192 || N == 256);
  MMS_WGMMA(16, 8, "%8, %9", "%10");
  MMS_WGMMA(32, 16, "%16, %17", "%18");
  MMS_WGMMA(64, 32, "%32, %33", "%34");
  MMS_WGMMA(96, 48, "%48, %49", "%50");
  MMS_WGMMA(128, 64, "%64, %65", "%66");
  MMS_WGMMA(192, 96, "%96, %97", "%98");
  MMS_WGMMA(256, 128, "%128, %129", "%130");
}

// What the pipelines ask of a core that multiplies in the background, and leaves kInFlight chunks
// running while the next is fetched.
template <int kInFlight_>
struct AsyncCore {
  static constexpr bool kAsync = true;
  static constexpr int kInFlight = kInFlight_;

  static __device__ __forceinline__ void publish_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  static __device__ __forceinline__ void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }
  static __device__ __forceinline__ void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }
  template <int kPending>
  static __device__ __forceinline__ void wait_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }
  // Keeps the compiler from moving uses of the sums across the calls above.
  template <int N>
  static __device__ __forceinline__ void pin(float (&sums)[N]) {
    MMS_UNROLL
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  }
};

}  // namespace mmsparse::cuda
