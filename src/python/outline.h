// Outlines stand for tensors that have no memory, such as torch's meta tensors. A call on them
// checks its arguments as any other does, overlaps included, and computes nothing.
#pragma once

#include "python/array.h"

namespace rk::python {

bool is_outline(nb::handle object);
const Framework& outlines();

}  // namespace rk::python
