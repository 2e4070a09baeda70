// What ONNX Runtime calls when it loads libmmsparse_ort.so.
#include <deque>
#include <mutex>

#include "ort/ops.h"

namespace mmsparse::ort {
namespace {

// No exception may cross the C API.
template <class Body>
OrtStatus* status_of(const char* name, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string(kDomain) + "." + name + ": " + error.what();
    return api->CreateStatus(ORT_INVALID_ARGUMENT, message.c_str());
  }
}

// An op for one provider and one type of features.
struct Variant : OrtCustomOp {
  Variant(const Op& general, bool on_cuda, ONNXTensorElementDataType features);

  static const Variant& of(const OrtCustomOp* base) { return *static_cast<const Variant*>(base); }

  Op op;
  bool on_cuda;
};

struct Node {
  Node(const Variant& variant, const OrtKernelInfo* info)
      : op(variant.op), place(info, variant.on_cuda) {
    if (variant.on_cuda && !cuda_version())
      fail("libmmsparse_ort.so was built without CUDA: rebuild it, or use the CPU provider");
    // ONNX Runtime gives a custom op the nodes of any later version of its domain too.
    const Attributes attributes(info);
    if (const int version = attributes.integer("version", 1); version > kVersion)
      fail("the file has version ", version, " of the domain, and this libmmsparse_ort.so knows ",
           kVersion, ": use that of the release which wrote the file");
    kernel = op.make(attributes);
  }

  const Op& op;
  Place place;
  Kernel kernel;
};

OrtCustomOpInputOutputCharacteristic need_of(const Port& port) {
  return port.kind == Port::Optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

Variant::Variant(const Op& general, bool on_cuda, ONNXTensorElementDataType features)
    : OrtCustomOp{}, op(general), on_cuda(on_cuda) {
  for (auto* ports : {&op.inputs, &op.outputs})
    for (Port& port : *ports)
      if (port.type == kFeatures) port.type = features;

  using Self = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Self self) noexcept { return of(self).op.name; };
  GetExecutionProviderType = [](Self self) noexcept {
    return of(self).on_cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  GetInputTypeCount = [](Self self) { return of(self).op.inputs.size(); };
  GetOutputTypeCount = [](Self self) { return of(self).op.outputs.size(); };
  GetInputType = [](Self self, size_t i) { return of(self).op.inputs[i].type; };
  GetOutputType = [](Self self, size_t i) { return of(self).op.outputs[i].type; };
  GetInputCharacteristic = [](Self self, size_t i) { return need_of(of(self).op.inputs[i]); };
  GetOutputCharacteristic = [](Self self, size_t i) { return need_of(of(self).op.outputs[i]); };
  GetInputMemoryType = [](Self self, size_t i) {
    const bool apart = of(self).on_cuda && of(self).op.inputs[i].kind == Port::OnHost;
    return apart ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** node) {
    return status_of(of(self).op.name, [&] { *node = new Node(of(self), info); });
  };
  KernelComputeV2 = [](void* made, OrtKernelContext* context) {
    Node& node = *static_cast<Node*>(made);
    return status_of(node.op.name, [&] {
      Run run(context, node.place, node.op.inputs);
      node.kernel(run);
    });
  };
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
}

// Sessions borrow it for as long as the library is loaded.
class Domain {
 public:
  Domain()
      : domain_(result_of<OrtCustomOpDomain*>(api->CreateCustomOpDomain, kDomain),
                api->ReleaseCustomOpDomain) {
    Run::become_host();
    for (const auto& family : {site_ops(), feature_ops(), result_ops()})
      for (const Op& op : family) {
        add(op, false, kFloat32);
        add(op, true, kFloat32);
        // Also without CUDA: ONNX Runtime then accepts a float16 file, and runs it in float32.
        if (op.inputs[0].type == kFeatures) add(op, true, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
      }
  }

  OrtCustomOpDomain* get() const { return domain_.get(); }

 private:
  void add(const Op& op, bool on_cuda, ONNXTensorElementDataType features) {
    check(api->CustomOpDomain_Add(get(), &variants_.emplace_back(op, on_cuda, features)));
  }

  std::deque<Variant> variants_;
  Owned<OrtCustomOpDomain> domain_;
};

}  // namespace
}  // namespace mmsparse::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace mmsparse::ort;
  static std::once_flag asked;
  std::call_once(asked, [&] { api = base->GetApi(kApiVersion); });
  if (!api)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "mmsparse needs ONNX Runtime 1.20 or later");
  return status_of("RegisterCustomOps", [&] {
    static const Domain domain;
    check(api->AddCustomOpDomain(options, domain.get()));
    // It would keep a plan for each number of points, which would never fit the next cloud.
    check(api->DisableMemPattern(options));
  });
}
