# A project outside ropekit's own build: cmake -B build -DCMAKE_PREFIX_PATH=<where it is installed>
cmake_minimum_required(VERSION 3.25)
project(ropekit_examples LANGUAGES C CXX)

find_package(ropekit 0.1 REQUIRED)

add_executable(rotate rotate.c)
set_target_properties(rotate PROPERTIES C_STANDARD 99)
target_link_libraries(rotate PRIVATE ropekit::ropekit m)

add_executable(append append.cc)
target_compile_features(append PRIVATE cxx_std_20)
target_link_libraries(append PRIVATE ropekit::ropekit)

add_executable(named named.cc)
target_compile_features(named PRIVATE cxx_std_20)
target_link_libraries(named PRIVATE ropekit::ropekit)

enable_testing()
add_test(NAME rotate COMMAND rotate)
set_tests_properties(rotate PROPERTIES PASS_REGULAR_EXPRESSION "0.5403 0.8415\n-0.4161 0.9093\n")
add_test(NAME append COMMAND append)
set_tests_properties(append PROPERTIES
  PASS_REGULAR_EXPRESSION "slot 5 holds k = -1 1 and v = 7 8\nrefused: .*99")
add_test(NAME named COMMAND named)
set_tests_properties(named PROPERTIES PASS_REGULAR_EXPRESSION "-0.416 0.909 1 0.02")
