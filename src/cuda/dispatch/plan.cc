#include "cuda/dispatch/plan.h"

#include <algorithm>
#include <bit>

#include "cuda/dispatch/tuning.h"

namespace rk::cuda {
namespace {

constexpr int kMaxGridY = 65535;
constexpr int kLeastClusterBlocks = 2;  // st.async is invalid in a cluster of one
constexpr int kMostClusterBlocks = 8;

// An output that starts at its input is its input, and then plain channels are already in place.
int channels_read(const Pass& pass, const Operand& operand) {
  const bool all =
      operand.norm || !operand.rotate || operand.to_cache || operand.in.data != operand.out.data;
  return all ? operand.width : 2 * pass.rotation.pairs;
}

// The threads of a block that holds whole teams of so many.
int64_t block_threads(int64_t team) {
  for (int64_t threads = tuning::kBlockThreads; threads < tuning::kMostPackedThreads;
       threads += kWarp) {
    if (threads % team * 8 <= threads && threads >= team) return threads;
  }
  return round_up(std::max<int64_t>(tuning::kMostPackedThreads / team, 1) * team, kWarp);
}

class Planner {
 public:
  Planner(const Variant& variant, const Problem& problem, const DeviceInfo& device, Plan& plan)
      : variant_(variant), problem_(problem), pass_(problem.pass()), device_(device), plan_(plan) {}

  bool plan() {
    plan_.variant = &variant_;
    plan_.tokens.releases = !pass_.slots.used;
    switch (variant_.kernel) {
      case Kernel::kQkv:
      case Kernel::kQkvBackward:
        return plan_qkv();
      case Kernel::kRowNorm:
      case Kernel::kRowNormBackward:
        return plan_rows();
      case Kernel::kGeneric:
      case Kernel::kGenericBackward:
        plan_generic();
        return true;
      case Kernel::kProjectAppend:
        return plan_epilogue();
      default:
        return false;
    }
  }

 private:
  int sums() const { return problem_.is_gradient ? 2 : 1; }

  void need_smem(int64_t bytes) {
    plan_.launch.smem_bytes = std::max(plan_.launch.smem_bytes, bytes);
  }

  // Whether the block fits. Sets the token range but for its tile.
  bool set_block(int64_t threads) {
    if (threads > variant_.max_threads) return false;
    plan_.launch.threads = narrowed(threads);
    int64_t bytes = 0;
    for (const Operand& operand : problem_.operands())
      bytes += int64_t{operand.heads} * channels_read(pass_, operand) * problem_.element_bytes();
    if ((problem_.options & (kResidual | kGate)) != 0) bytes *= 2;
    TokenRange& tokens = plan_.tokens;
    tokens.per_batch_row = FastDivmod::of(pass_.tokens);
    tokens.total = problem_.tokens();
    if (tokens.total * bytes > tuning::kLargeBytes)
      tokens.ahead = ceil_div(tuning::kAheadBytes, bytes);
    plan_.launch.overlaps = tokens.total * bytes > tuning::kOverlapBytes;
    return true;
  }

  // The blocks of a gradient that the device holds at once.
  int64_t wave_blocks() const {
    const int64_t by_smem = device_.smem_per_sm / (plan_.launch.smem_bytes + kReservedSmem);
    return device_.multiprocessors *
           std::clamp<int64_t>(by_smem, 1, variant_.max_threads / plan_.launch.threads);
  }

  // At most `limit` tokens at once, and no more than make all turns of the loop equally full.
  int64_t even_tile(int64_t limit) const {
    return ceil_div(problem_.tokens(), ceil_div(problem_.tokens(), std::max<int64_t>(limit, 1)));
  }

  // With no `blocks` to add them up, each of the tile's heads writes its own partial gradients.
  void set_partials(int i, int64_t tile, std::optional<int64_t> blocks) {
    const View& result = problem_.call.weight_gradient[i];
    const Operand& operand = pass_.operands[i];
    if (!result) return;
    if (result.head != 0) {
      plan_.partials[i] = {nullptr, narrowed(tile), operand.heads * operand.width, true};
    } else {
      plan_.partials[i] = {nullptr, narrowed(blocks.value_or(tile * operand.heads)), operand.width,
                           !blocks};
    }
  }

  // Lays out SmemReduce's memory for as many of `teams` as fit, and returns how many.
  int plan_smem(int i, int teams) {
    constexpr int kLongRow = 512;
    const Operand& operand = pass_.operands[i];
    const bool across = operand.norm.across_heads;
    const int length = row_length(operand);
    const int segments = narrowed(ceil_div(length, kSegment));
    SmemLayout& smem = plan_.smem[i];
    smem.presummed = length > kNarrowWidth && is_one_segment(pass_, operand) &&
                     variant_.vec == problem_.full_vec();
    smem.segments = FastDivmod::of(segments);
    smem.terms = smem_rows(smem.presummed ? segments : length);
    const bool wide = smem.terms.count > kNarrowWidth;
    smem.last = wide ? smem_rows(segments) : smem.terms;
    smem.pads = smem.terms.count != smem.terms.padded || smem.last.count != smem.last.padded;
    smem.lane_shift = smem.last.count >= kLongRow ? 4 : 2;
    smem.team_rows = sums() * (across ? 1 : thread_heads());
    smem.total_step = across ? 0 : sums();
    smem.term_step = smem.presummed ? 1 : across ? operand.width : sums() * smem.terms.pitch;
    const bool keeps_halves = !across || thread_heads() == 1 || operand.width % kPartials == 0;
    smem.swizzle = !smem.presummed && keeps_halves ? 4 : 0;
    for (;; --teams) {
      smem.rows = teams * smem.team_rows;
      smem.warp_rows = narrowed(round_up(smem.rows, kWarp >> smem.lane_shift));
      smem.last.start = wide ? smem.rows * smem.terms.pitch : 0;
      smem.totals = smem.last.start + (smem.warp_rows * smem.last.pitch);
      const int64_t bytes = int64_t{sizeof(float)} * (smem.totals + (2 * smem.warp_rows));
      if (bytes > kDefaultSmem && teams > 1) continue;
      need_smem(bytes);
      return teams;
    }
  }

  int thread_heads() const { return variant_.fragments * problem_.full_vec() / variant_.vec; }

  // The threads that must be in one block together.
  int64_t team_threads(int i) const {
    const HeadLayout& layout = plan_.layouts[i];
    if (variant_.reduce == Reduce::kShuffle || !problem_.settings[i].has(kNorm | kMovesChannels))
      return 1;
    return int64_t{layout.fragments.value} *
           (pass_.operands[i].norm.across_heads ? layout.groups.value : 1);
  }

  bool plan_qkv() {
    const int count = pass_.operand_count;
    int64_t widest = 1;
    for (int i = 0; i < count; ++i) {
      const Operand& operand = pass_.operands[i];
      plan_.layouts[i] = layout_of(pass_, operand, variant_.vec, thread_heads());
      widest = std::max(widest, team_threads(i));
      // With no barrier, channels can move in place only between the lanes of one warp.
      if (variant_.reduce == Reduce::kShuffle && problem_.settings[i].has(kMovesChannels) &&
          operand.in.data == operand.out.data && kWarp % plan_.layouts[i].fragments.value != 0) {
        return false;
      }
    }
    if (!set_block(block_threads(widest))) return false;

    double token_blocks = 0;
    for (int i = 0; i < count; ++i) {
      HeadLayout& layout = plan_.layouts[i];
      const int team = narrowed(team_threads(i));
      int teams = plan_.launch.threads / team;
      if (variant_.reduce == Reduce::kSmem && problem_.settings[i].has(kNorm)) {
        plan_.smem[i].team_threads = FastDivmod::of(team);
        teams = plan_smem(i, teams);
      }
      layout.threads = teams * team;
      token_blocks += 1.0 * layout.groups.value * layout.fragments.value / layout.threads;
      if (const View& result = problem_.call.weight_gradient[i]; result && result.head == 0)
        need_smem(int64_t{sizeof(float)} * layout.threads / layout.fragments.value *
                  pass_.operands[i].width);
    }
    if (plan_.launch.smem_bytes > device_.smem_per_block) return false;

    TokenRange& tokens = plan_.tokens;
    if (problem_.is_gradient) {
      // Each operand's last block may be part full.
      tokens.tile = even_tile(
          static_cast<int64_t>(static_cast<double>(wave_blocks() - count) / token_blocks));
    } else {
      // Whole multiples of 32 tokens fill the last block of each operand.
      const int64_t tiles =
          std::min<int64_t>(ceil_div(tokens.total, tuning::kTileTokens), kMaxGridY);
      tokens.tile = tiles == 1 ? tokens.total : round_up(ceil_div(tokens.total, tiles), kWarp);
      plan_.launch.blocks_y = narrowed(ceil_div(tokens.total, tokens.tile));
    }
    int64_t blocks = 0;
    for (int i = 0; i < count; ++i) {
      HeadLayout& layout = plan_.layouts[i];
      const int64_t threads = int64_t{tokens.tile} * layout.groups.value * layout.fragments.value;
      if (threads > kMaxCount / count) return false;
      layout.first_block = blocks;
      blocks += ceil_div(threads, layout.threads);
      set_partials(i, tokens.tile, blocks - layout.first_block);
    }
    plan_.launch.blocks_x = narrowed(blocks);
    return true;
  }

  // The pass as a projection's last step: a cluster takes one head, and its blocks share the
  // tokens.
  bool plan_epilogue() {
    set_block(int64_t{ProjectParams::kWarps} * kWarp);
    int64_t heads = 0;
    for (const Operand& operand : problem_.operands()) heads += operand.heads;
    const int64_t most = std::clamp(problem_.operands()[0].width / ProjectParams::kGroupRows,
                                    kLeastClusterBlocks, kMostClusterBlocks);
    const int64_t per_sm = problem_.tokens() > tuning::kFewAppendedTokens ? 2 : 1;
    const auto blocks = static_cast<uint32_t>(
        std::clamp<int64_t>(device_.multiprocessors * per_sm / heads, kLeastClusterBlocks, most));
    plan_.launch.cluster_blocks = narrowed(std::bit_floor(blocks));
    for (int i = 0; i < pass_.operand_count; ++i) {
      if (pass_.operands[i].norm.across_heads) return false;
      plan_.layouts[i] = layout_of(pass_, pass_.operands[i], variant_.vec, 1);
      const FastDivmod& team = plan_.smem[i].team_threads = plan_.layouts[i].fragments;
      const int teams = narrowed(ceil_div(problem_.tokens(), plan_.launch.cluster_blocks));
      if (int64_t{teams} * team.value > plan_.launch.threads) return false;
      if (variant_.reduce == Reduce::kSmem && problem_.settings[i].has(kNorm) &&
          plan_smem(i, teams) < teams)
        return false;
    }
    return true;
  }

  bool plan_rows() {
    const Operand& operand = pass_.operands[0];
    const bool wide = variant_.reduce == Reduce::kBlock;
    const int lanes = kPartials / variant_.vec;
    const int held = lanes * variant_.fragments * 2 * problem_.full_vec();
    if (problem_.is_gradient && pass_.batch > 1) return false;
    if (wide != (operand.width > kNarrowWidth) || (!wide && operand.width > held) ||
        problem_.tokens() * operand.heads > kMaxCount) {
      return false;
    }
    // Each of up to kPartials threads writes one of the zeros that pad a wide row's sums.
    const int64_t threads =
        wide ? std::max<int64_t>(
                   round_up(ceil_div(segment_threads(problem_), variant_.fragments), kWarp),
                   kPartials)
             : int64_t{tuning::kBlockThreads};
    if (!set_block(threads)) return false;
    const int64_t teams = wide ? 1 : threads / lanes;
    // BlockReduce's sums, twice over in a gradient.
    if (wide)
      need_smem(int64_t{sizeof(float)} * sums() * sums() *
                round_up(ceil_div(operand.width, kSegment), kPartials));

    plan_.tokens.starts_early = problem_.tokens() * operand.heads <= tuning::kEarlyRows;
    plan_.launch.overlaps |= plan_.tokens.starts_early;
    plan_.tokens.tile = plan_.tokens.total;
    if (problem_.is_gradient) {
      const int tensors = (problem_.options & (kResidual | kGate)) != 0 ? 3 : 2;
      const int64_t stage = threads * tensors * variant_.fragments * 2 * kVecBytes;
      plan_.stages_start = narrowed(plan_.launch.smem_bytes);
      // Narrow gated rows gain more from further blocks on the SM than from a second stage.
      const bool ahead = wide || (problem_.options & kGate) == 0;
      plan_.stages = ahead && plan_.stages_start + (2 * stage) <= device_.smem_per_block ? 2 : 1;
      need_smem(plan_.stages_start + (plan_.stages * stage));
      if (plan_.launch.smem_bytes > device_.smem_per_block) return false;
      plan_.tokens.tile = even_tile(wave_blocks() * teams / operand.heads);
    }
    plan_.rows = plan_.tokens.tile * operand.heads;
    plan_.launch.blocks_x = narrowed(ceil_div(plan_.rows, teams));
    set_partials(0, plan_.tokens.tile,
                 wide ? std::nullopt : std::optional<int64_t>(plan_.launch.blocks_x));
    return true;
  }

  void plan_generic() {
    constexpr int kColumnsPerThread = 8;
    int64_t threads = kWarp;
    int64_t token_rows = 1;
    for (int i = 0; i < pass_.operand_count; ++i) {
      const Operand& operand = pass_.operands[i];
      const int row_heads = operand.norm && !operand.norm.across_heads ? 1 : operand.heads;
      const HeadLayout& layout = plan_.layouts[i] = layout_of(pass_, operand, 1, row_heads);
      token_rows = std::max<int64_t>(token_rows, layout.groups.value);
      // One warp sums a narrow row, and more would only wait for it.
      if (!operand.norm || row_length(operand) > kNarrowWidth)
        threads = std::max(threads, int64_t{row_heads} * operand.width / kColumnsPerThread);
      if (regroups(pass_, operand)) threads = std::max<int64_t>(threads, layout.fragments.value);
    }
    plan_.launch = {
        .blocks_y = pass_.operand_count,
        .threads = narrowed(std::min<int64_t>(round_up(threads, kWarp), variant_.max_threads)),
        .smem_bytes = int64_t{sizeof(float)} * sums() * kPartials};
    int64_t rows = problem_.tokens() * token_rows;
    if (problem_.is_gradient) {
      plan_.tokens.tile = even_tile(wave_blocks() / token_rows);
      rows = plan_.tokens.tile * token_rows;
      for (int i = 0; i < pass_.operand_count; ++i)
        set_partials(i, plan_.tokens.tile, std::nullopt);
    }
    plan_.launch.blocks_x = narrowed(std::min(rows, kMaxCount));
  }

  const Variant& variant_;
  const Problem& problem_;
  const Pass& pass_;
  const DeviceInfo& device_;
  Plan& plan_;
};

}  // namespace

SmemRows smem_rows(int count) {
  const int padded =
      std::max(kPartials, narrowed(round_up(count, count > kNarrowWidth ? kSegment : 4)));
  // An odd multiple of 16 puts the float4s that two rows are read by in different banks.
  return {.pitch = narrowed(round_up(padded, 16)) | 16, .count = count, .padded = padded};
}

HeadLayout layout_of(const Pass& pass, const Operand& operand, int vec, int group) {
  HeadLayout layout = {.groups = FastDivmod::of(ceil_div(operand.heads, group)),
                       .heads = operand.heads,
                       .vectors = operand.width / vec};
  if (operand.rotate) {
    layout.rotated_fragments = pass.rotation.pairs / vec;
    layout.leading_vectors = operand.offset / vec;
  }
  layout.plain_fragments =
      (((channels_read(pass, operand) / vec) + 1) / 2) - layout.rotated_fragments;
  layout.fragments = FastDivmod::of(layout.rotated_fragments + layout.plain_fragments);
  return layout;
}

std::optional<Plan> plan_for(const Variant& variant, const Problem& problem,
                             const DeviceInfo& device) {
  std::optional<Plan> plan(std::in_place);
  if (!Planner(variant, problem, device, *plan).plan()) plan.reset();
  return plan;
}

}  // namespace rk::cuda
