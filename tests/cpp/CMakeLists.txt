include(FetchContent)
include(GoogleTest)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  SYSTEM FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_library(random_calls STATIC random_operators.cc random_pass.cc random_tables.cc scene.cc)
target_link_libraries(random_calls PUBLIC ropekit rk_options)

add_executable(api_tests
  api_test.cc operators_test.cc process_test.cc project_test.cc validation_test.cc)
target_link_libraries(api_tests PRIVATE random_calls GTest::gtest_main)
gtest_discover_tests(api_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

# Billions of divisions: they need this machine's FMA and vectors, and no instrumentation.
if(NOT RK_SANITIZE)
  add_executable(divide_tests cuda/divide_test.cc)
  target_compile_options(divide_tests PRIVATE -O3 -march=native)
  target_link_libraries(divide_tests PRIVATE rk_options GTest::gtest_main)
  gtest_discover_tests(divide_tests DISCOVERY_MODE PRE_TEST)
endif()

if(RK_WITH_CUDA)
  add_executable(cuda_tests cuda/random_problem.cc cuda/select_test.cc cuda/variants_test.cc)
  set_target_properties(cuda_tests PROPERTIES CUDA_ARCHITECTURES OFF)
  target_link_libraries(cuda_tests PRIVATE rk_internal CUDA::cudart_static GTest::gtest_main)
  gtest_discover_tests(cuda_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endif()

# Compiled in every build so that it cannot rot, and linked where there is libFuzzer.
add_library(fuzz_target OBJECT fuzz_api.cc)
target_link_libraries(fuzz_target PUBLIC random_calls)
if(RK_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_api)
  target_link_libraries(fuzz_api PRIVATE fuzz_target)
  target_link_options(fuzz_api PRIVATE -fsanitize=fuzzer)
endif()

# Installs the library, then builds and runs the examples as an outside project would.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
if(RK_SANITIZE)
  set(example_flags -fsanitize=${RK_SANITIZE})
endif()
set(warnings "-Wall -Wextra -Wpedantic -Werror")
add_test(NAME Install.Library
  COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME Install.Examples COMMAND "${CMAKE_CTEST_COMMAND}"
  --build-and-test "${PROJECT_SOURCE_DIR}/examples" "${CMAKE_CURRENT_BINARY_DIR}/examples"
  --build-generator "${CMAKE_GENERATOR}"
  --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_EXE_LINKER_FLAGS=${example_flags}"
    "-DCMAKE_C_FLAGS=${warnings}" "-DCMAKE_CXX_FLAGS=${warnings}" -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
  --test-command "${CMAKE_CTEST_COMMAND}" --output-on-failure --no-tests=error)
set_tests_properties(Install.Library PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Install.Examples PROPERTIES FIXTURES_REQUIRED installed)
