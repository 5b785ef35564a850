#include "cuda/dispatch/problem.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

namespace rk::cuda {
namespace {

// Calls visit(view) for each tensor that is indexed as operand i's input is, but for that input.
template <typename Visit>
void for_each_view(Backward& call, int i, const Visit& visit) {
  Operand& operand = call.pass.operands[i];
  Extras& extras = call.pass.extras;
  for (View* view : {&operand.norm.weight, &call.upstream[i], &extras.residual, &extras.bias,
                     &extras.sum, &extras.widened, &extras.gate, &call.upstream_sum,
                     &call.gate_gradient, operand.to_cache ? nullptr : &operand.out}) {
    if (view != nullptr && *view) visit(*view);
  }
}

void merge_heads(Backward& call, int i) {
  Operand& operand = call.pass.operands[i];
  if (!operand.norm.across_heads || operand.rotate || operand.to_cache || operand.quantises())
    return;
  bool end_to_end = true;
  const auto check = [&](const View& view) {
    end_to_end = end_to_end && (!view || view.head == view.channel * operand.width);
  };
  check(operand.in);
  check(call.weight_gradient[i]);
  for_each_view(call, i, check);
  if (!end_to_end) return;
  operand.width *= std::exchange(operand.heads, 1);
  operand.norm.across_heads = false;
}

// The gradient of a row norm steps through tokens by one stride.
void batch_as_heads(Backward& call) {
  Operand& operand = call.pass.operands[0];
  if (operand.heads > 1 || operand.rotate || call.pass.batch * operand.width > kMaxTokenElements)
    return;
  const auto move = [](View& view) { view.head = std::exchange(view.batch, 0); };
  move(operand.in);
  move(call.weight_gradient[0]);
  for_each_view(call, 0, move);
  operand.heads = static_cast<int32_t>(std::exchange(call.pass.batch, 1));
  operand.norm.across_heads = false;
}

void clear_idle_strides(View& view, int64_t batch, int64_t tokens, int64_t heads) {
  if (batch == 1) view.batch = 0;
  if (tokens == 1) view.token = 0;
  if (heads == 1) view.head = 0;
}

bool has_32_bit_strides(const View& view) {
  const int64_t bits = std::abs(view.batch) | std::abs(view.token) | std::abs(view.head);
  return !view || bits <= INT32_MAX >> std::countr_zero<unsigned>(size_of(view.dtype));
}

// A table is read in runs of half a vector.
int alignment_of_table(const Pass& pass) {
  const View& cos = pass.rotation.cos;
  const View& sin = pass.rotation.sin;
  if (cos.batch != sin.batch || cos.token != sin.token || pass.rotation.rows > kMaxCount) return 0;
  return 2 * std::min(alignment_of(cos), alignment_of(sin));
}

template <typename Condition>
Options option_if(Option option, const Condition& on) {
  return on ? option : 0U;
}

Settings operand_settings(const Backward& call, int i) {
  const Pass& pass = call.pass;
  const Operand& operand = pass.operands[i];
  const Norm& norm = operand.norm;
  const Rotation& rotation = pass.rotation;
  const Extras& extras = pass.extras;
  Settings settings = settings_of(norm, row_length(operand));
  const auto set = [&](Option option, const auto& on) {
    settings.options |= option_if(option, on);
  };
  set(kToCache, operand.to_cache);
  set(kQuantise, operand.quantises());
  const Slots& slots = pass.slots;
  set(kFixedIndices, ((operand.rotate || slots.used) && pass.positions.fixed_start != 0) ||
                         slots.padding != -1 || slots.tokens < pass.tokens);
  if (operand.rotate) {
    set(kReadInterleaved, rotation.read_interleaved);
    set(kWriteInterleaved, rotation.write_interleaved);
    set(kMovesChannels, regroups(pass, operand));
    set(kInverse, rotation.inverse);
    set(kStepwise, rotation.rounding == Rounding::kStepwise);
    set(kTiesAway, rotation.rounding == Rounding::kFp32TiesAway);
    set(kFullWidthTable, rotation.full_width);
    set(kScaledTable, rotation.scale != 1);
    set(kMultiAxis, pass.positions.axes > 1);
  }
  if (!norm) return settings;

  set(kNormAfterRotation, operand.rotate && norm.stage == NormStage::kAfterRotation);
  set(kWeightPerHead, (norm.weight.head | call.weight_gradient[i].head) != 0 || norm.across_heads);
  set(kWeightPerToken, norm.weight.batch | norm.weight.token);
  set(kResidual, extras.residual || call.upstream_sum);
  set(kSum, extras.sum);
  set(kBias, extras.bias);
  set(kUnroundedSum, extras.residual && !extras.round_sum);
  set(kWideResidual, extras.residual && extras.residual.dtype != pass.dtype());
  set(kGateAfter, extras.gate && !extras.gate_first);
  set(kGateFirst, extras.gate && extras.gate_first);
  set(kWidened, extras.widened);
  set(kInverseRms, extras.inverse_rms);
  set(kConvertedOutput, operand.result_dtype() != pass.dtype());
  return settings;
}

}  // namespace

int alignment_of(const View& view) {
  constexpr int kMost = 8;
  if (!view) return kMost;
  if (view.channel != 1 || !has_32_bit_strides(view)) return 0;
  const int size = size_of(view.dtype);
  const uint64_t bits = reinterpret_cast<uintptr_t>(view.data) |
                        static_cast<uint64_t>((view.batch | view.token | view.head) * size);
  return bits % kVecBytes == 0 ? kMost : (1 << std::countr_zero(bits)) / size;
}

Settings settings_of(const Norm& norm, int length) {
  if (!norm) return {};
  const bool exact = std::has_single_bit(static_cast<unsigned>(length));
  const auto count = static_cast<float>(length);
  return {kNorm | option_if(kWeighted, norm.weight) | option_if(kDivide, norm.divide) |
              option_if(kRoundBeforeWeight, norm.round_before_weight) |
              option_if(kUnitOffset, norm.weight && norm.unit_offset) |
              option_if(kInexactMean, !exact),
          norm.eps, exact ? 1 / count : count};
}

Problem::Problem(const Pass& pass) : call{pass} { analyse(); }

Problem::Problem(const Backward& backward, int first, int count)
    : call(backward), is_gradient(true) {
  call.pass.operand_count = count;
  for (int i = 0; i < count; ++i) {
    Operand& operand = call.pass.operands[i] = backward.pass.operands[first + i];
    call.upstream[i] = backward.upstream[first + i];
    call.weight_gradient[i] = backward.weight_gradient[first + i];
    // Every form of norm has the same gradient.
    operand.norm.divide = operand.norm.round_before_weight = false;
  }
  analyse();
}

void Problem::analyse() {
  Pass& pass = call.pass;
  Rotation& rotation = pass.rotation;
  const bool narrow = tokens() <= kMaxCount && has_32_bit_strides(pass.positions.ids) &&
                      has_32_bit_strides(pass.slots.ids) &&
                      has_32_bit_strides(pass.extras.inverse_rms);
  input_vec = vec = narrow ? full_vec() : 0;
  const auto allow = [](int& most, int alignment) { most = std::min(most, alignment); };

  for (int i = 0; i < pass.operand_count; ++i) {
    Operand& operand = pass.operands[i];
    merge_heads(call, i);
    if (is_gradient && pass.operand_count == 1) batch_as_heads(call);
    const auto align = [&](View& view, int& most) {
      clear_idle_strides(view, pass.batch, pass.tokens, operand.heads);
      allow(most, alignment_of(view));
    };
    align(operand.in, input_vec);
    for_each_view(call, i, [&](View& view) { align(view, vec); });
    if (operand.heads == 1) call.weight_gradient[i].head = 0;
    if (operand.to_cache) allow(vec, alignment_of(operand.out));
    if (!has_32_bit_strides(operand.scale)) vec = 0;
    const int cuts = operand.width | (operand.rotate ? operand.offset | rotation.pairs : 0);
    allow(vec, cuts & -cuts);

    settings[i] = operand_settings(call, i);
    options |= settings[i].options;
    if (operand.rotate) table_dtypes = bit_of(rotation.cos.dtype);
    if (settings[i].has(kWeighted)) weight_dtypes |= bit_of(operand.norm.weight.dtype);
    if (operand.norm && (operand.norm.across_heads || !is_one_segment(pass, operand)))
      heads_are_segments = false;
  }
  if (table_dtypes != 0) {
    if (pass.positions.source != PositionSource::kTableRows || pass.batch == 1)
      rotation.cos.batch = rotation.sin.batch = 0;
    allow(vec, alignment_of_table(pass));
  }
  const Operand& first = pass.operands[0];
  only_normalises = pass.operand_count == 1 && first.norm && !first.norm.across_heads &&
                    !first.rotate && !first.to_cache;
}

}  // namespace rk::cuda
