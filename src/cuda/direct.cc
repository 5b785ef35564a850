#include "cuda/direct.h"

#include <algorithm>

#include "cuda/deal.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

// Of Mode::kExtra's options, these are not compiled with staged sums.
bool reorders(const Pass& pass) {
  return std::ranges::any_of(operands_of(pass), [&](const Operand& operand) {
    return regroups(pass, operand) || operand.norm.stage == NormStage::kAfterRotation;
  });
}

bool needs_extra(const Pass& pass) {
  return pass.positions.axes > 1 || pass.rotation.scale != 1 || reorders(pass);
}

bool suits(const Plan& plan) {
  const Pass& pass = plan.pass;
  const auto suits_operand = [&](const Operand& operand, const Layout& layout) {
    const Norm& norm = operand.norm;
    // In place, channels may move only between the lanes of one warp.
    const bool in_step = kWarp % layout.items.value == 0 || operand.in.data != operand.out.data;
    return (!regroups(pass, operand) || (in_step && norm.stage != NormStage::kAfterRotation)) &&
           (norm.weight.batch | norm.weight.token) == 0 &&
           (operand.out.dtype == pass.dtype() || operand.to_cache);
  };
  for (int i = 0; i < pass.operand_count; ++i) {
    if (!suits_operand(pass.operands[i], plan.layouts[i])) return false;
  }
  return has_direct_tables(pass) && !pass.extras.residual && !pass.extras.inverse_rms &&
         !(needs_full_width(pass) && needs_extra(pass));
}

// The kernel is compiled for weights of T, and in its plain mode of float32, if they agree among
// operands.
bool choose_weights(const Pass& pass, Variant& variant) {
  bool norms = false;
  for (const Operand& operand : operands_of(pass)) {
    const View& weight = operand.norm.weight;
    norms = norms || operand.norm;
    if (!operand.norm || !weight) continue;
    const bool compiled = weight.dtype == pass.dtype() ||
                          (weight.dtype == DType::kFloat32 && variant.mode == Mode::kPlain);
    if (!compiled || !is_aligned(weight, chunk_size(pass)) ||
        (variant.weight != DType::kOther && variant.weight != weight.dtype)) {
      return false;
    }
    variant.weight = weight.dtype;
  }
  if (norms && variant.weight == DType::kOther) variant.weight = pass.dtype();
  return true;
}

bool has_unusual_options(const Plan& plan) {
  return std::ranges::any_of(plan.layouts, [](const Layout& layout) {
    return (layout.settings.options & kNotForOneHead) != 0;
  });
}

bool takes_two(const Plan& plan, bool norms, int device) {
  if (!is_busy(plan, norms, device)) return false;
  // A bare rotation in L2 is faster with one head, once that fills the GPU.
  return norms || plan.ahead < plan.total || !is_busy(plan, true, device);
}

// Chooses the heads of a thread, and for one head the kernel that has all of the plan's options.
void choose_run(const Plan& plan, Variant& variant, int device) {
  // Two heads share their weights, and their sums are staged only if the rows are narrow.
  const auto stands_alone = [](const Operand& operand) {
    return operand.norm.across_heads || operand.width > kNarrowWidth ||
           operand.norm.weight.head != 0;
  };
  const bool norms = variant.weight != DType::kOther;
  if (variant.mode == Mode::kAcross || variant.mode == Mode::kFullWidth) {
    variant.run = 2;
  } else if (!variant.staged || std::ranges::none_of(operands_of(plan.pass), stands_alone)) {
    variant.run = takes_two(plan, norms, device) ? 2 : 1;
  }
  if (variant.run > 1 || variant.staged || !has_unusual_options(plan)) return;
  if (norms && variant.weight != plan.pass.dtype()) {
    variant.run = 2;
  } else {
    variant.mode = Mode::kExtra;
  }
}

Mode choose_mode(const Plan& plan, int device) {
  if (needs_full_width(plan.pass)) return Mode::kFullWidth;
  if (needs_extra(plan.pass)) return Mode::kExtra;
  const auto operands = operands_of(plan.pass);
  const auto spans_heads = [&](const Operand& operand) {
    const View& weight = operand.norm.weight;
    return operand.norm.across_heads && (!weight || weight.dtype == plan.pass.dtype());
  };
  const bool across = std::ranges::any_of(operands, spans_heads) &&
                      std::ranges::all_of(operands, [&](const Operand& operand) {
                        return !operand.norm || spans_heads(operand);
                      });
  return across && is_busy(plan, true, device) ? Mode::kAcross : Mode::kPlain;
}

}  // namespace

bool try_direct(Plan& plan, bool aligned, int device, const rk_context& context) {
  const Pass& pass = plan.pass;
  if (!suits(plan)) return false;
  Variant variant = {.kernel = Kernel::kDirect,
                     .table = pass.rotation.cos.dtype,
                     .mode = choose_mode(plan, device),
                     .piece = chunk_size(pass)};
  if (!choose_weights(pass, variant)) return false;
  const bool norms = variant.weight != DType::kOther;
  variant.staged = norms && (!aligned || !folds_directly(pass) || pass.extras.widened);
  // Wide rows that are only normalised have a faster way to their sums.
  const int widest = only_normalises(pass) ? kMaxHeadThreads / 4 : kMaxRowThreads;
  if (variant.staged && (reorders(pass) || widest_row(plan) > widest)) return false;
  choose_run(plan, variant, device);
  if (!aligned) {
    // Loads in five parts beat short pieces only where a norm's instructions are what counts.
    if (!norms || variant.mode != Mode::kPlain || variant.run == 1) return false;
    variant.mode = Mode::kShifted;
  }
  Geometry geometry = variant.mode == Mode::kAcross
                          ? deal_heads(plan, 2, 1, true)
                          : deal_heads(plan, variant.run, variant.staged ? variant.run : 0);
  if (!variant.staged) spread_evenly(geometry, device);
  return launch_direct(plan, variant, geometry, device, context);
}

bool launch_direct(const Plan& plan, const Variant& variant, const Geometry& geometry, int device,
                   const rk_context& context) {
  const Pass& pass = plan.pass;
  DirectPlan direct = {.second_block = plan.layouts[1].first_block,
                       .third_block = plan.layouts[2].first_block,
                       .tokens = plan.tokens,
                       .total = plan.total,
                       .slab = plan.slab,
                       .ahead = plan.ahead,
                       .lookup = plan.lookup,
                       .faults = plan.faults,
                       .pass = pass};
  Digester digester(plan, variant.piece);
  direct.direct_tokens = digester.tokens();
  for (int i = 0; i < pass.operand_count; ++i) {
    direct.operands[i] = digester.operand(i, variant.mode == Mode::kShifted);
    direct.stagings[i] = {plan.layouts[i].stage, plan.layouts[i].row_threads};
  }
  direct.widened = static_cast<char*>(pass.extras.widened.data);
  direct.widened_steps = digester.steps(pass.extras.widened, 0);
  if (!digester.fits()) return false;
  launch(find_kernel(pass.dtype(), variant), geometry, &direct, device, context);
  return true;
}

}  // namespace rk::cuda
