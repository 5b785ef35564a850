// Each of these adds one family of functions to the module.
#pragma once

#include "python/objects.h"

namespace rk::python {

void bind_pass(nb::module_& module);
void bind_project(nb::module_& module);
void bind_outline(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_table(nb::module_& module);
void bind_guards(nb::module_& module);

}  // namespace rk::python
