#include "common/call.h"

#include <sys/mman.h>

#include <algorithm>
#include <climits>

#include "common/device.h"

namespace mmsparse {
namespace {

constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};
constexpr int kTuringSharedBytes = 64 << 10, kGeForceSharedBytes = 99 << 10;

Isa widest_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::Baseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return wide ? Isa::Avx512 : Isa::Avx2;
#else
  return Isa::Baseline;
#endif
}

Isa selected_isa = widest_isa();
std::string selected_cuda = "auto";

std::string device_name(int device) {
  return device < 0 ? "cpu" : "cuda:" + std::to_string(device);
}

std::string shape_text(const int64_t* shape, int ndim) {
  std::string text = "(";
  for (int axis = 0; axis < ndim; ++axis)
    text += (axis ? ", " : "") + (shape[axis] == kAny ? "any" : std::to_string(shape[axis]));
  return text + ")";
}

}  // namespace

Host host;

const char* name_of(DType dtype) {
  constexpr const char* names[] = {"float16", "bfloat16", "float32", "float64",
                                   "int32",   "int64",    "uint8",   "an unsupported type"};
  return names[int(dtype)];
}

void select_kernels(const std::string& cpu, const std::string& cuda) {
  int isa = int(widest_isa());
  while (isa >= 0 && cpu != "auto" && cpu != kIsaNames[isa]) --isa;
  if (isa < 0)
    fail("CPU kernels '", cpu,
         "' are unknown or too wide for this processor; choose auto, or one of "
         "baseline, avx2 and avx512 up to ",
         kIsaNames[int(widest_isa())]);
  if (cuda != "auto" && cuda != "mma" && cuda != "geforce" && cuda != "turing")
    fail("CUDA kernels '", cuda, "' are unknown; choose auto, mma, geforce or turing");
  selected_isa = Isa(isa);
  selected_cuda = cuda;
}

std::pair<std::string, std::string> selected_kernels() {
  return {kIsaNames[int(selected_isa)], selected_cuda};
}

Call::Call(const char* op, const Tensor& lead) : op_(op), device_(lead.device) {
  if (!lead) fail<TypeError>(op, ": expected a tensor, got None");
  if (!on_cuda()) {
    context_.threads = std::max(1, host.threads());
    context_.pool = host.pool;
    context_.isa = selected_isa;
    return;
  }
#ifdef MMS_WITH_CUDA
  cuda::describe_device(device_, context_);
  if (selected_cuda != "auto") context_.wgmma = false;
  if (selected_cuda == "geforce")
    context_.shared_bytes = std::min(context_.shared_bytes, kGeForceSharedBytes);
  if (selected_cuda == "turing") context_.shared_bytes = kTuringSharedBytes;
  context_.stream = host.current_stream(device_);
  previous_device_ = cuda::exchange_device(device_);
#else
  fail<std::runtime_error>(op,
                           ": got a CUDA tensor, but mmsparse was built without CUDA. Rebuild it "
                           "with nvcc on the PATH or CUDA_HOME set: pip install -e .");
#endif
}

Call::~Call() {
  for (const Host::Loan& loan : loans_) loan.release(loan.owner);
#ifdef MMS_WITH_CUDA
  if (on_cuda() && previous_device_ != device_) cuda::restore_device(previous_device_);
#endif
}

void Call::check_launch() const {
#ifdef MMS_WITH_CUDA
  if (const char* error = cuda::take_error())
    fail<std::runtime_error>(op_, ": CUDA error: ", error);
#endif
}

void Call::expect_strided(const char* name, const Tensor& tensor, DType dtype) const {
  if (!tensor) fail<TypeError>(op_, ": ", name, " must be a tensor, got None");
  if (tensor.device != device_)
    fail(op_, ": ", name, " is on ", device_name(tensor.device), ", but the other tensors are on ",
         device_name(device_));
  if (tensor.dtype != dtype)
    fail<TypeError>(op_, ": ", name, " must be ", name_of(dtype), ", got ", name_of(tensor.dtype));
  check(tensor.data || !tensor.numel(), name, " has no storage");
}

void Call::expect(const char* name, const Tensor& tensor, DType dtype, Shape shape) const {
  expect_contiguous(name, tensor, dtype);
  bool fits = tensor.ndim == int(shape.size());
  for (int axis = 0; fits && axis < tensor.ndim; ++axis)
    fits = shape.begin()[axis] == kAny || shape.begin()[axis] == tensor.shape[axis];
  if (!fits)
    fail(op_, ": ", name, " must have shape ", shape_text(shape.begin(), int(shape.size())),
         ", got ", shape_text(tensor.shape, tensor.ndim));
}

void Call::expect_contiguous(const char* name, const Tensor& tensor, DType dtype) const {
  expect_strided(name, tensor, dtype);
  if (!tensor.numel()) return;
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; stride *= tensor.shape[axis--])
    check(tensor.shape[axis] == 1 || tensor.strides[axis] == stride, name, " must be contiguous");
}

DType Call::floating(const char* name, const Tensor& tensor) const {
  const DType narrowest = on_cuda() ? DType::Float16 : DType::Float32;
  if (tensor.dtype < narrowest || tensor.dtype > DType::Float64)
    fail<TypeError>(op_, ": ", name, " must be ",
                    on_cuda() ? "floating point" : "float32 or float64", ", got ",
                    name_of(tensor.dtype));
  return tensor.dtype;
}

int Call::at_most(int64_t size, int limit, const char* what) const {
  check(size <= limit, "there may be at most ", limit, " ", what);
  return int(size);
}

int Call::kernel_volume(int64_t volume) const {
  check(volume >= 1 && volume <= kMaxVolume, "the kernel volume must be 1 to ", kMaxVolume,
        ", got ", volume);
  return int(volume);
}

int Call::channels(const Tensor& features) const {
  expect("features", features, floating("features", features), {kAny, kAny});
  return at_most(features.shape[1], kMaxChannels, "channels");
}

ChannelVector Call::channel_vector(const char* name, const Tensor& tensor, int64_t channels) const {
  if (tensor) expect(name, tensor, floating(name, tensor), {channels});
  return {tensor.data, tensor.dtype};
}

Rows Call::rows(const Tensor& tensor, const Tensor& count) const {
  constexpr int64_t kMaxRows = INT_MAX / 2;  // leaves room to round up in 32 bits
  expect_optional("count", count, DType::Int32, {1});
  check(tensor.shape[0] <= kMaxRows, tensor.shape[0], " rows are more than the limit of ",
        kMaxRows);
  return {int(tensor.shape[0]), count.as<int>()};
}

void* Call::to_fill(const Tensor& tensor) const {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  const int64_t begin = round_up(intptr_t(tensor.data), kPage);
  const int64_t end = intptr_t(tensor.data) + tensor.numel() * size_of(tensor.dtype);
  if (!on_cuda() && end - begin >= kPage)
    madvise(reinterpret_cast<void*>(begin), (end - begin) / kPage * kPage, MADV_HUGEPAGE);
#endif
  return tensor.numel() ? tensor.data : nullptr;
}

}  // namespace mmsparse
