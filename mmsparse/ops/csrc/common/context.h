// What a launcher knows about where it runs.
#pragma once

#include <string>
#include <utility>

#include "common/tensor.h"

namespace mmsparse {

enum class Isa { Baseline, Avx2, Avx512 };

// Calls task(data, i) for each i below `count`, on as many threads as it has, and waits for them.
using ThreadPool = void (*)(int count, void (*task)(void* data, int i), void* data);

struct Context {
  int threads = 1;
  ThreadPool pool = nullptr;
  Isa isa = Isa::Baseline;

  int device = -1;
  void* stream = nullptr;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block may have
  bool wgmma = false;
};

// Each name is "auto" or a kernel family that this machine can run.
void select_kernels(const std::string& cpu, const std::string& cuda);
std::pair<std::string, std::string> selected_kernels();

const char* source_digest();
const char* cuda_archs();
int cuda_version();  // 12080 for a build with CUDA 12.8, and 0 without CUDA

}  // namespace mmsparse

// Declares launchers once for the CPU and once for CUDA. Launchers never allocate device memory
// and never synchronise.
#define MMS_LAUNCHERS(...) \
  namespace cpu {          \
  __VA_ARGS__              \
  }                        \
  namespace cuda {         \
  __VA_ARGS__              \
  }

// Declares the launchers of a *_simd.cpp file, which is compiled once per instruction set.
#define MMS_ISA_LAUNCHERS(...) \
  namespace baseline {         \
  __VA_ARGS__                  \
  }                            \
  namespace avx2 {             \
  __VA_ARGS__                  \
  }                            \
  namespace avx512 {           \
  __VA_ARGS__                  \
  }

// The same, and for CUDA too.
#define MMS_SIMD_LAUNCHERS(...)  \
  MMS_ISA_LAUNCHERS(__VA_ARGS__) \
  namespace cuda {               \
  __VA_ARGS__                    \
  }
