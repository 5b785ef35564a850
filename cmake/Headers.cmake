# Finds the headers of Highway, DLPack and ONNX Runtime, and fetches them if any is not installed.
# Only headers are used, so nothing that is built depends on where they came from.

set(RK_FETCHED_PREFIX "${PROJECT_BINARY_DIR}/headers")

function(rk_recent_highway result directory)
  file(STRINGS "${directory}/hwy/base.h" version REGEX "^#define HWY_MINOR ([3-9]|[1-9][0-9])$")
  if(NOT version)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(rk_recent_dlpack result directory)
  file(STRINGS "${directory}/dlpack/dlpack.h" api REGEX "DLPackExchangeAPIHeader")
  if(NOT api)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

macro(rk_find_headers)
  find_path(RK_HIGHWAY_INCLUDE hwy/base.h
    HINTS "${RK_FETCHED_PREFIX}/include" VALIDATOR rk_recent_highway)
  find_path(RK_DLPACK_INCLUDE dlpack/dlpack.h
    HINTS "${RK_FETCHED_PREFIX}/include" VALIDATOR rk_recent_dlpack)
  find_path(RK_ONNXRUNTIME_INCLUDE onnxruntime_c_api.h
    HINTS "${RK_FETCHED_PREFIX}/include" PATH_SUFFIXES onnxruntime onnxruntime/core/session)
endmacro()

rk_find_headers()
if(NOT (RK_HIGHWAY_INCLUDE AND RK_DLPACK_INCLUDE AND RK_ONNXRUNTIME_INCLUDE))
  message(STATUS "Fetching the Highway, DLPack and ONNX Runtime headers (needs py-rattler)")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_headers.py" "${RK_FETCHED_PREFIX}"
    COMMAND_ERROR_IS_FATAL ANY)
  rk_find_headers()
endif()
