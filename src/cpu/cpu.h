// The CPU back end: its entries in the table of dispatch/backend.h. Passes arrive valid and not
// empty, and no token's action is kPoison.
#pragma once

#include <ropekit/ropekit.h>

#include "core/elementwise.h"
#include "core/pass.h"
#include "core/projection.h"

namespace rk::cpu {

void run(const Pass& pass, int device, const rk_context& context);
bool fuses_gradient(const Pass& pass, const Operand& operand);
void run(const Backward& backward, void* workspace, int device, const rk_context& context);
void fill_zero(const View& weight_gradient, int heads, int width, int device,
               const rk_context& context);

void project(const Projection& projection, int device, const rk_context& context);

void test_bits(const Elements& in, BitTest<uint64_t> test, uint8_t* out, int device,
               const rk_context& context);
void copy(const Elements& in, void* out, int device, const rk_context& context);
void fill(const Progression& progression, void* out, int device, const rk_context& context);

// See rk_cpu_target_name and rk_set_cpu_target.
const char* target_name(int index);
void set_target(const char* name);

}  // namespace rk::cpu
