#include "cuda/pieces.h"

#include <algorithm>

#include "cuda/deal.h"
#include "cuda/direct.h"
#include "cuda/kernels.h"

namespace rk::cuda {
namespace {

bool suits(const Pass& pass) {
  const Rotation& rotation = pass.rotation;
  const Extras& extras = pass.extras;
  const auto suits_operand = [&](const Operand& operand) {
    const Norm& norm = operand.norm;
    const View& weight = norm.weight;
    return !regroups(pass, operand) && norm.stage != NormStage::kAfterRotation &&
           !norm.across_heads && (!norm || operand.width <= kNarrowWidth) &&
           (weight.batch | weight.token | weight.head) == 0 &&
           (!norm || pass.positions.axes == 1) &&
           (operand.out.dtype == pass.dtype() || operand.to_cache);
  };
  return tables_match(rotation) && rotation.scale == 1 && !needs_full_width(pass) &&
         !extras.residual && !extras.inverse_rms && !extras.widened &&
         std::ranges::all_of(operands_of(pass), suits_operand);
}

// 0 if channels are not adjacent.
int longest_piece(const Pass& pass) {
  int piece = chunk_size(pass) / 2;
  const auto allows = [&](const Operand& operand) {
    return is_aligned(pass, operand, piece) && is_aligned(operand.norm.weight, piece) &&
           is_aligned(pass.rotation.cos, piece) && is_aligned(pass.rotation.sin, piece);
  };
  while (piece > 0 && !std::ranges::all_of(operands_of(pass), allows)) piece /= 2;
  return piece;
}

// Whether threads of so many heads each would be more than half full.
bool fills(const Pass& pass, int thread_heads) {
  int64_t used = 0;
  int64_t taken = 0;
  for (const Operand& operand : operands_of(pass)) {
    used += int64_t{operand.heads} * operand.width;
    taken += ceil_div(operand.heads, thread_heads) * thread_heads * operand.width;
  }
  return 2 * used > taken;
}

}  // namespace

bool try_pieces(Plan plan, int device, const rk_context& context) {
  const Pass& pass = plan.pass;
  const int piece = suits(pass) ? longest_piece(pass) : 0;
  if (piece == 0) return false;
  const int pieces = chunk_size(pass) / piece;
  if (!fills(pass, pieces)) return false;
  const bool norms = std::ranges::any_of(
      operands_of(pass), [](const Operand& operand) { return static_cast<bool>(operand.norm); });
  const bool doubles = piece > 1 && is_busy(plan, norms, device) && fills(pass, 2 * pieces);
  const Variant variant = {
      .kernel = Kernel::kPieces, .run = doubles ? 2 : 1, .staged = norms, .piece = piece};
  const int thread_heads = variant.run * pieces;
  for (int i = 0; i < pass.operand_count; ++i)
    cut_items(pass, pass.operands[i], piece, plan.layouts[i]);
  if (widest_row(plan) > kMaxHeadThreads) return false;
  return launch_direct(plan, variant, deal_heads(plan, thread_heads, norms ? thread_heads : 0),
                       device, context);
}

}  // namespace rk::cuda
