# The CUDA back end, compiled ahead of time and with a static runtime: users need only a driver.

set(RK_CUDA_ARCHITECTURES "" CACHE STRING
  "GPUs to build for, such as 90; empty for all from Ampere on")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit 12.2 REQUIRED)

# Contraction would change the bits.
set(flags --fmad=false --expt-relaxed-constexpr -Xfatbin=-compress-all)
set(architectures "${RK_CUDA_ARCHITECTURES}")
if(NOT architectures)
  # Everything from Hopper on comes from one PTX, which is compiled once and also shipped.
  set(architectures OFF)
  set(newer compute_90 sm_90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND newer sm_100 sm_120)
  endif()
  list(TRANSFORM newer PREPEND "-gencode=arch=compute_90,code=")
  list(APPEND flags -gencode=arch=compute_80,code=sm_80 ${newer})
endif()

# All are compiled alike, so that src/cuda/runtime/probe.cu can speak for them.
function(rk_add_cuda name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(${name} PUBLIC rk_options CUDA::cudart_static ${CMAKE_DL_LIBS})
  target_link_libraries(rk_internal PRIVATE ${name})
endfunction()

# Kernels with variants are compiled once for each compute type.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/*.cc)
set(templates ${sources})
list(FILTER templates INCLUDE REGEX "/kernels/(generic|project|qkv|row_norm)[a-z_]*\\.cu$")
list(REMOVE_ITEM sources ${templates})
rk_add_cuda(rk_cuda ${sources})
foreach(dtype Float32 Float16 BFloat16)
  rk_add_cuda(rk_cuda_${dtype} ${templates})
  target_compile_definitions(rk_cuda_${dtype} PRIVATE RK_DTYPE=k${dtype})
endforeach()

# These only link device code that is compiled already.
set_target_properties(rk_internal ropekit PROPERTIES CUDA_ARCHITECTURES OFF)
