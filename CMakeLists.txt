cmake_minimum_required(VERSION 3.25)
project(ropekit VERSION 0.1.0 LANGUAGES CXX)

option(RK_CUDA "Build the CUDA back end if nvcc is found" ON)
option(RK_PYTHON "Build the Python module, and install in the layout of its package" OFF)
option(RK_TESTS "Build the C++ tests" OFF)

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

include(GNUInstallDirs)
include(cmake/Headers.cmake)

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

file(GLOB sources CONFIGURE_DEPENDS src/core/*.cc src/ops/*.cc)
add_library(ropekit SHARED ${sources})
add_library(ropekit::ropekit ALIAS ropekit)
target_compile_definitions(ropekit PRIVATE RK_VERSION="${PROJECT_VERSION}")
target_link_libraries(ropekit PRIVATE rk_options)
target_link_options(ropekit PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_include_directories(ropekit INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_include_directories(ropekit SYSTEM INTERFACE "$<BUILD_INTERFACE:${RK_DLPACK_INCLUDE}>")

# Where the shared libraries are installed.
if(RK_PYTHON)
  set(RK_LIBRARY_DIR ropekit)
else()
  set(RK_LIBRARY_DIR "${CMAKE_INSTALL_LIBDIR}")
endif()
install(TARGETS ropekit EXPORT ropekit LIBRARY DESTINATION "${RK_LIBRARY_DIR}")

add_subdirectory(src/cpu)
if(RK_WITH_CUDA)
  include(cmake/Cuda.cmake)
endif()

if(RK_PYTHON)
  add_subdirectory(src/python)
else()
  install(DIRECTORY include/ropekit "${RK_DLPACK_INCLUDE}/dlpack" TYPE INCLUDE)
  install(EXPORT ropekit NAMESPACE ropekit:: FILE ropekitConfig.cmake
    DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/ropekit")
endif()

if(RK_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
