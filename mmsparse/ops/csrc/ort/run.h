// One run of a node: its tensors, and the memory, threads and stream that ONNX Runtime lends it.
#pragma once

#include <atomic>
#include <vector>

#include "common/call.h"
#include "ort/api.h"

namespace mmsparse::ort {

using Sizes = std::vector<int64_t>;

struct Port {
  enum Kind { Required, Optional, OnHost };
  const char* name;
  ONNXTensorElementDataType type;
  int axes;  // or kAny
  Kind kind = Required;
};

// What all runs of a node share.
struct Place {
  Place(const OrtKernelInfo* info, bool on_cuda);

  Owned<OrtAllocator> allocator;
  int device;
  // The API does not tell the size of the session's pool, so this is the most threads that have
  // worked for the node at once, or 0 at first.
  std::atomic<int> threads_seen{0};
};

// While one lives, it is the `host` of the entry points that its thread calls.
class Run {
 public:
  Run(OrtKernelContext* context, Place& place, const std::vector<Port>& inputs);
  ~Run();
  Run(const Run&) = delete;

  static void become_host();

  bool on_cuda() const { return place_.device >= 0; }

  // It has the port's type and number of axes, or is false if the node leaves it out.
  const Tensor& input(int index) const { return inputs_[index]; }
  // The one value of an input on the host, which counts something.
  int count(int index) const;

  bool has_output(int index) const;
  Tensor output(int index, const Sizes& shape);
  // Uninitialised, and good until the run ends.
  Tensor scratch(DType dtype, const Sizes& shape);

  void fill_zeros(const Tensor& tensor) const;
  // Either side may be on the host. Values for the host have arrived when it returns.
  void copy(void* to, const void* from, int64_t bytes) const;
  template <class T>
  std::vector<T> read(const Tensor& tensor) const {
    std::vector<T> values(tensor.numel());
    copy(values.data(), tensor.data, values.size() * sizeof(T));
    return values;
  }

 private:
  void* allocate(int64_t bytes);
  int threads() const;
  void share(int count, void (*task)(void* data, int i), void* data) const;

  OrtKernelContext* context_;
  Place& place_;
  const std::vector<Port>& ports_;
  void* stream_ = nullptr;
  std::vector<Tensor> inputs_;
  std::vector<void*> loans_;
};

// The values of a contiguous tensor from `first` on, in a shape that fits them.
Tensor part_of(const Tensor& tensor, int64_t first, const Sizes& shape);

inline int64_t bytes_of(const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype); }

}  // namespace mmsparse::ort
