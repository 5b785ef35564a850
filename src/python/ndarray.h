// NumPy and CuPy arrays, which share their dtypes and count strides in bytes. DLPack would be
// slower, and neither can export every type of ml_dtypes through it.
#pragma once

#include "python/array.h"

namespace rk::python {

bool is_numpy(nb::handle object);
bool is_cupy(nb::handle object);

const Framework& cupy();

}  // namespace rk::python
