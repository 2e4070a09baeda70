// ONNX Runtime's C API, whose failures become exceptions.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <string>

#include "common/tensor.h"

namespace mmsparse::ort {

// Of ONNX Runtime 1.20. Later releases serve it too, whichever headers this was built with.
constexpr uint32_t kApiVersion = 20;

inline const OrtApi* api = nullptr;

inline void check(OrtStatus* status) {
  if (!status) return;
  const std::string message = api->GetErrorMessage(status);
  api->ReleaseStatus(status);
  throw std::runtime_error(message);
}

// The last argument of a function of the API.
template <class T, class Function, class... Arguments>
T result_of(Function function, Arguments... arguments) {
  T result{};
  check(function(arguments..., &result));
  return result;
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

}  // namespace mmsparse::ort
