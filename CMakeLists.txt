cmake_minimum_required(VERSION 3.25)

file(STRINGS include/ropekit/ropekit.h version REGEX "^#define RK_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version . version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/ropekit/ropekit.h)
project(ropekit VERSION ${version} LANGUAGES CXX)

option(RK_CUDA "Build the CUDA back end if nvcc is found" ON)
option(RK_PYTHON "Build the Python module, and install in the layout of its package" OFF)
option(RK_TESTS "Build the C++ tests" OFF)
set(RK_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/Headers.cmake)

if(RK_PYTHON)
  set(RK_LIBRARY_DIR ropekit)
  set(RK_INCLUDE_DIR ropekit/include)
  set(RK_CONFIG_DIR ropekit/cmake)
else()
  set(RK_LIBRARY_DIR "${CMAKE_INSTALL_LIBDIR}")
  set(RK_INCLUDE_DIR "${CMAKE_INSTALL_INCLUDEDIR}")
  set(RK_CONFIG_DIR "${CMAKE_INSTALL_LIBDIR}/cmake/ropekit")
endif()

set(RK_WITH_CUDA 0)
if(RK_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(RK_WITH_CUDA 1)
  endif()
endif()
if(NOT RK_WITH_CUDA)
  message(NOTICE "ropekit: building for the CPU only (nvcc was not found, or RK_CUDA is off)")
endif()

# What every part of the library is compiled with. Contraction would change the bits.
add_library(rk_options INTERFACE)
target_include_directories(rk_options INTERFACE include src)
target_include_directories(rk_options SYSTEM INTERFACE "${RK_DLPACK_INCLUDE}")
target_compile_definitions(rk_options INTERFACE RK_WITH_CUDA=${RK_WITH_CUDA})
target_compile_options(rk_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-strict-aliasing>")
# GCC clears and copies small structs with `rep` instructions, whose start-up outlasts a short row.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(rk_options INTERFACE
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>")
endif()
target_link_options(rk_options INTERFACE
  "$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>:LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map>")
if(RK_SANITIZE)
  target_compile_options(rk_options INTERFACE
    -fsanitize=${RK_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  target_link_options(rk_options INTERFACE -fsanitize=${RK_SANITIZE})
  # The kernels, which are the object libraries, would take many times longer to compile if every use
  # of a vector variable were checked. Their loads and stores still are.
  set(is_kernel "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,OBJECT_LIBRARY>")
  target_compile_options(rk_options INTERFACE
    "$<${is_kernel}:-fno-sanitize-address-use-after-scope>"
    "$<${is_kernel}:-fno-sanitize=null,alignment,object-size,vptr,pointer-overflow>")
endif()

# The whole library with its symbols in reach, for tests of its internals. It is static since the
# sanitizers' rule above takes every object library for kernels.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/core/*.cc src/dispatch/*.cc src/ops/*.cc)
add_library(rk_internal STATIC ${sources})
target_link_libraries(rk_internal PUBLIC rk_options)

add_library(ropekit SHARED src/version.cc)
add_library(ropekit::ropekit ALIAS ropekit)
target_compile_definitions(ropekit PRIVATE RK_VERSION="${PROJECT_VERSION}")
target_link_libraries(ropekit PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,rk_internal>")
if(NOT RK_SANITIZE)  # whose runtime clang leaves to the executable
  target_link_options(ropekit PRIVATE LINKER:--no-undefined)
endif()
target_include_directories(ropekit INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${RK_INCLUDE_DIR}>")
target_include_directories(ropekit SYSTEM INTERFACE "$<BUILD_INTERFACE:${RK_DLPACK_INCLUDE}>")

set_target_properties(ropekit PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(RK_PYTHON)  # a wheel cannot hold a link, and would get a second copy
  set(namelink NAMELINK_SKIP)
endif()
install(TARGETS ropekit EXPORT ropekit LIBRARY DESTINATION "${RK_LIBRARY_DIR}" ${namelink})
install(DIRECTORY include/ropekit "${RK_DLPACK_INCLUDE}/dlpack" DESTINATION "${RK_INCLUDE_DIR}")
install(EXPORT ropekit NAMESPACE ropekit:: FILE ropekitConfig.cmake DESTINATION "${RK_CONFIG_DIR}")
write_basic_package_version_file(ropekitConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/ropekitConfigVersion.cmake" DESTINATION "${RK_CONFIG_DIR}")

add_subdirectory(src/cpu)
add_subdirectory(src/onnxruntime)
if(RK_WITH_CUDA)
  include(cmake/Cuda.cmake)
endif()

if(RK_PYTHON)
  add_subdirectory(src/python)
endif()

if(RK_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
