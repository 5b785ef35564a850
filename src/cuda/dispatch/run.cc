#include "cuda/dispatch/run.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/cuda.h"
#include "cuda/dispatch/select.h"
#include "cuda/dispatch/tuning.h"

namespace rk::cuda {
namespace {

// A Problem with a `vec` above 0 has strides that fit.
Tensor32 narrowed(const View& view) {
  const auto bytes = [&](int64_t stride) {
    return static_cast<int32_t>(stride * size_of(view.dtype));
  };
  return {static_cast<char*>(view.data),
          {bytes(view.batch), bytes(view.token), bytes(view.head)},
          view.dtype};
}

IndexParams index_params(const Pass& pass) {
  const Positions& positions = pass.positions;
  const auto clipped = [](int64_t count) {
    return static_cast<uint32_t>(std::clamp<int64_t>(count, 0, INT32_MAX));
  };
  // No limit admits what does not fit.
  const auto as_id = [](int64_t id) {
    return std::in_range<uint32_t>(id) ? static_cast<uint32_t>(id) : UINT32_MAX;
  };
  const auto words = [](const View& ids) { return ids ? size_of(ids.dtype) / 4 : 0; };
  const bool own_rows = positions.source == PositionSource::kTableRows;
  const bool starts = positions.source == PositionSource::kStarts;
  // Otherwise every token takes locate()'s long way.
  const bool simple = positions.source != PositionSource::kPacked &&
                      (!starts || positions.batch_step <= pass.tokens);
  const int64_t rows = own_rows ? INT32_MAX : pass.rotation.rows;
  const Tensor32 ids = narrowed(positions.ids);
  const Tensor32 slots = narrowed(pass.slots.ids);
  return {
      .positions = ids.data,
      .slots = slots.data,
      .position_strides = ids.strides,
      .slot_strides = slots.strides,
      .id_limit =
          simple ? clipped(starts && positions.run != 0 ? rows - positions.run + 1 : rows) : 0,
      .row_limit = clipped(rows),
      .slot_limit = clipped(pass.slots.used ? pass.slots.capacity : INT32_MAX),
      .batch_step = starts ? clipped(positions.batch_step) : 0,
      .token_step = own_rows || starts ? 1U : 0U,
      .position_words = words(positions.ids),
      .slot_words = words(pass.slots.ids),
      .axes = positions.axes,
      .block_size = pass.slots.used && !pass.slots.dense ? FastDivmod::of(pass.slots.block_size)
                                                         : FastDivmod::of(INT32_MAX),
      .dense = pass.slots.dense,
      .padding_slot = as_id(pass.slots.padding),
      .slot_tokens = static_cast<int32_t>(clipped(pass.slots.tokens)),
      .fixed_id = as_id(positions.fixed_start),
  };
}

RowNormParams row_norm_params(const Problem& problem, const Plan& plan) {
  const Operand& operand = problem.operands()[0];
  const Extras& extras = problem.pass().extras;
  const View& residual = problem.is_gradient ? problem.call.upstream_sum : extras.residual;
  return {
      .tokens = plan.tokens,
      .heads = FastDivmod::of(operand.heads),
      .rows = plan.rows,
      .width = operand.width,
      .segments = static_cast<int32_t>(ceil_div(operand.width, kSegment)),
      .settings = problem.settings[0],
      .in = narrowed(operand.in),
      .out = narrowed(operand.out),
      .weight = narrowed(operand.norm.weight),
      .side = narrowed(extras.gate ? extras.gate : residual),
      .sum = narrowed(extras.sum),
      .bias = narrowed(extras.bias),
      .widened = narrowed(extras.widened),
      .inverse_rms = narrowed(extras.inverse_rms),
  };
}

GenericParams generic_params(const Problem& problem, const Plan& plan, ErrorFlag* error) {
  GenericParams params = {.error = error, .pass = problem.pass(), .releases = plan.tokens.releases};
  for (int i = 0; i < params.pass.operand_count; ++i) {
    const HeadLayout& layout = plan.layouts[i];
    params.operands[i] = {layout, problem.settings[i], FastDivmod::of(layout.vectors),
                          layout.groups.divide(layout.heads).quotient};
  }
  return params;
}

// Rounded up, which keeps the next matrix aligned.
size_t floats_of(const Partials& partials) {
  return round_up(int64_t{partials.rows} * partials.columns, 4);
}

void sum_partials(const WeightGradParams& params, int count, int device,
                  const rk_context& context) {
  using Params = WeightGradParams;
  int columns = 0;
  for (const Params::Matrix& matrix : params.matrices)
    columns = std::max(columns, matrix.partials.columns);
  if (columns == 0) return;
  const bool wide = count * ceil_div(columns, Params::kColumns) > tuning::kWeightGradBlocks;
  const LaunchConfig config = {
      static_cast<int>(ceil_div(columns, wide ? Params::kWideColumns : Params::kColumns)), count,
      Params::kThreads, sizeof(float) * Params::kThreads};
  launch(weight_grad_kernel(wide), config, &params, device, context);
}

// Operands that rotate share a launch. The others each have their own.
template <typename Visit>
void for_each_launch(const Backward& backward, int device, const Visit& visit) {
  const int operands = backward.pass.operand_count;
  const int count = backward.pass.operands[0].rotate ? operands : 1;
  for (int first = 0; first < operands; first += count) {
    const Problem problem(backward, first, count);
    visit(problem, select(problem, device_info(device)));
  }
}

template <size_t... kKernels>
constexpr auto code_table(std::index_sequence<kKernels...>) {
  return std::array{std::array{kernel_code<static_cast<Kernel>(kKernels), DType::kFloat32>,
                               kernel_code<static_cast<Kernel>(kKernels), DType::kFloat16>,
                               kernel_code<static_cast<Kernel>(kKernels), DType::kBFloat16>}...};
}

}  // namespace

const void* code_of(const Variant* variant, DType dtype) {
  static constexpr auto kCodes =
      code_table(std::make_index_sequence<static_cast<size_t>(Kernel::kCount)>());
  return kCodes[static_cast<size_t>(variant->kernel)][static_cast<size_t>(dtype)](
      variant - variants_of(dtype).data());
}

QkvParams qkv_params(const Problem& problem, const Plan& plan, ErrorFlag* error) {
  const Pass& pass = problem.pass();
  const auto address = [](const View& view) { return reinterpret_cast<intptr_t>(view.data); };
  QkvParams params = {
      .second_block = plan.layouts[1].first_block,
      .third_block = plan.layouts[2].first_block,
      .tokens = plan.tokens,
      .index = index_params(pass),
      .table = {narrowed(pass.rotation.cos),
                address(pass.rotation.sin) - address(pass.rotation.cos)},
      .widened = narrowed(pass.extras.widened),
      .error = error,
      .pass = pass,
  };
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    QkvOperand& to = params.operands[i];
    to.layout = plan.layouts[i];
    to.settings = problem.settings[i];
    to.in = narrowed(operand.in);
    to.out = narrowed(operand.out);
    if (operand.norm.weight) to.weight = narrowed(operand.norm.weight);
    if (operand.scale) to.scale = narrowed(operand.scale);
    to.fixed_scale = operand.fixed_scale;
    params.smem[i] = plan.smem[i];
  }
  return params;
}

size_t workspace_bytes(const Plan& plan) {
  size_t floats = 0;
  for (const Partials& partials : plan.partials) floats += floats_of(partials);
  return sizeof(float) * floats;
}

void run(const Problem& problem, const Plan& plan, void* workspace, int device,
         const rk_context& context) {
  ErrorFlag* const error = error_flag(context, device);
  const auto launch_with = [&](const auto& params) {
    launch(code_of(plan.variant, problem.pass().dtype()), plan.launch, &params, device, context);
  };
  const Kernel kernel = plan.variant->kernel;
  if (kernel == Kernel::kQkv) return launch_with(qkv_params(problem, plan, error));
  if (kernel == Kernel::kRowNorm) return launch_with(row_norm_params(problem, plan));
  if (kernel == Kernel::kGeneric) return launch_with(generic_params(problem, plan, error));

  const Backward& call = problem.call;
  WeightGradParams weights;
  std::array<Partials, kMaxOperands> partials = {};
  auto* next = static_cast<float*>(workspace);
  for (int i = 0; i < call.pass.operand_count; ++i) {
    if (!call.weight_gradient[i]) continue;
    partials[i] = plan.partials[i];
    partials[i].data = std::exchange(next, next + floats_of(plan.partials[i]));
    weights.matrices[i] = {partials[i], FastDivmod::of(call.pass.operands[i].width),
                           call.weight_gradient[i]};
  }
  const View* const upstream = call.upstream;
  if (kernel == Kernel::kQkvBackward) {
    launch_with(
        QkvBackwardParams{{narrowed(upstream[0]), narrowed(upstream[1]), narrowed(upstream[2])},
                          {partials[0], partials[1], partials[2]},
                          qkv_params(problem, plan, error)});
  } else if (kernel == Kernel::kRowNormBackward) {
    launch_with(RowNormBackwardParams{row_norm_params(problem, plan), narrowed(upstream[0]),
                                      narrowed(call.gate_gradient), partials[0], plan.stages,
                                      plan.stages_start});
  } else {
    launch_with(GenericBackwardParams{{upstream[0], upstream[1], upstream[2]},
                                      call.upstream_sum,
                                      call.gate_gradient,
                                      {partials[0], partials[1], partials[2]},
                                      plan.tokens.tile,
                                      generic_params(problem, plan, error)});
  }
  sum_partials(weights, call.pass.operand_count, device, context);
}

void run(const Pass& pass, int device, const rk_context& context) {
  const Problem problem(pass);
  run(problem, select(problem, device_info(device)), nullptr, device, context);
}

bool fuses_gradient(const Pass& pass, const Operand& operand, int device) {
  // Otherwise a rotation and then a norm's gradient, each by a fast kernel, beat the generic one.
  Backward alone = {pass};
  alone.pass.operands[0] = operand;
  return select(Problem(alone, 0, 1), device_info(device)).variant->kernel == Kernel::kQkvBackward;
}

size_t workspace_bytes(const Backward& backward, int device) {
  size_t bytes = 0;
  for_each_launch(backward, device, [&](const Problem&, const Plan& plan) {
    bytes = std::max(bytes, workspace_bytes(plan));
  });
  return bytes;
}

void run(const Backward& backward, void* workspace, int device, const rk_context& context) {
  for_each_launch(backward, device, [&](const Problem& problem, const Plan& plan) {
    run(problem, plan, workspace, device, context);
  });
}

void fill_zero(const View& weight_gradient, int heads, int width, int device,
               const rk_context& context) {
  WeightGradParams params;
  params.matrices[0] = {
      {.columns = heads * width}, FastDivmod::of(std::max(width, 1)), weight_gradient};
  sum_partials(params, 1, device, context);
}

}  // namespace rk::cuda
