# Finds the headers of Highway, DLPack and ONNX Runtime, and fetches those that are absent or too
# old. Only headers are used, so nothing that is built depends on where they came from.

set(RK_FETCHED_PREFIX "${PROJECT_BINARY_DIR}/headers")

# Reads `header` and `recent` from the scope of rk_find_header.
function(rk_is_recent result directory)
  set(line "")
  if(EXISTS "${directory}/${header}")
    file(STRINGS "${directory}/${header}" line REGEX "${recent}")
  endif()
  if(NOT line)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets `variable` to a directory whose `header` has a line that matches `recent`. If there is none,
# adds `folder` to rk_missing and `title` to rk_missing_titles.
function(rk_find_header variable title folder header recent)
  # find_path does not look again at what an earlier run has cached.
  set(usable TRUE)
  rk_is_recent(usable "${${variable}}")
  if(NOT usable)
    unset(${variable} CACHE)
  endif()
  find_path(${variable} "${header}" HINTS "${RK_FETCHED_PREFIX}/include"
    PATH_SUFFIXES ${ARGN} VALIDATOR rk_is_recent)
  if(NOT ${variable})
    set(rk_missing ${rk_missing} ${folder} PARENT_SCOPE)
    set(rk_missing_titles ${rk_missing_titles} "${title}" PARENT_SCOPE)
  endif()
endfunction()

macro(rk_find_headers)
  set(rk_missing "")
  set(rk_missing_titles "")
  rk_find_header(RK_HIGHWAY_INCLUDE "Highway 1.3+" hwy hwy/base.h
    "^#define HWY_MINOR ([3-9]|[1-9][0-9])$")
  rk_find_header(RK_DLPACK_INCLUDE "DLPack 1.3+" dlpack dlpack/dlpack.h "DLPackExchangeAPIHeader")
  rk_find_header(RK_ONNXRUNTIME_INCLUDE "ONNX Runtime 1.24+" onnxruntime onnxruntime_c_api.h
    "^#define ORT_API_VERSION (2[4-9]|[3-9][0-9]|[1-9][0-9][0-9])$"
    onnxruntime onnxruntime/core/session)
  list(JOIN rk_missing_titles ", " rk_missing_titles)
endmacro()

rk_find_headers()
if(rk_missing)
  message(STATUS "Fetching the headers of ${rk_missing_titles}")
  find_package(Python QUIET COMPONENTS Interpreter)
  set(cause "Python was not found")
  if(Python_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_headers.py"
              "${RK_FETCHED_PREFIX}/include" ${rk_missing}
      OUTPUT_VARIABLE cause OUTPUT_STRIP_TRAILING_WHITESPACE)
    rk_find_headers()
  endif()
  if(rk_missing)
    # CMake wraps a message unless it starts with a space.
    message(FATAL_ERROR " Install the headers of ${rk_missing_titles}, and set CMAKE_PREFIX_PATH "
      "if they are not in a system folder. Downloading them with py-rattler failed: ${cause}")
  endif()
endif()

# A target searches Highway's or ONNX Runtime's directory before DLPack's. An old DLPack that was
# skipped there must not come back that way.
foreach(directory IN ITEMS "${RK_HIGHWAY_INCLUDE}" "${RK_ONNXRUNTIME_INCLUDE}")
  if(EXISTS "${directory}/dlpack" AND NOT directory PATH_EQUAL RK_DLPACK_INCLUDE)
    file(MAKE_DIRECTORY "${RK_FETCHED_PREFIX}/first")
    file(CREATE_LINK "${RK_DLPACK_INCLUDE}/dlpack" "${RK_FETCHED_PREFIX}/first/dlpack" SYMBOLIC)
    include_directories(BEFORE SYSTEM "${RK_FETCHED_PREFIX}/first")
  endif()
endforeach()
