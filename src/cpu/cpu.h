// The CPU back end. Passes arrive valid and not empty, and no token's action is kPoison.
#pragma once

#include <ropekit/ropekit.h>

#include "core/pass.h"

namespace rk::cpu {

void run(const Pass& pass, const rk_context& context);
void run(const Backward& backward, const rk_context& context);

// See rk_cpu_target_name and rk_set_cpu_target.
const char* target_name(int index);
void set_target(const char* name);

}  // namespace rk::cpu
