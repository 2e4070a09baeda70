#   cmake -S examples/cpp -B build/example -DONNXRUNTIME_ROOT=FOLDER && cmake --build build/example
cmake_minimum_required(VERSION 3.18)
project(predict CXX)

set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE PATH "Holds ONNX Runtime's include and lib")
list(PREPEND CMAKE_PREFIX_PATH ${ONNXRUNTIME_ROOT})
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(predict predict.cpp)
target_compile_features(predict PRIVATE cxx_std_17)
target_include_directories(predict PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(predict PRIVATE ${ONNXRUNTIME_LIBRARY})
# conda-forge's build needs the C++ library beside it, which may be newer than the compiler's.
get_filename_component(libraries ${ONNXRUNTIME_LIBRARY} DIRECTORY)
target_link_directories(predict PRIVATE ${libraries})
