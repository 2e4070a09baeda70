#include <cuda_runtime.h>

#include <map>

#include "common/cuda.cuh"
#include "common/device.h"

namespace mmsparse::cuda {

int exchange_device(int device) {
  int previous = 0;
  check(cudaGetDevice(&previous));
  if (previous != device) check(cudaSetDevice(device));
  return previous;
}

void restore_device(int device) noexcept { cudaSetDevice(device); }

void describe_device(int device, Context& context) {
  static thread_local std::map<int, Context> known;
  auto found = known.find(device);
  if (found == known.end()) {
    Context card;
    card.device = device;
    int major = 0;
    check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device));
    check(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                 device));
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
#ifdef MMS_WITH_WGMMA
    card.wgmma = major == 9;
#endif
    found = known.emplace(device, card).first;
  }
  context = found->second;
}

const char* take_error() {
  const cudaError_t status = cudaGetLastError();
  if (status == cudaErrorNoKernelImageForDevice)
    return "this build has no kernels for this GPU; rebuild here, or set MMSPARSE_CUDA_ARCHS";
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace mmsparse::cuda
