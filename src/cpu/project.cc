// Prepares a projection's tokens once, and shares its weights' rows out among tasks.
#include "cpu/kernels/project.h"

#include "cpu/cpu.h"
#include "cpu/runtime/tiles.h"

namespace rk::cpu {
namespace {

View normalised(const Projection& projection, Scratch& scratch, const rk_context& context) {
  const int64_t hidden = projection.hidden;
  const int64_t count = projection.batch * projection.tokens * hidden;
  const View h = {.data = scratch.take<std::byte>(count * element_size(projection.x)),
                  .batch = projection.tokens * hidden,
                  .token = hidden,
                  .channel = 1,
                  .dtype = projection.dtype()};
  Pass pass = {.batch = projection.batch, .tokens = projection.tokens, .operand_count = 1};
  pass.operands[0] = {.in = projection.x,
                      .out = h,
                      .norm = projection.norm,
                      .heads = 1,
                      .width = projection.hidden};
  run(pass, 0, context);
  return h;
}

}  // namespace

void project(const Projection& projection, int /*device*/, const rk_context& context) {
  Scratch scratch;
  const View h = projection.norm ? normalised(projection, scratch, context) : projection.x;
  // Beyond the padding, this keeps the tokens of a power-of-two width in different cache sets.
  const int64_t stride = ((projection.hidden / kProductPartials) + 1) * kProductPartials;
  const Widened widened = {scratch.take<float>(projection.batch * projection.tokens * stride),
                           stride};
  // The lane order is the instruction set's, so both steps must use the same one.
  const int set = active_isa();
  parallel_for(context, 1, [&](int64_t /*task*/) {
    RK_PER_ISA(widen_tokens)[set](projection, h, widened);
  });

  int64_t rows = 0;
  for (int i = 0; i < projection.linear_count; ++i) rows += projection.linears[i].outputs;
  const int64_t row_bytes = projection.hidden * element_size(h) * (projection.gate.weight ? 2 : 1);
  parallel_ranges(context, rows, row_bytes, [&](int64_t begin, int64_t end) {
    RK_PER_ISA(project_rows)[set](projection, widened, {begin, end});
  });
}

}  // namespace rk::cpu
