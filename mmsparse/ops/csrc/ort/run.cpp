#include "ort/run.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "common/cpu.h"
#include "ort/launchers.h"

namespace mmsparse::ort {
namespace {

// The system may grant far more memory than it has, and kill whoever then uses it.
constexpr int64_t kMaxValues = int64_t(1) << 32;
// Scratch memory goes by an input's axes, which cost an empty one nothing.
constexpr int64_t kMaxEmptyAxis = 1 << 20;

thread_local Run* current = nullptr;

DType dtype_of(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return DType::Float16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return DType::Float32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return DType::Int32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return DType::Int64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return DType::UInt8;
    default:
      fail("a tensor has the unsupported type ", type);
  }
}

Tensor contiguous(void* data, int device, DType dtype, const Sizes& shape) {
  if (shape.size() > Tensor::kMaxDims) fail("tensors may have at most ", Tensor::kMaxDims, " axes");
  Tensor tensor{data, int(shape.size()), device, dtype};
  int64_t stride = 1, room = kMaxValues;
  for (int axis = tensor.ndim - 1; axis >= 0; stride *= shape[axis--]) {
    // An empty axis does not excuse the others, whose sizes are multiplied too.
    if (shape[axis] < 0 || !(room /= std::max<int64_t>(shape[axis], 1)))
      fail("a tensor may have at most ", kMaxValues, " values");
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
  }
  return tensor;
}

Tensor view(const OrtValue* value, int device) {
  const Owned<OrtTensorTypeAndShapeInfo> info(
      result_of<OrtTensorTypeAndShapeInfo*>(api->GetTensorTypeAndShape, value),
      api->ReleaseTensorTypeAndShapeInfo);
  Sizes shape(result_of<size_t>(api->GetDimensionsCount, info.get()));
  check(api->GetDimensions(info.get(), shape.data(), shape.size()));
  const auto type = result_of<ONNXTensorElementDataType>(api->GetTensorElementType, info.get());
  void* data = result_of<void*>(api->GetTensorMutableData, const_cast<OrtValue*>(value));
  return contiguous(data, device, dtype_of(type), shape);
}

int cores() {
  static const int count = [] {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? CPU_SETSIZE : CPU_COUNT(&allowed);
  }();
  return count;
}

}  // namespace

Place::Place(const OrtKernelInfo* info, bool on_cuda)
    : allocator(result_of<OrtAllocator*>(api->KernelInfoGetAllocator, info, OrtMemTypeDefault),
                api->ReleaseAllocator),
      device(on_cuda ? result_of<int>(api->MemoryInfoGetId, allocator->Info(allocator.get()))
                     : -1) {}

Run::Run(OrtKernelContext* context, Place& place, const std::vector<Port>& inputs)
    : context_(context), place_(place), ports_(inputs), inputs_(inputs.size()) {
  if (on_cuda()) stream_ = result_of<void*>(api->KernelContext_GetGPUComputeStream, context);
  const size_t given = result_of<size_t>(api->KernelContext_GetInputCount, context);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = inputs[i];
    const OrtValue* value = nullptr;
    if (i < given) check(api->KernelContext_GetInput(context, i, &value));
    if (!value) {
      if (port.kind != Port::Optional) fail("the input ", port.name, " is missing");
      continue;
    }
    inputs_[i] = view(value, port.kind == Port::OnHost ? -1 : place.device);
    if (inputs_[i].dtype != dtype_of(port.type))
      fail(port.name, " must be ", name_of(dtype_of(port.type)));
    if (port.axes != kAny && inputs_[i].ndim != port.axes)
      fail(port.name, " must have ", port.axes, " axes, got ", inputs_[i].ndim);
    const int64_t* shape = inputs_[i].shape;
    if (!inputs_[i].numel() && *std::max_element(shape, shape + inputs_[i].ndim) > kMaxEmptyAxis)
      fail(port.name, " is empty, so its axes may be at most ", kMaxEmptyAxis, " long");
  }
  current = this;
}

Run::~Run() {
  for (void* loan : loans_)
    if (loan) place_.allocator->Free(place_.allocator.get(), loan);
  current = nullptr;
}

void Run::become_host() {
  host.allocate = [](int64_t bytes, int) {
    return Host::Loan{current->allocate(bytes), nullptr, [](void*) {}};  // the run frees it
  };
  host.current_stream = [](int) { return current->stream_; };
  host.threads = [] { return current->threads(); };
  host.unlock = []() -> void* { return nullptr; };
  host.relock = [](void*) {};
  host.pool = [](int count, void (*task)(void*, int), void* data) {
    current->share(count, task, data);
  };
  host.keeps_freed_memory = true;
}

int Run::count(int index) const {
  if (input(index).numel() != 1) fail(ports_[index].name, " must be one number");
  const int64_t value = *input(index).as<int64_t>();
  if (value < 0 || value > INT_MAX / 2)
    fail(ports_[index].name, " must be 0 to ", INT_MAX / 2, ", got ", value);
  return int(value);
}

bool Run::has_output(int index) const {
  return size_t(index) < result_of<size_t>(api->KernelContext_GetOutputCount, context_);
}

Tensor Run::output(int index, const Sizes& shape) {
  contiguous(nullptr, -1, DType::Other, shape);  // checks the size
  OrtValue* value = nullptr;
  if (has_output(index))
    check(api->KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  if (!value) fail("output ", index, " is missing");
  return view(value, place_.device);
}

Tensor Run::scratch(DType dtype, const Sizes& shape) {
  Tensor tensor = contiguous(nullptr, place_.device, dtype, shape);
  tensor.data = allocate(bytes_of(tensor));
  return tensor;
}

void* Run::allocate(int64_t bytes) {
  OrtAllocator* allocator = place_.allocator.get();
  const size_t size = std::max<int64_t>(bytes, 1);
  void*& loan = loans_.emplace_back();
  // Device memory is freed while kernels still use it, so the allocator must know their stream.
  if (on_cuda())
    check(api->KernelContext_GetScratchBuffer(context_, allocator->Info(allocator), size, &loan));
  else
    loan = allocator->Alloc(allocator, size);
  if (!loan) fail<std::runtime_error>("could not allocate ", bytes, " bytes");
  return loan;
}

// With one more than it has seen, it sees more if the pool has them.
int Run::threads() const {
  const int seen = place_.threads_seen;
  return seen ? std::min(seen + 1, cores()) : cores();
}

void Run::share(int count, void (*task)(void* data, int i), void* data) const {
  std::atomic<int> working{0};
  auto counted = [&](size_t i) {
    const int now = ++working;
    for (int seen = 0; seen < now && !place_.threads_seen.compare_exchange_weak(seen, now);) {
    }
    task(data, int(i));
    --working;
  };
  const auto call = [](void* self, size_t i) { (*static_cast<decltype(counted)*>(self))(i); };
  check(api->KernelContext_ParallelFor(context_, call, count, 0, &counted));
}

void Run::fill_zeros(const Tensor& tensor) const {
  Call call("fill", tensor);
  if (on_cuda()) return MMS_RUN_CUDA(call, fill_zeros, tensor.data, bytes_of(tensor));
  fill_bytes(call.context(), tensor.data, 0, bytes_of(tensor));
}

void Run::copy(void* to, const void* from, int64_t bytes) const {
  if (!bytes) return;
  if (!on_cuda()) return void(std::memcpy(to, from, bytes));
  const Call call("copy", Tensor{nullptr, 0, place_.device});
  MMS_RUN_CUDA(call, copy_bytes, to, from, bytes);
}

Tensor part_of(const Tensor& tensor, int64_t first, const Sizes& shape) {
  char* data = tensor.data ? tensor.as<char>() + first * size_of(tensor.dtype) : nullptr;
  return contiguous(data, tensor.device, tensor.dtype, shape);
}

}  // namespace mmsparse::ort
