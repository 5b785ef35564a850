#include "random_problem.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace rk::cuda {
namespace {

// Until it has memory, an address is a buffer's number, from 1, above an offset of so many bits.
constexpr int kOffsetBits = 40;

constexpr int kHeadWidths[] = {128, 128, 128, 128, 64,  8,    72, 80,
                               100, 120, 192, 256, 512, 1152, 6,  35};
constexpr int kRowWidths[] = {128,  40,   136,  256,  330,  576,    1000,   1024,  1032,
                              1152, 4096, 5120, 8200, 9000, 16'384, 20'000, 40'000};

constexpr int kHiddenSizes[] = {8, 72, 576, 896, 1024, 1152, 2880, 4096, 9000};

void place(std::span<char* const> bases, std::initializer_list<View*> views) {
  for (View* view : views) {
    if (!*view || bases.empty()) continue;
    const auto address = reinterpret_cast<uintptr_t>(view->data);
    view->data = bases[(address >> kOffsetBits) - 1] + (address % (uintptr_t{1} << kOffsetBits));
  }
}

float small_integer(size_t, std::mt19937& random) { return static_cast<float>(random() % 7) - 3; }

}  // namespace

RandomProblem::RandomProblem(const Variant& variant, DType dtype, int64_t most_tokens,
                             std::mt19937& random)
    : variant_(variant),
      dtype_(dtype),
      random_(random),
      row_norm_(variant.kernel == Kernel::kRowNorm || variant.kernel == Kernel::kRowNormBackward ||
                (is_generic() && one_in(2))),
      align_(one_in(2) ? 8 : variant.vec) {
  Pass& pass = call_.pass;
  pass.batch = 1 + below(2);
  pass.tokens = 1 + below(most_tokens);
  int width = row_norm_ ? kRowWidths[below(std::size(kRowWidths))]
                        : kHeadWidths[below(std::size(kHeadWidths))];
  if (is_generic()) width += static_cast<int>(below(2));
  if (!row_norm_ && !one_in(8)) draw_rotation(width);
  const bool rotates = pass.rotation.pairs > 0;
  const bool single = row_norm_ || (is_gradient() && !rotates) || pass.rotation.full_width ||
                      pass.rotation.rounding == Rounding::kFp32TiesAway;
  pass.operand_count = single ? 1 : 1 + static_cast<int>(below(is_gradient() ? 2 : 3));
  if (pass.operand_count > 1 && !is_gradient() && one_in(2)) draw_slots();
  for (int i = 0; i < pass.operand_count; ++i) draw_operand(i, width);
  if (pass.operand_count == 1 && pass.operands[0].norm) draw_extras();
  if (is_projection(variant)) draw_projection();
}

int64_t RandomProblem::below(int64_t count) {
  return std::uniform_int_distribution<int64_t>(0, count - 1)(random_);
}

DType RandomProblem::dtype_for(Storage storage) {
  if (storage == Storage::kAny) return kComputeTypes[below(3)];
  return storage == Storage::kSame ? dtype_ : DType::kFloat32;
}

// It ends where its buffer does, so that memcheck sees any access past it.
View RandomProblem::view(DType dtype, int64_t batch, int64_t tokens, int64_t heads, int64_t width,
                         int align) {
  const auto padded = [&](int64_t size) { return round_up(size, align) + (one_in(3) ? align : 0); };
  View view = {
      .channel =
          (is_generic() || (is_projection(variant_) && variant_.vec == 1)) && one_in(4) ? 2 : 1,
      .dtype = dtype};
  if (one_in(4)) {
    view.token = padded(width * view.channel);
    view.head = view.token * tokens;
    view.batch = padded(view.head * heads);
  } else {
    view.head = padded(width * view.channel);
    view.token = padded(view.head * heads);
    view.batch = view.token * tokens;
  }
  const int64_t first = below(2) * align;
  buffers_.push_back({dtype, first + view.offset(batch - 1, tokens - 1, heads - 1) +
                                 ((width - 1) * view.channel) + 1});
  view.data = reinterpret_cast<void*>((buffers_.size() << kOffsetBits) + (first * size_of(dtype)));
  return view;
}

View RandomProblem::like_input(const Operand& operand, DType dtype) {
  return view(dtype, call_.pass.batch, call_.pass.tokens, operand.heads, operand.width, align_);
}

View RandomProblem::indices(int64_t batch, int64_t tokens, int64_t axes,
                            std::vector<int64_t> values) {
  const DType dtype = one_in(2) ? DType::kInt32 : DType::kInt64;
  buffers_.push_back({dtype, batch * tokens * axes, false, std::move(values)});
  return {reinterpret_cast<void*>(buffers_.size() << kOffsetBits),
          tokens,
          tokens > 1 ? 1 : 0,
          batch * tokens,
          0,
          dtype};
}

void RandomProblem::draw_rotation(int width) {
  Pass& pass = call_.pass;
  Rotation& rotation = pass.rotation;
  Positions& positions = pass.positions;
  rotation.pairs = one_in(3) && width >= 4 * align_
                       ? align_ * static_cast<int>(1 + below(width / 2 / align_))
                       : width / 2;
  rotation.read_interleaved = rotation.write_interleaved = draws(kReadInterleaved);
  if (width <= kMaxRegroupedWidth && draws(kMovesChannels))
    rotation.write_interleaved = !rotation.read_interleaved;
  rotation.inverse = draws(kInverse);
  if (draws(kStepwise)) rotation.rounding = Rounding::kStepwise;
  if (!is_gradient() && dtype_ != DType::kFloat32 &&
      rotation.write_interleaved == rotation.read_interleaved) {
    if (draws(kTiesAway)) rotation.rounding = Rounding::kFp32TiesAway;
    rotation.full_width = !rotation.read_interleaved && draws(kFullWidthTable);
  }
  const bool plain = !rotation.full_width && rotation.rounding != Rounding::kFp32TiesAway;
  if (plain && !is_gradient() && draws(kScaledTable)) rotation.scale = 1.25F;

  const auto random_ids = [&](int64_t batch, int64_t tokens, int64_t axes) {
    std::vector<int64_t> ids(std::min<int64_t>(batch * tokens * axes, 1024));
    for (int64_t& id : ids) id = below(rotation.rows + 2) - 1;
    return indices(batch, tokens, axes, std::move(ids));
  };
  rotation.rows = pass.tokens + 9;
  positions.keep_bad = true;
  positions.source = static_cast<PositionSource>(below(3));
  if (plain && rotation.pairs <= kMaxMappedPairs && draws(kMultiAxis)) {
    positions.source = PositionSource::kIds;
    positions.axes = 2 + below(kMaxAxes - 1);
    for (int pair = 0; pair < rotation.pairs; ++pair)
      positions.set_axis(pair, static_cast<int>(below(positions.axes)));
  }
  if (positions.source == PositionSource::kIds)
    positions.ids = random_ids(pass.batch, pass.tokens, positions.axes);
  if (positions.source == PositionSource::kStarts) {
    if (!draws(kFixedIndices)) {
      positions.ids = random_ids(pass.batch, 1, 1);
    } else {
      positions.fixed_start = below(rotation.rows + 2) - 1;
    }
  }

  const int64_t batch = positions.source == PositionSource::kTableRows ? pass.batch : 1;
  rotation.cos = view(dtype_for(variant_.table), batch, rotation.rows, 1,
                      int64_t{rotation.pairs} * (rotation.full_width ? 2 : 1), align_);
  if (batch == 1) rotation.cos.batch = 0;
  rotation.sin = rotation.cos;
  rotation.sin.data = static_cast<char*>(rotation.cos.data) + (int64_t{1} << kOffsetBits);
  buffers_.push_back(buffers_.back());
}

void RandomProblem::draw_slots() {
  Pass& pass = call_.pass;
  Slots& slots = pass.slots;
  slots.used = true;
  slots.dense = one_in(3);
  slots.block_size = 3;
  slots.capacity = round_up(pass.batch * pass.tokens, slots.block_size);
  if (slots.dense) slots.block_size = static_cast<int32_t>(slots.capacity);
  std::vector<int64_t> ids(std::min<int64_t>(slots.capacity, 1024));
  std::iota(ids.begin(), ids.end(), -1);
  std::ranges::shuffle(ids, random_);
  if (draws(kFixedIndices)) slots.padding = below(2) * below(slots.capacity);
  slots.tokens = draws(kFixedIndices) ? 1 + below(pass.tokens) : pass.tokens;
  slots.ids = indices(pass.batch, slots.tokens, 1, std::move(ids));
}

// The dtype of an output that may be quantised, and its scale.
DType RandomProblem::draw_quantisation(Operand& operand) {
  if (!call_.pass.slots.used || !draws(kQuantise)) return dtype_;
  if (operand.to_cache && dtype_ == DType::kFloat32 && one_in(2))
    return one_in(2) ? DType::kFloat16 : DType::kBFloat16;
  if (one_in(3)) {
    operand.fixed_scale = one_in(2) ? 0.3F : 5e-5F;
  } else {
    const int64_t head = below(2);
    operand.scale = {view(DType::kFloat32, 1, 1, 1, operand.heads, 1).data, 0, 0, head};
  }
  return one_in(2) ? DType::kFloat8E4M3FN : DType::kFloat8E5M2;
}

void RandomProblem::draw_operand(int i, int width) {
  Pass& pass = call_.pass;
  Operand& operand = pass.operands[i];
  operand.heads = 1 + static_cast<int>(below(width > 512 ? 3 : 13));
  operand.width = i == 2 && one_in(3) ? 2 * width : width;
  operand.rotate = i < 2 && pass.rotation.pairs > 0;
  if (operand.rotate && one_in(2)) operand.offset = width - (2 * pass.rotation.pairs);
  const bool unaligned = (variant_.options & kUnalignedInput) != 0 && !one_in(4);
  operand.in =
      view(dtype_, pass.batch, pass.tokens, operand.heads, operand.width, unaligned ? 1 : align_);
  operand.to_cache = i > 0 && pass.slots.used;
  const DType stored = draw_quantisation(operand);
  if (operand.to_cache) {
    const Slots& slots = pass.slots;
    operand.out = view(stored, slots.dense ? pass.batch : slots.capacity / slots.block_size,
                       slots.block_size, operand.heads, operand.width, align_);
  } else {
    operand.out = stored == dtype_ && !is_gradient() && !is_projection(variant_) && one_in(2)
                      ? operand.in
                      : like_input(operand, stored);
  }
  const Rotation& rotation = pass.rotation;
  const bool may_norm = (variant_.options & kNorm) != 0 && !rotation.full_width &&
                        rotation.rounding != Rounding::kFp32TiesAway;
  if (may_norm && (row_norm_ || is_gradient() || one_in(4) == (i == 2))) draw_norm(i);
  if (is_gradient()) call_.upstream[i] = like_input(operand, dtype_);
}

void RandomProblem::draw_norm(int i) {
  Operand& operand = call_.pass.operands[i];
  Norm& norm = operand.norm;
  const bool after = operand.rotate && !is_gradient() && draws(kNormAfterRotation);
  norm = {.eps = 1e-5F,
          .stage = after ? NormStage::kAfterRotation : NormStage::kBeforeRotation,
          .divide = draws(kDivide),
          .round_before_weight = draws(kRoundBeforeWeight),
          .across_heads = one_in(4)};
  if (one_in(6)) return;
  norm.unit_offset = draws(kUnitOffset);
  const DType dtype = dtype_for(variant_.weight);
  const bool per_head = draws(kWeightPerHead);
  const bool per_token = row_norm_ && !is_gradient() && draws(kWeightPerToken);
  const auto weight = [&] {
    if (per_token) return like_input(operand, dtype);
    const View whole = view(dtype, 1, 1, per_head ? operand.heads : 1, operand.width, align_);
    return View{whole.data, 0, 0, per_head ? whole.head : 0, whole.channel, dtype};
  };
  norm.weight = weight();
  if (!is_gradient() || one_in(6)) return;
  call_.weight_gradient[i] = weight();
  buffers_.back().is_weight_gradient = true;
}

void RandomProblem::draw_extras() {
  Operand& operand = call_.pass.operands[0];
  Extras& extras = call_.pass.extras;
  const auto draw = [&](Options option, DType dtype) {
    return draws(option) ? like_input(operand, dtype) : View{};
  };
  if (row_norm_ && !operand.norm.across_heads) extras.gate = draw(kGate, dtype_);
  if (extras.gate) {
    extras.gate_first = draws(kGateFirst);
    if (is_gradient()) call_.gate_gradient = like_input(operand, dtype_);
    return;
  }
  if (is_gradient()) {
    if (row_norm_) call_.upstream_sum = draw(kResidual, dtype_);
    return;
  }
  if (operand.norm.stage == NormStage::kBeforeRotation)
    extras.widened = draw(kWidened, DType::kFloat32);
  if (!row_norm_) return;
  if (draws(kConvertedOutput)) operand.out = like_input(operand, dtype_for(Storage::kAny));
  if (draws(kInverseRms)) {
    extras.inverse_rms =
        view(DType::kFloat32, call_.pass.batch, call_.pass.tokens, operand.heads, 1, 1);
    if (operand.norm.across_heads) extras.inverse_rms.head = 0;
  }
  extras.residual = draw(kResidual, dtype_);
  if (!extras.residual) return;
  const bool wide = dtype_ != DType::kFloat32 && draws(kWideResidual);
  if (wide) extras.residual = like_input(operand, DType::kFloat32);
  if (!wide) extras.bias = draw(kBias, dtype_);
  extras.sum = one_in(3) ? extras.residual : draw(kSum, extras.residual.dtype);
  extras.round_sum = !wide && !draws(kUnroundedSum);
}

Linear RandomProblem::draw_linear(int outputs) {
  Linear linear = {view(dtype_, 1, 1, outputs, projection_.hidden, align_), {}, outputs};
  buffers_.back().value = small_integer;
  if (projection_.norm) {
    // Only a sum of one term is exact for any x.
    const size_t period = (linear.weight.channel * projection_.hidden) + 1;
    buffers_.back().value = [=](size_t i, std::mt19937&) { return i % period == 0 ? 2.0F : 0.0F; };
  }
  if (one_in(2)) linear.bias = view(dtype_, 1, 1, 1, outputs, 1);
  return linear;
}

void RandomProblem::draw_projection() {
  const Pass& pass = call_.pass;
  const bool appends = variant_.kernel == Kernel::kProjectAppend;
  int hidden = kHiddenSizes[below(std::ssize(kHiddenSizes) - (appends ? 1 : 0))];
  if (variant_.vec == 1) hidden += static_cast<int>(below(2));
  projection_ = {pass.batch, pass.tokens, hidden,
                 view(dtype_, pass.batch, pass.tokens, 1, hidden, align_)};
  if (one_in(3)) {
    buffers_.back().value = small_integer;
  } else {
    projection_.norm = {.eps = 1e-5F,
                        .stage = NormStage::kBeforeRotation,
                        .divide = draws(kDivide),
                        .round_before_weight = one_in(3)};
    if (!one_in(4)) {
      const View whole = view(dtype_for(variant_.weight), 1, 1, 1, hidden, align_);
      projection_.norm.weight = {whole.data, 0, 0, 0, whole.channel, whole.dtype};
    }
    projection_.norm.unit_offset = projection_.norm.weight && draws(kUnitOffset);
  }
  projection_.linear_count = appends || one_in(3) ? pass.operand_count : 1;
  int outputs = 0;
  for (int i = 0; i < projection_.linear_count; ++i) {
    const Operand& operand = pass.operands[i];
    projection_.linears[i] =
        draw_linear(appends ? operand.heads * operand.width : 1 + static_cast<int>(below(150)));
    outputs += projection_.linears[i].outputs;
  }
  if (appends) return;
  projection_.out = view(dtype_, pass.batch, pass.tokens, 1, outputs, 1);
  if (projection_.linear_count > 1) return;
  if (one_in(2)) projection_.gate = draw_linear(outputs);
  // Its product with the weight's would overflow fp16.
  if (dtype_ == DType::kFloat16 && !projection_.norm) projection_.gate = {};
  projection_.activation = static_cast<Activation>(below(3));
  if (one_in(2))
    projection_.residual =
        one_in(2) ? projection_.out : view(dtype_, pass.batch, pass.tokens, 1, outputs, 1);
}

Projection RandomProblem::projection(std::span<char* const> bases) const {
  Projection projection = projection_;
  place(bases, {&projection.x, &projection.norm.weight, &projection.gate.weight,
                &projection.gate.bias, &projection.residual, &projection.out});
  for (Linear& linear : projection.linears) place(bases, {&linear.weight, &linear.bias});
  return projection;
}

Backward RandomProblem::call(std::span<char* const> bases) const {
  Backward call = call_;
  Pass& pass = call.pass;
  Extras& extras = pass.extras;
  place(bases, {&pass.rotation.cos, &pass.rotation.sin, &pass.positions.ids, &pass.slots.ids,
                &extras.residual, &extras.bias, &extras.sum, &extras.widened, &extras.inverse_rms,
                &extras.gate, &call.upstream_sum, &call.gate_gradient});
  for (int i = 0; i < kMaxOperands; ++i) {
    Operand& operand = pass.operands[i];
    place(bases, {&operand.in, &operand.out, &operand.scale, &operand.norm.weight,
                  &call.upstream[i], &call.weight_gradient[i]});
  }
  return call;
}

Problem RandomProblem::problem(std::span<char* const> bases) const {
  const Backward placed = call(bases);
  return is_gradient() ? Problem(placed, 0, placed.pass.operand_count) : Problem(placed.pass);
}

}  // namespace rk::cuda
