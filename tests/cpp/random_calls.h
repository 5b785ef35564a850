// Calls of the C API built by a Scene. The seeded tests and the fuzzer share them.
#pragma once

#include <array>
#include <string>

#include "scene.h"

namespace ropekit::testing {

struct Outcome {
  rk_status status;
  std::string complaint;  // empty if the library kept its promises
};

Outcome call_rope(Scene& scene);
Outcome call_rope_backward(Scene& scene);
Outcome call_rms_norm(Scene& scene);
Outcome call_rms_norm_backward(Scene& scene);
Outcome call_project(Scene& scene);
Outcome call_project_append(Scene& scene);
Outcome call_operator(Scene& scene);
Outcome call_table(Scene& scene);

struct Entry {
  const char* name;
  Outcome (*call)(Scene&);
};

inline constexpr auto kEntries =
    std::to_array<Entry>({{"rope", call_rope},
                          {"rope_backward", call_rope_backward},
                          {"rms_norm", call_rms_norm},
                          {"rms_norm_backward", call_rms_norm_backward},
                          {"project", call_project},
                          {"project_append", call_project_append},
                          {"operator", call_operator},
                          {"table", call_table}});

}  // namespace ropekit::testing
