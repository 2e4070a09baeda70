# Builds libmmsparse_ort.so, which gives ONNX Runtime our ops. It needs neither Python nor torch:
#
#   cmake -B build/ort -G Ninja -DONNXRUNTIME_ROOT=FOLDER && cmake --build build/ort
#
# setup.py runs this too, and gets `mmsparse._ext` from the same objects.
cmake_minimum_required(VERSION 3.18)
project(mmsparse CXX)

set(MMSPARSE_CUDA_ARCHS "" CACHE STRING "Such as 87 or 75,80,90,80ptx. Empty leaves CUDA out")
set(MMSPARSE_SANITIZE "" CACHE STRING "Such as address,undefined, for the CPU code")

if(MMSPARSE_CUDA_ARCHS)
  if(NOT "${MMSPARSE_CUDA_ARCHS}," MATCHES "^([0-9][0-9][0-9]?(ptx)?,)+$")
    message(FATAL_ERROR "MMSPARSE_CUDA_ARCHS=${MMSPARSE_CUDA_ARCHS} should look like 75,90,80ptx.")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each source names its own
  enable_language(CUDA)
endif()

include(cmake/onnxruntime.cmake)
if(NOT ONNXRUNTIME_INCLUDE AND NOT MMSPARSE_PYTHON_INCLUDES)
  message(FATAL_ERROR "ONNX Runtime's headers were not found: set ONNXRUNTIME_ROOT.")
endif()

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_subdirectory(mmsparse/ops/csrc)
