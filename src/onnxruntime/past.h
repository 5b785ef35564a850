#pragma once

#include "onnxruntime/run.h"

namespace rk::ort {

// A cache before and after a step, both dense [batch, heads, tokens, width]. Null if absent.
struct Growth {
  const DLTensor* past = nullptr;
  const DLTensor* present = nullptr;
};

// Checks `past` against `present`, whose tokens the caller has counted. `name` is the new tensor's.
Growth checked_growth(const char* name, const DLTensor& past, const DLTensor& present);

// Likewise for a static cache of `sizes` (batch, heads, width). Null if the caller has bound past
// and present to one buffer, so that there is nothing to copy.
Growth checked_static(const char* name, const DLTensor& past, const DLTensor& present,
                      std::array<int64_t, 3> sizes);

// Copies each past to the start of its present.
void copy_past(const Growth& keys, const Growth& values, const Run& run);

}  // namespace rk::ort
