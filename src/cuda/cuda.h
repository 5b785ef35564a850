// The CUDA back end's side of dispatch/backend.h, which says what each function does.
#pragma once

#include <ropekit/ropekit.h>

#include <cstddef>

#include "core/elementwise.h"
#include "core/pass.h"
#include "core/projection.h"

namespace rk::cuda {

// dispatch/run.cc
void run(const Pass& pass, int device, const rk_context& context);
bool fuses_gradient(const Pass& pass, const Operand& operand, int device);
size_t workspace_bytes(const Backward& backward, int device);
void run(const Backward& backward, void* workspace, int device, const rk_context& context);
void fill_zero(const View& weight_gradient, int heads, int width, int device,
               const rk_context& context);

// dispatch/project.cc
void project(const Projection& projection, int device, const rk_context& context);
bool project_append(const Projection& projection, const Pass& pass, int device,
                    const rk_context& context);

// kernels/elementwise.cu
void test_bits(const Elements& in, BitTest<uint64_t> test, uint8_t* out, int device,
               const rk_context& context);
void copy(const Elements& in, void* out, int device, const rk_context& context);
void fill(const Progression& progression, void* out, int device, const rk_context& context);

// runtime/memory.cc
bool is_capturing(int device, const rk_context& context);
void read_back(void* host, const void* data, size_t bytes, int device, const rk_context& context);
void* allocate(size_t bytes, int device, const rk_context& context);
void deallocate(void* data, int device, const rk_context& context) noexcept;

// runtime/error_flag.cc
void begin_call(const rk_context& context);
void check(rk_error_sink* sink);
void release(rk_error_sink& sink) noexcept;

}  // namespace rk::cuda
