// One call of an op: checks its tensors, lends it scratch memory and runs it on the right device.
#pragma once

#include <initializer_list>
#include <vector>

#include "common/affine.h"
#include "common/context.h"

namespace mmsparse {

// Services of the program that calls the ops, filled in by bind.cpp or by ort/run.cpp.
struct Host {
  struct Loan {
    void *data, *owner;
    void (*release)(void* owner);
  };
  Loan (*allocate)(int64_t bytes, int device);
  void* (*current_stream)(int device);
  int (*threads)();
  void* (*unlock)();
  void (*relock)(void* state);
  ThreadPool pool;
  bool keeps_freed_memory;  // whether its allocator does, so that malloc need not
};
extern Host host;

constexpr int64_t kMaxChannels = 1 << 16;
constexpr int64_t kAny = -1;
using Shape = std::initializer_list<int64_t>;

class Call {
 public:
  // The op runs on the device of `lead`, on the host's current stream there.
  Call(const char* op, const Tensor& lead);
  ~Call();
  Call(const Call&) = delete;

  bool on_cuda() const { return device_ >= 0; }
  const Context& context() const { return context_; }

  // `tensor` is on this device, of this type and shape, and contiguous.
  void expect(const char* name, const Tensor& tensor, DType dtype, Shape shape) const;
  void expect_optional(const char* name, const Tensor& tensor, DType dtype, Shape shape) const {
    if (tensor) expect(name, tensor, dtype, shape);
  }
  // The same for any shape, and for any shape and strides.
  void expect_contiguous(const char* name, const Tensor& tensor, DType dtype) const;
  void expect_strided(const char* name, const Tensor& tensor, DType dtype) const;
  // The type of `tensor`, if it is a floating type that this device has kernels for.
  DType floating(const char* name, const Tensor& tensor) const;
  // `size`, if there may be that many of `what`.
  int at_most(int64_t size, int limit, const char* what) const;
  int kernel_volume(int64_t volume) const;
  // C, if `features` is a contiguous floating (N, C) matrix.
  int channels(const Tensor& features) const;
  ChannelVector channel_vector(const char* name, const Tensor& tensor, int64_t channels) const;
  // The first axis of `tensor`, with an optional (1,) int32 count of the rows in use.
  Rows rows(const Tensor& tensor, const Tensor& count = {}) const;

  template <class... Parts>
  void check(bool holds, const Parts&... message) const {
    if (!holds) fail(op_, ": ", message...);
  }

  // Uninitialised memory from the host's allocator, good until the call ends.
  template <class T = char>
  T* scratch(int64_t count) {
    return static_cast<T*>(
        loans_.emplace_back(host.allocate(count * int64_t(sizeof(T)), device_)).data);
  }

  // The memory of a contiguous tensor that is about to be filled, or null if it is empty. On the
  // CPU it asks for huge pages, since first touching small ones costs more than writing them.
  void* to_fill(const Tensor& tensor) const;

  template <class Launch>
  void run_cpu(Launch launch) const {
    struct Unlocked {
      void* state = host.unlock();
      ~Unlocked() { host.relock(state); }
    } unlocked;
    launch();
  }
  void check_launch() const;

 private:
  const char* op_;
  int device_;
  int previous_device_ = -1;
  Context context_;
  std::vector<Host::Loan> loans_;
};

}  // namespace mmsparse

// Runs cuda::launcher(context, ...). A build without CUDA refuses such tensors before this.
#ifdef MMS_WITH_CUDA
#define MMS_RUN_CUDA(call, launcher, ...) \
  (cuda::launcher((call).context(), __VA_ARGS__), (call).check_launch())
#define MMS_IF_CUDA(call, value, otherwise) ((call).on_cuda() ? (value) : (otherwise))
#else
#define MMS_RUN_CUDA(call, launcher, ...) void(sizeof((cuda::launcher({}, __VA_ARGS__), 0)))
#define MMS_IF_CUDA(call, value, otherwise) (otherwise)
#endif

// Runs cuda::launcher or cpu::launcher.
#define MMS_RUN(call, launcher, ...)                            \
  ((call).on_cuda() ? MMS_RUN_CUDA(call, launcher, __VA_ARGS__) \
                    : (call).run_cpu([&] { cpu::launcher((call).context(), __VA_ARGS__); }))

// Runs cuda::launcher, or the build of a *_simd.cpp launcher that suits this processor.
#define MMS_RUN_SIMD(call, launcher, ...)                                              \
  ((call).on_cuda() ? MMS_RUN_CUDA(call, launcher, __VA_ARGS__) : (call).run_cpu([&] { \
    MMS_PICK_SIMD((call).context().isa, launcher)((call).context(), __VA_ARGS__);      \
  }))
#ifdef __x86_64__
#define MMS_PICK_SIMD(isa, launcher) \
  (isa == Isa::Avx512 ? avx512::launcher : isa == Isa::Avx2 ? avx2::launcher : baseline::launcher)
#else
#define MMS_PICK_SIMD(isa, launcher) baseline::launcher
#endif
