# The kernels, and the two libraries that link them. Configure from the project's root.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

set(host_flags -O3 -pthread -fopenmp-simd)
if(MMSPARSE_SANITIZE)
  list(APPEND host_flags -O1 -g1 -fsanitize=${MMSPARSE_SANITIZE} -fno-sanitize-recover=all)
endif()
add_link_options(${host_flags} LINKER:--gc-sections)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:${host_flags};-Wall;-ffunction-sections;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-O3;--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp)
set(cuda_version 0)
if(MMSPARSE_CUDA_ARCHS)
  string(REPLACE "," ";" archs ${MMSPARSE_CUDA_ARCHS})
  foreach(arch IN LISTS archs)
    if(arch MATCHES "(.+)ptx")
      list(APPEND gencodes -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
    elseif(arch EQUAL 90)  # wgmma needs the "a" target
      set(hopper -gencode=arch=compute_90a,code=sm_90a)
      list(APPEND gencodes ${hopper})
      add_compile_definitions(MMS_WITH_WGMMA)
    elseif(arch LESS 80)
      list(APPEND gencodes -gencode=arch=compute_${arch},code=sm_${arch})
    else()  # No other card has a branch of its own, so one pass of the front end serves them all.
      list(APPEND gencodes -gencode=arch=compute_80,code=sm_${arch})
    endif()
  endforeach()

  file(GLOB cuda_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cu)
  foreach(source IN LISTS cuda_sources)
    if(NOT source MATCHES "_wgmma\\.cu$")
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${gencodes})
    elseif(hopper)
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${hopper})
    else()
      continue()
    endif()
    list(APPEND sources ${source})
  endforeach()
  add_compile_definitions(MMS_WITH_CUDA)
  string(REGEX MATCH "([0-9]+)\\.([0-9]+)" _ ${CMAKE_CUDA_COMPILER_VERSION})
  math(EXPR cuda_version "1000 * ${CMAKE_MATCH_1} + 10 * ${CMAKE_MATCH_2}")
endif()
set_property(SOURCE common/build_info.cpp PROPERTY COMPILE_DEFINITIONS
  MMS_DIGEST="${MMSPARSE_DIGEST}" MMS_ARCHS="${MMSPARSE_CUDA_ARCHS}"
  MMS_CUDA_VERSION=${cuda_version})

foreach(source IN LISTS sources)
  if(source MATCHES "^ort/")
    list(APPEND ort_sources ${source})
  elseif(source MATCHES "_simd\\.cpp$")
    list(APPEND simd_sources ${source})
  else()
    list(APPEND plain_sources ${source})
  endif()
endforeach()

# From an archive, the linker takes only the objects that are called. Of the inline functions that
# instruction sets share it keeps the first, so the wider sets come later, in archives of their own.
function(add_instruction_set isa kind)
  add_library(${isa} ${kind} ${simd_sources})
  target_compile_definitions(${isa} PRIVATE MMS_ISA=${isa})
  target_compile_options(${isa} PRIVATE -ffp-contract=fast ${ARGN})
endfunction()

add_instruction_set(baseline OBJECT)
add_library(kernels STATIC ${plain_sources} $<TARGET_OBJECTS:baseline>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(avx2 STATIC -mavx2 -mfma)
  add_instruction_set(avx512 STATIC -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
  target_link_libraries(kernels INTERFACE avx2 avx512)
endif()

if(MMSPARSE_PYTHON_INCLUDES)
  add_library(_ext MODULE bind.cpp)
  target_include_directories(_ext PRIVATE ${MMSPARSE_PYTHON_INCLUDES})
  target_compile_options(_ext PRIVATE -fopenmp)  # it shares torch's threads
  target_link_libraries(_ext PRIVATE kernels -fopenmp)
  set_property(TARGET _ext PROPERTY PREFIX "")
endif()

if(ONNXRUNTIME_INCLUDE)
  add_library(mmsparse_ort MODULE ${ort_sources})
  target_include_directories(mmsparse_ort SYSTEM PRIVATE
    ${ONNXRUNTIME_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(mmsparse_ort PRIVATE kernels)
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: RegisterCustomOps; local: *; };\n")
  # ONNX Runtime would unload it with each last session, and with it the CUDA runtime inside.
  target_link_options(mmsparse_ort PRIVATE
    LINKER:-z,nodelete,--no-undefined,--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
  if(MMSPARSE_DIGEST)  # where `ort_library` can read it without loading the library
    target_link_options(mmsparse_ort PRIVATE LINKER:--build-id=0x${MMSPARSE_DIGEST})
  endif()
  install(TARGETS mmsparse_ort DESTINATION lib)
endif()
