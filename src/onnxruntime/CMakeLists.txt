file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(ropekit_onnxruntime SHARED ${sources})
target_include_directories(ropekit_onnxruntime SYSTEM PRIVATE "${RK_ONNXRUNTIME_INCLUDE}")
target_link_libraries(ropekit_onnxruntime PRIVATE ropekit rk_options)
# ONNX Runtime unloads the library with the last session options that registered it.
target_link_options(ropekit_onnxruntime PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
install(TARGETS ropekit_onnxruntime LIBRARY DESTINATION "${RK_LIBRARY_DIR}")
