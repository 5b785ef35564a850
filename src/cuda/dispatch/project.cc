// Plans and launches a projection. Its grid has one or two blocks for each SM.
#include "cuda/dispatch/project.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/cuda.h"
#include "cuda/dispatch/run.h"
#include "cuda/dispatch/select.h"
#include "cuda/dispatch/tuning.h"

namespace rk::cuda {
namespace {

using P = ProjectParams;

constexpr int kMailboxBytes = 16;

bool is_aligned(const Projection& projection) {
  const auto allows = [&](const View& view) { return alignment_of(view) == 8; };
  return projection.hidden % 8 == 0 && allows(projection.x) && allows(projection.norm.weight) &&
         allows(projection.gate.weight) &&
         std::ranges::all_of(projection.linears,
                             [&](const Linear& linear) { return allows(linear.weight); });
}

// Gives each span of `span_rows` to so many blocks, from the grid's end on.
void split_rows(P& params, int i, int span_rows, int block_rows, int blocks, LaunchConfig& launch) {
  const Projection& projection = params.projection;
  const int most = projection.gate.weight ? P::kGroupRows / 2 : P::kGroupRows;
  const int group_rows =
      narrowed(round_up(ceil_div(block_rows, ceil_div(block_rows, most)), P::kTileRows));
  params.splits[i] = {
      static_cast<uint32_t>(launch.blocks_x),
      FastDivmod::of(blocks),
      span_rows,
      block_rows,
      group_rows,
      i == 0 ? 0 : params.splits[i - 1].first_output + projection.linears[i - 1].outputs};
  params.weight_lines =
      std::max(params.weight_lines, projection.gate.weight ? P::kGroupRows : group_rows);
  launch.blocks_x += projection.linears[i].outputs / span_rows * blocks;
}

// Fills in what does not depend on the epilogue, which needs `inbox_bytes` beside the pipeline and
// `reused_bytes` in its place.
void plan_pipeline(P& params, const tuning::Projection& tuned, int inbox_bytes,
                   int64_t reused_bytes, const DeviceInfo& device, LaunchConfig& launch) {
  const Projection& projection = params.projection;
  const int size = size_of(projection.dtype());
  params.per_batch_row = FastDivmod::of(projection.tokens);
  params.tokens = narrowed(projection.batch * projection.tokens);
  for (int t = 0; t < params.tokens; ++t) {
    const auto [b, s] = params.per_batch_row.divide(t);
    params.x_rows[t] =
        static_cast<const char*>(projection.x.data) + (projection.x.offset(b, s) * size);
  }
  params.settings = settings_of(projection.norm, projection.hidden);
  if (projection.norm) {
    const int segments = narrowed(ceil_div(std::max(projection.hidden, 1), kSegment));
    params.segments = FastDivmod::of(segments);
    params.block_segments = narrowed(ceil_div(params.tokens, params.sum_blocks) * segments);
    const bool wide = projection.hidden > kNarrowWidth;
    params.sums = smem_rows(wide ? segments : kPartials);
    const int64_t elements =
        wide ? int64_t{params.block_segments} * kSegment : int64_t{params.tokens} * kNarrowWidth;
    params.sum_batches = narrowed(
        ceil_div(elements * size, int64_t{P::kWarps} * kWarp * P::kSumFragments * 2 * kVecBytes));
  }

  const int64_t row_bytes = int64_t{projection.hidden} * size;
  const int64_t step_bytes = int64_t{P::kWarps} * P::kLineBytes;  // of one row
  const int64_t group_steps = std::max<int64_t>(ceil_div(row_bytes, step_bytes), 1);
  const auto of_each_row = [&](int64_t bytes) {
    return std::min(round_up(bytes / params.weight_lines / launch.blocks_x, step_bytes), row_bytes);
  };
  params.prefetch_row_bytes = narrowed(of_each_row(tuned.ahead_bytes));
  params.release_column = narrowed((row_bytes - of_each_row(tuning::kProjectReleaseBytes)) / size);

  const RowSplit& split = params.splits[0];
  const int64_t groups = ceil_div(split.block_rows, split.group_rows);
  const View& weight = projection.norm.weight;
  // A warp's totals take the place of its weights.
  params.stage_bytes =
      P::kLineBytes *
      std::max(params.weight_lines,
               narrowed(ceil_div(int64_t{params.tokens} * P::kTotalsPitch * int64_t{sizeof(float)},
                                 P::kLineBytes)));
  params.token_stage_bytes =
      P::kLineBytes *
      (params.tokens + (weight ? narrowed(ceil_div(size_of(weight.dtype), size)) : 0));
  const int64_t weights_stage = int64_t{P::kWarps} * params.stage_bytes;
  const int64_t tokens_stage = int64_t{P::kWarps} * params.token_stage_bytes;
  const int64_t sums_bytes = int64_t{sizeof(float)} * params.tokens * params.sums.pitch;
  const auto stages_in = [&](int64_t bytes, bool resident) {
    bytes -= sums_bytes + kMailboxBytes + inbox_bytes + (resident ? group_steps * tokens_stage : 0);
    return bytes / (weights_stage + (resident ? 0 : tokens_stage));
  };
  // Half an SM leaves room for another block, of this kernel or the next.
  const int64_t whole = device.smem_per_block;
  const int64_t half = device.hopper_code ? (device.smem_per_sm / 2) - kReservedSmem : whole;
  const bool may_take_whole =
      projection.norm && tuned.keeps_norm && launch.blocks_x <= device.multiprocessors;
  params.resident = groups > 1 && stages_in(may_take_whole ? whole : half, true) >= 2;
  const int64_t budget = stages_in(half, params.resident) >= tuned.least_stages ? half : whole;
  params.stages = narrowed(std::min(
      {stages_in(budget, params.resident), group_steps * groups, int64_t{P::kMostStages}}));
  params.token_stages = params.resident ? narrowed(group_steps) : params.stages;
  params.tokens_start = narrowed(params.stages * weights_stage);
  if (params.stages < 1)
    fail(RK_UNSUPPORTED, "a hidden size of ", projection.hidden,
         " is too large for this GPU's shared memory");
  const int64_t ring_bytes =
      round_up(std::max(params.tokens_start + (params.token_stages * tokens_stage), reused_bytes),
               kVecBytes);
  params.sums.start = narrowed(ring_bytes / int64_t{sizeof(float)});
  params.mailboxes = narrowed(ring_bytes + sums_bytes);
  params.inbox = params.mailboxes + kMailboxBytes;
  launch.threads = P::kWarps * kWarp;
  launch.smem_bytes = params.inbox + inbox_bytes;
}

void plan_alone(ProjectPlan& plan, const DeviceInfo& device) {
  const Projection& projection = plan.params.projection;
  int64_t outputs = 0;
  for (int i = 0; i < projection.linear_count; ++i) outputs += projection.linears[i].outputs;
  const tuning::Projection& tuned = projection.norm ? tuning::kWithNorm : tuning::kWithoutNorm;
  const int block_rows = narrowed(round_up(
      ceil_div(outputs, int64_t{device.multiprocessors} * tuned.blocks_per_sm), P::kHalfRows));
  for (int i = 0; i < projection.linear_count; ++i) {
    const int rows = std::max(projection.linears[i].outputs, 1);
    split_rows(plan.params, i, rows, block_rows, narrowed(ceil_div(rows, block_rows)), plan.launch);
  }
  plan_pipeline(plan.params, tuned, 0, 0, device, plan.launch);
}

void plan_clusters(ProjectPlan& plan, const Problem& pass, const LaunchConfig& epilogue,
                   const DeviceInfo& device) {
  const int cluster = plan.launch.cluster_blocks = epilogue.cluster_blocks;
  const int widest = std::ranges::max(pass.operands(), {}, &Operand::width).width;
  for (int i = 0; i < pass.pass().operand_count; ++i) {
    const int width = pass.operands()[i].width;
    split_rows(plan.params, i, width, narrowed(ceil_div(width, cluster)), cluster, plan.launch);
  }
  const int64_t inbox = ceil_div(pass.tokens(), cluster) * widest * int64_t{sizeof(float)};
  const int hidden = plan.params.projection.hidden;
  if (hidden > kNarrowWidth && pass.tokens() * hidden >= tuning::kSharedSumElements)
    plan.params.sum_blocks = cluster;
  plan_pipeline(plan.params, tuning::kWithAppend, narrowed(inbox), epilogue.smem_bytes, device,
                plan.launch);
  // As in any append, the next kernel must not start before the cache is written.
  plan.params.release_column = INT32_MAX;
}

}  // namespace

std::optional<ProjectPlan> force(const Variant& variant, const Projection& projection,
                                 const Problem* pass, const DeviceInfo& device) {
  if (variant.kernel != (pass != nullptr ? Kernel::kProjectAppend : Kernel::kProject) ||
      (variant.vec > 1 && !is_aligned(projection)) || (pass != nullptr && !device.hopper_code)) {
    return std::nullopt;
  }
  const View& weight = projection.norm.weight;
  if ((settings_of(projection.norm, 1).options & ~variant.options) != 0 ||
      (weight && variant.weight == Storage::kSame && weight.dtype != projection.dtype()))
    return std::nullopt;
  ProjectPlan plan = {&compiled(variant, projection.dtype()),
                      {.blocks_x = 0, .overlaps = true},
                      {.projection = projection}};
  if (pass == nullptr) {
    plan_alone(plan, device);
    return plan;
  }
  plan.pass = force(variant, *pass, device);
  if (!plan.pass) return std::nullopt;
  plan_clusters(plan, *pass, plan.pass->launch, device);
  return plan;
}

std::optional<ProjectPlan> select(const Projection& projection, const Problem* pass,
                                  const DeviceInfo& device) {
  for (const Variant& variant : variants_of(projection.dtype())) {
    if (std::optional<ProjectPlan> plan = force(variant, projection, pass, device)) return plan;
  }
  return std::nullopt;
}

void run(const ProjectPlan& plan, const Problem* pass, int device, const rk_context& context) {
  const void* code = code_of(plan.variant, plan.params.projection.dtype());
  if (!plan.pass) return launch(code, plan.launch, &plan.params, device, context);
  const ProjectAppendParams params = {plan.params,
                                      qkv_params(*pass, *plan.pass, error_flag(context, device))};
  launch(code, plan.launch, &params, device, context);
}

void project(const Projection& projection, int device, const rk_context& context) {
  if (const auto plan = select(projection, nullptr, device_info(device)))
    return run(*plan, nullptr, device, context);
  fail(RK_INTERNAL_ERROR, "no kernel takes this projection");
}

bool project_append(const Projection& projection, const Pass& pass, int device,
                    const rk_context& context) {
  const Problem problem(pass);
  const std::optional<ProjectPlan> plan = select(projection, &problem, device_info(device));
  if (plan) run(*plan, &problem, device, context);
  return plan.has_value();
}

}  // namespace rk::cuda
