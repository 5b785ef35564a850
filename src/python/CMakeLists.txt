find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ropekit ${sources})
target_link_libraries(_native PRIVATE ropekit rk_options)
install(TARGETS _native LIBRARY DESTINATION "${RK_LIBRARY_DIR}")
