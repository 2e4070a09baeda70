// The ops of the domain, which docs/deployment.md lists. Stored files hold their names, ports and
// attributes. An optional port may be added at the end; anything else needs a new kVersion.
#pragma once

#include <functional>

#include "ort/attributes.h"
#include "ort/run.h"

namespace mmsparse::ort {

constexpr const char* kDomain = "mmsparse";
constexpr int kVersion = 1;

constexpr auto kBool = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
constexpr auto kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr auto kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr auto kFloat32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
// Stands for float32, and on CUDA for float16 too: the same in all ports of a node.
constexpr auto kFeatures = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;

// Several threads may call one at once.
using Kernel = std::function<void(Run&)>;

struct Op {
  const char* name;
  std::vector<Port> inputs, outputs;
  Kernel (*make)(const Attributes&);
};

std::vector<Op> site_ops();
std::vector<Op> feature_ops();
std::vector<Op> result_ops();

}  // namespace mmsparse::ort
