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
  const auto suits_stream = [&](const Stream& stream) {
    const Norm& norm = stream.norm;
    const View& weight = norm.weight;
    return !regroups(pass, stream) && norm.stage != NormStage::kAfterRotation &&
           !norm.across_heads && (!norm || stream.width <= kNarrowWidth) &&
           (weight.batch | weight.token | weight.head) == 0 &&
           (!norm || pass.positions.axes == 1) &&
           (stream.out.dtype == pass.dtype() || stream.to_cache);
  };
  return tables_match(rotation) && rotation.scale == 1 && !needs_full_width(pass) &&
         !extras.residual && !extras.inverse_rms && !extras.widened &&
         std::ranges::all_of(streams_of(pass), suits_stream);
}

// 0 if channels are not adjacent.
int longest_piece(const Pass& pass) {
  int piece = chunk_size(pass) / 2;
  const auto allows = [&](const Stream& stream) {
    return is_aligned(pass, stream, piece) && is_aligned(stream.norm.weight, piece) &&
           is_aligned(pass.rotation.cos, piece) && is_aligned(pass.rotation.sin, piece);
  };
  while (piece > 0 && !std::ranges::all_of(streams_of(pass), allows)) piece /= 2;
  return piece;
}

// Whether threads of so many heads each would be more than half full.
bool fills(const Pass& pass, int thread_heads) {
  int64_t used = 0;
  int64_t taken = 0;
  for (const Stream& stream : streams_of(pass)) {
    used += int64_t{stream.heads} * stream.width;
    taken += ceil_div(stream.heads, thread_heads) * thread_heads * stream.width;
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
      streams_of(pass), [](const Stream& stream) { return static_cast<bool>(stream.norm); });
  const bool doubles = piece > 1 && is_busy(plan, norms, device) && fills(pass, 2 * pieces);
  const Variant variant = {
      .kernel = Kernel::kPieces, .run = doubles ? 2 : 1, .staged = norms, .piece = piece};
  const int thread_heads = variant.run * pieces;
  for (int i = 0; i < pass.stream_count; ++i)
    cut_items(pass, pass.streams[i], piece, plan.layouts[i]);
  if (widest_row(plan) > kMaxHeadThreads) return false;
  return launch_direct(plan, variant, deal_heads(plan, thread_heads, norms ? thread_heads : 0),
                       device, context);
}

}  // namespace rk::cuda
