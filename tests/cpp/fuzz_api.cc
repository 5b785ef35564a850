// A libFuzzer target for the C API's validation: `make fuzz`.
#include <cstdio>
#include <cstdlib>

#include "random_calls.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ropekit::testing;
  Scene scene({data, size});
  const Entry& entry = kEntries[scene.between(0, std::ssize(kEntries) - 1)];
  const Outcome outcome = entry.call(scene);
  if (!outcome.complaint.empty()) {
    std::fprintf(stderr, "%s: %s\n", entry.name, outcome.complaint.c_str());
    std::abort();
  }
  return 0;
}
