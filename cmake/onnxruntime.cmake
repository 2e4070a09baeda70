# Sets ONNXRUNTIME_INCLUDE to the folder of ONNX Runtime's headers, or to a false value.
set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE PATH "Holds ONNX Runtime's include folder")

set(suffixes include include/onnxruntime include/onnxruntime/core/session)
if(ONNXRUNTIME_ROOT)
  find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h PATHS ${ONNXRUNTIME_ROOT}
            PATH_SUFFIXES ${suffixes} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
else()
  find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h HINTS ENV CONDA_PREFIX
            PATH_SUFFIXES ${suffixes})
endif()

if(ONNXRUNTIME_INCLUDE)
  file(STRINGS ${ONNXRUNTIME_INCLUDE}/onnxruntime_c_api.h api REGEX "^#define ORT_API_VERSION")
  string(REGEX MATCH "[0-9]+" api "${api}")
  if(api LESS 20)
    message(STATUS "The ONNX Runtime in ${ONNXRUNTIME_INCLUDE} is older than 1.20")
    unset(ONNXRUNTIME_INCLUDE CACHE)
  endif()
endif()
if(ONNXRUNTIME_ROOT AND NOT ONNXRUNTIME_INCLUDE)
  message(FATAL_ERROR "${ONNXRUNTIME_ROOT} does not hold the headers of ONNX Runtime 1.20 or later.")
endif()
