# The CUDA back end, compiled ahead of time and with a static runtime: users need only a driver.

set(RK_CUDA_ARCHITECTURES "" CACHE STRING
  "GPUs to build for, such as 90; empty for all from Ampere on")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit 12.2 REQUIRED)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/*.cc)
add_library(rk_cuda OBJECT ${cuda_sources})
target_link_libraries(rk_cuda PUBLIC rk_options CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_libraries(rk_internal PRIVATE rk_cuda)
# These only link device code that is compiled already.
set_target_properties(rk_internal ropekit PROPERTIES CUDA_ARCHITECTURES OFF)

# Contraction would change the bits.
set(flags --fmad=false --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(RK_CUDA_ARCHITECTURES)
  set_target_properties(rk_cuda PROPERTIES CUDA_ARCHITECTURES "${RK_CUDA_ARCHITECTURES}")
else()
  # Everything from Hopper on comes from one PTX, which is compiled once and also shipped.
  set_target_properties(rk_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
  set(newer compute_90 sm_90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND newer sm_100 sm_120)
  endif()
  list(TRANSFORM newer PREPEND "-gencode=arch=compute_90,code=")
  list(APPEND flags -gencode=arch=compute_80,code=sm_80 ${newer})
endif()
target_compile_options(rk_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
