// The Python module. No other file knows about Python, and none about torch.
#include <omp.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "assignment/assignment.h"
#include "attention/attention.h"
#include "attention/stratified.h"
#include "bev_pool/bev_pool.h"
#include "boxes/boxes.h"
#include "common/call.h"
#include "common/dlpack.h"
#include "conv/conv.h"
#include "coords/coords.h"
#include "dense/dense.h"
#include "grouping/grouping.h"
#include "maps/maps.h"
#include "neighbour_max/neighbour_max.h"
#include "norm/norm.h"
#include "patches/patches.h"
#include "pillars/pillars.h"
#include "pool/pool.h"
#include "rois/rois.h"
#include "rows/layer_norm.h"
#include "rows/linear.h"
#include "search/search.h"
#include "segment/segment.h"
#include "site_order/site_order.h"
#include "spline/spline.h"
#include "voxels/voxels.h"
#include "window/window.h"

namespace py = pybind11;

namespace mmsparse {
namespace {

// Handed over by ext_loader, and kept until the process ends.
struct Torch {
  py::handle tensor_type, to_dlpack, allocate, current_stream, threads;
  py::handle dispatch_name, plain_dispatch, is_neg;
  const dlpack::ExchangeApi* exchange = nullptr;
} torch;

DType dtype_of(const dlpack::View& view) {
  if (view.code == dlpack::kFloat && view.bits == 16) return DType::Float16;
  if (view.code == dlpack::kBFloat && view.bits == 16) return DType::BFloat16;
  if (view.code == dlpack::kFloat && view.bits == 32) return DType::Float32;
  if (view.code == dlpack::kFloat && view.bits == 64) return DType::Float64;
  if (view.code == dlpack::kInt && view.bits == 32) return DType::Int32;
  if (view.code == dlpack::kInt && view.bits == 64) return DType::Int64;
  if (view.code == dlpack::kUnsigned && view.bits == 8) return DType::UInt8;
  return DType::Other;
}

void read_view(const dlpack::View& view, Tensor& tensor) {
  if (view.ndim > Tensor::kMaxDims) fail("tensors may have at most ", Tensor::kMaxDims, " axes");
  const bool on_cuda = view.device_type == dlpack::kCuda;
  if (!on_cuda && view.device_type != dlpack::kCpu && view.device_type != dlpack::kPinned)
    fail("mmsparse runs on CPU and CUDA tensors only");
  tensor.data = view.data ? static_cast<char*>(view.data) + view.byte_offset : nullptr;
  tensor.ndim = view.ndim;
  tensor.device = on_cuda ? view.device_id : -1;
  tensor.dtype = dtype_of(view);
  int64_t packed = 1;
  for (int axis = view.ndim - 1; axis >= 0; packed *= view.shape[axis--]) {
    tensor.shape[axis] = view.shape[axis];
    tensor.strides[axis] = view.strides ? view.strides[axis] : packed;
  }
}

// Torch refuses meta, sparse, nested and quantised tensors here.
void export_view(py::handle object, Tensor& tensor) try {
  if (torch.exchange) {
    dlpack::View view;
    if (torch.exchange->view(object.ptr(), &view)) throw py::error_already_set();
    return read_view(view, tensor);
  }
  const py::capsule capsule = torch.to_dlpack(object);
  read_view(*capsule.get_pointer<dlpack::View>(), tensor);
} catch (const py::error_already_set& error) {
  if (!error.matches(PyExc_Exception)) throw;
  const std::string reason = py::str(error.value());
  fail<TypeError>("expected a dense tensor in CPU or CUDA memory: ",
                  reason.substr(0, reason.find('\n')));
}

void read_tensor(py::handle object, Tensor& tensor) {
  if (!torch.tensor_type) fail<std::runtime_error>("load _ext through mmsparse.ops.ext_loader");
  PyTypeObject* const type = Py_TYPE(object.ptr());
  if (const py::handle own = reinterpret_cast<PyObject*>(type); !own.is(torch.tensor_type)) {
    if (!PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())))
      fail<TypeError>("expected a torch.Tensor, got ", type->tp_name);
    // Such a class keeps its values elsewhere or nowhere, and yet may give an address.
    if (!py::getattr(own, torch.dispatch_name).is(torch.plain_dispatch))
      fail<TypeError>("expected a dense tensor in CPU or CUDA memory, got a ", type->tp_name);
  }
  export_view(object, tensor);
  // DLPack has no word for the lazy sign of z.conj().imag. Asking torch costs a call, and such
  // views skip every other number.
  bool adjacent = false;
  for (int axis = 0; axis < tensor.ndim; ++axis)
    adjacent |= tensor.shape[axis] > 1 && tensor.strides[axis] == 1;
  if (!adjacent && tensor.dtype <= DType::Float64) {
    const auto negated =
        py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch.is_neg.ptr(), object.ptr()));
    if (!negated) throw py::error_already_set();
    if (negated.ptr() == Py_True) fail("cannot read a lazily negated view: call resolve_neg()");
  }
}

Host::Loan allocate_scratch(int64_t bytes, int device) {
  dlpack::View like{nullptr,
                    device < 0 ? dlpack::kCpu : dlpack::kCuda,
                    std::max(device, 0),
                    1,
                    dlpack::kUnsigned,
                    8,
                    1,
                    &bytes};
  dlpack::Owned* owned = nullptr;
  if (torch.exchange &&
      !torch.exchange->allocate(&like, &owned, nullptr, [](void*, const char*, const char*) {}))
    return {static_cast<char*>(owned->view.data) + owned->view.byte_offset, owned, [](void* owner) {
              static_cast<dlpack::Owned*>(owner)->release(static_cast<dlpack::Owned*>(owner));
            }};
  // Slower, but older torch has nothing else, and it raises torch's own out-of-memory error.
  py::object buffer = torch.allocate(bytes, device);
  Tensor tensor;
  read_tensor(buffer, tensor);
  return {tensor.data, buffer.release().ptr(),
          [](void* owner) { Py_DECREF(static_cast<PyObject*>(owner)); }};
}

// OpenMP may give fewer threads than asked. Those of a parallel_for then finish the others' runs.
void run_on_openmp(int count, void (*task)(void* data, int i), void* data) {
#pragma omp parallel num_threads(count)
  task(data, omp_get_thread_num());
}

void attach(py::object tensor_type, py::object exchange, py::object to_dlpack, py::object allocate,
            py::object current_stream, py::object threads) {
  torch = {tensor_type.release(), to_dlpack.release(), allocate.release(), current_stream.release(),
           threads.release()};
  torch.dispatch_name = PyUnicode_InternFromString("__torch_dispatch__");
  torch.plain_dispatch = py::getattr(torch.tensor_type, torch.dispatch_name).release();
  torch.is_neg = py::getattr(torch.tensor_type, "is_neg").release();
  if (PyCapsule_IsValid(exchange.ptr(), "dlpack_exchange_api")) {
    const auto* api = exchange.cast<py::capsule>().get_pointer<dlpack::ExchangeApi>();
    if (api->major == 1 && api->view && api->allocate) torch.exchange = api;
  }
  host.allocate = allocate_scratch;
  host.current_stream = [](int device) {
    return reinterpret_cast<void*>(torch.current_stream(device).cast<uintptr_t>());
  };
  host.threads = [] { return torch.threads().cast<int>(); };
  host.pool = run_on_openmp;
  host.unlock = [] { return static_cast<void*>(PyEval_SaveThread()); };
  host.relock = [](void* state) { PyEval_RestoreThread(static_cast<PyThreadState*>(state)); };
}

}  // namespace
}  // namespace mmsparse

template <>
struct pybind11::detail::type_caster<mmsparse::Tensor> {
  PYBIND11_TYPE_CASTER(mmsparse::Tensor, const_name("Tensor | None"));

  bool load(handle source, bool) {
    if (!source.is_none()) mmsparse::read_tensor(source, value);
    return true;
  }
};

PYBIND11_MODULE(_ext, module) {
  using namespace mmsparse;
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const TypeError& wrong_type) {
      PyErr_SetString(PyExc_TypeError, wrong_type.what());
    }
  });
  module.def("attach", &attach);
  module.def("source_digest", &source_digest);
  module.def("cuda_archs", &cuda_archs);
  module.def("cuda_version", &cuda_version);
  module.def("select_kernels", &select_kernels);
  module.def("selected_kernels", &selected_kernels);
  bind_assignment(module);
  bind_attention(module);
  bind_bev_pool(module);
  bind_boxes(module);
  bind_conv(module);
  bind_coords(module);
  bind_dense(module);
  bind_grouping(module);
  bind_layer_norm(module);
  bind_linear(module);
  bind_maps(module);
  bind_neighbour_max(module);
  bind_norm(module);
  bind_patches(module);
  bind_pillars(module);
  bind_pool(module);
  bind_rois(module);
  bind_search(module);
  bind_segment(module);
  bind_site_order(module);
  bind_spline(module);
  bind_stratified(module);
  bind_voxels(module);
  bind_window(module);
}
