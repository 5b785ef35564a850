# Files named *_simd.cc are compiled once for each instruction set, and the others once.
# runtime/isa.h lists the same sets.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS *_simd.cc)
list(REMOVE_ITEM sources ${simd_sources})
target_sources(rk_internal PRIVATE ${sources})

find_package(Threads REQUIRED)
target_link_libraries(rk_internal PRIVATE Threads::Threads)
# The pool's threads outlive a dlclose.
target_link_options(ropekit PRIVATE LINKER:-z,nodelete)

# Highway enables the set for the code inside its markers only. Flags such as -mavx2 would also
# reach the inline functions of other headers, and the linker may keep that copy for everyone.
function(rk_add_isa name highway_target)
  add_library(rk_${name} OBJECT ${simd_sources})
  target_link_libraries(rk_${name} PRIVATE rk_options)
  target_include_directories(rk_${name} SYSTEM PRIVATE "${RK_HIGHWAY_INCLUDE}")
  target_compile_definitions(rk_${name} PRIVATE
    RK_ISA=${name} HWY_BASELINE_TARGETS=${highway_target} HWY_COMPILE_ONLY_STATIC
    HWY_DISABLE_PCLMUL_AES HWY_IS_DEBUG_BUILD=0)
  target_sources(rk_internal PRIVATE $<TARGET_OBJECTS:rk_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rk_add_isa(baseline HWY_SSE2)
  rk_add_isa(avx2 HWY_AVX2)
  rk_add_isa(avx512 HWY_AVX3)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  rk_add_isa(neon HWY_NEON_WITHOUT_AES)
else()
  rk_add_isa(baseline HWY_EMU128)
endif()
