// Heads that do not start on a chunk, or whose halves do not. Their items are cut from pieces: as
// many channels as alignment allows in one access, down to one. Neighbouring threads hold
// neighbouring pieces, so stores fill whole sectors however short the pieces are, and a thread
// fills its chunks with the same piece of several heads of one token.
#pragma once

#include "cuda/plan.h"

namespace rk::cuda {

// Launches the piece kernel, on a DirectPlan that counts pieces, if it suits the plan.
bool try_pieces(Plan plan, int device, const rk_context& context);

}  // namespace rk::cuda
