#include <algorithm>
#include <numeric>

#include "random_calls.h"

namespace ropekit::testing {
namespace {

// The sizes that the tensors of one rotation share.
struct Layer {
  explicit Layer(Scene& scene)
      : dtype(scene.float_type()),
        batched(scene.maybe()),
        batch(batched ? scene.between(1, 3) : 1),
        tokens(scene.pick({1, 2, 5, 0, 17})),
        pairs(scene.pick({1, 2, 3, 8, 16, 20, 32, 64})),
        width((2 * pairs) + scene.pick({0, 0, 1, 8, 64})),
        q_heads(scene.between(1, 5)),
        kv_heads(scene.between(1, 3)) {}

  Sizes per_token(const Sizes& rest = {}) const {
    Sizes shape = batched ? Sizes{batch, tokens} : Sizes{tokens};
    for (const int64_t size : rest) shape.push_back(size);
    return shape;
  }
  Sizes shape(int64_t heads) const { return per_token({heads, width}); }

  DLDataType dtype;
  bool batched;
  int64_t batch, tokens, pairs, width, q_heads, kv_heads;
  int64_t rows = 24;
  std::vector<uint8_t> axis_map;
};

struct Norm {
  Norm(Scene& scene, int64_t heads, int64_t width, int64_t flag_count)
      : present(scene.maybe()),
        weight_type(scene.float_type()),
        weight_shape(scene.pick({Sizes{width}, Sizes{heads, width}, Sizes{heads * width}})) {
    if (flag_count <= RK_NORM_ACROSS_HEADS) weight_shape = {width};
    norm.weight = present && scene.maybe() ? scene.input(weight_type, weight_shape) : nullptr;
    norm.eps = scene.real(1e-6F);
    norm.flags = scene.option(flag_count);
    if (norm.weight == nullptr && !scene.fault()) norm.flags &= ~RK_NORM_UNIT_OFFSET;
  }

  const rk_norm* get() const { return present ? &norm : nullptr; }

  rk_gradient gradient(Scene& scene, DLDataType dtype, const Sizes& shape) const {
    const bool wanted = norm.weight != nullptr && scene.maybe();
    return {scene.input(dtype, shape), scene.output(dtype, shape),
            wanted ? scene.output(weight_type, weight_shape) : nullptr};
  }

  bool present;
  DLDataType weight_type;
  Sizes weight_shape;
  rk_norm norm{};
};

constexpr int64_t kHeadFlags = 32;
constexpr int64_t kRowFlags = 8;

rk_positions make_positions(Scene& scene, Layer& layer) {
  rk_positions positions{};
  const int64_t kind = scene.between(0, 4);
  if (kind == 0 || scene.fault()) {
    positions.ids = scene.indices(layer.per_token(), layer.rows, scene.between(0, 9));
  }
  if (kind == 1 || scene.fault()) {
    positions.starts = scene.indices({scene.maybe() ? layer.batch : 1}, 7, scene.between(0, 6));
  }
  if ((kind == 2 && !layer.batched) || scene.fault()) {
    const int64_t sequences = scene.maybe() ? 1 : std::max<int64_t>(layer.tokens, 1);
    positions.cu_seqlens = scene.indices({sequences + 1}, layer.rows, 0, layer.tokens / sequences);
    if (scene.maybe()) positions.starts = scene.indices({sequences}, 7, 0);
  }
  if (kind == 3) {
    const int64_t axes = scene.between(1, 4);
    Sizes shape = layer.per_token();
    shape.insert(shape.begin(), axes);
    positions.ids = scene.indices(shape, layer.rows, 3);
    layer.axis_map.resize(scene.fault() ? scene.between(0, 200) : layer.pairs);
    for (size_t i = 0; i < layer.axis_map.size(); ++i) layer.axis_map[i] = i % axes;
    if (!layer.axis_map.empty()) layer.axis_map.back() = scene.option(axes);
    positions.axis_map = scene.fault() ? nullptr : layer.axis_map.data();
    positions.axis_map_size = scene.fault() ? -1 : std::ssize(layer.axis_map);
  }
  return positions;
}

rk_rotation make_rotation(Scene& scene, Layer& layer) {
  const rk_positions positions = make_positions(scene, layer);
  const bool indexed =
      positions.ids != nullptr || positions.starts != nullptr || positions.cu_seqlens != nullptr;
  const Sizes table = indexed ? Sizes{layer.rows, layer.pairs} : layer.per_token({layer.pairs});
  const DLDataType dtype = scene.float_type();
  const int64_t offset = scene.between(0, layer.width - (2 * layer.pairs));
  return {.cos = scene.input(dtype, table),
          .sin = scene.input(dtype, table),
          .positions = positions,
          .offset = scene.integer(scene.maybe() ? offset - layer.width : offset),
          .pairing = scene.option(4),
          .rounding = scene.option(2),
          .bad_position = scene.option(2),
          .inverse = scene.option(2)};
}

constexpr int64_t kBlocks = 7;
constexpr int64_t kBlockSize = 8;

rk_cache make_cache(Scene& scene, const Layer& layer, bool slots_optional) {
  const int64_t layout = scene.between(0, layer.batched ? 2 : 1);
  const bool dense = layout == RK_CACHE_DENSE;
  const int64_t rows = layer.batch + scene.between(0, 1);
  const Sizes shape = dense ? Sizes{rows, layer.kv_heads, layer.rows, layer.width}
                      : layout == RK_CACHE_PAGED && scene.maybe()
                          ? Sizes{kBlocks * kBlockSize, layer.kv_heads, layer.width}
                      : layout == RK_CACHE_PAGED
                          ? Sizes{kBlocks, kBlockSize, layer.kv_heads, layer.width}
                          : Sizes{kBlocks, layer.kv_heads, kBlockSize, layer.width};
  const bool fp8 = scene.maybe();
  const DLDataType dtype = fp8 ? scene.pick({kFloat8E4M3, DLDataType{kDLFloat8_e5m2, 8, 1}})
                           : layer.dtype.bits == 32 ? scene.float_type()
                                                    : layer.dtype;
  const auto scale = [&]() -> const DLTensor* {
    if (fp8 == scene.fault()) return nullptr;
    return scene.filled(kFloat32, {scene.maybe() ? layer.kv_heads : 1}, 2);
  };
  const int64_t capacity = dense ? layer.rows : kBlocks * kBlockSize;
  return {.k = scene.output(dtype, shape),
          .v = scene.output(dtype, shape),
          .slots = dense && (slots_optional || scene.fault()) && scene.maybe()
                       ? nullptr
                       : scene.indices(layer.per_token(), capacity, scene.between(-1, 9)),
          .k_scale = scale(),
          .v_scale = scale(),
          .layout = static_cast<int32_t>(scene.integer(layout))};
}

template <typename Args>
Outcome run(Scene& scene, rk_status (*function)(const Args*, const rk_context*), const Args& args) {
  const rk_context context = scene.context();
  const Args* passed = scene.fault() ? nullptr : &args;
  scene.freeze();
  const rk_status status = function(passed, scene.maybe() ? &context : nullptr);
  return {status, scene.verdict(status)};
}

template <typename Args>
Outcome run(Scene& scene, rk_status (*function)(const Args*, rk_workspace*, const rk_context*),
            const Args& args) {
  const rk_context context = scene.context();
  rk_workspace workspace{};
  scene.freeze();
  rk_status status = function(&args, scene.fault() ? nullptr : &workspace, &context);
  if (status == RK_OK && workspace.bytes > 0 && workspace.bytes < size_t{1} << 24) {
    if (scene.fault()) workspace.bytes = std::max<size_t>(workspace.bytes / 2, 1);
    std::vector<uint8_t> memory(workspace.bytes);
    workspace.data = memory.data();
    status = function(&args, &workspace, &context);
  }
  return {status, scene.verdict(status)};
}

Sizes row_shape(Scene& scene) {
  Sizes shape(scene.between(0, 3));
  for (int64_t& size : shape) size = scene.pick({1, 2, 3, 0});
  shape.push_back(scene.pick({1, 7, 64, 129, 1024, 1025, 2100}));
  return shape;
}

rk_gating make_gating(Scene& scene, DLDataType dtype, const Sizes& shape, bool has_residual) {
  const int64_t width = shape.back();
  const bool gated = has_residual ? scene.fault() : scene.maybe();
  // Beside groups, a gradient has room for two leading strides.
  const int64_t part = shape.size() > 3 ? 0 : scene.pick<int64_t>({1, std::gcd(width, 420)});
  return {.gate = gated ? scene.input(dtype, shape) : nullptr,
          .group_size = scene.integer(scene.pick<int64_t>({0, width, part, part})),
          .gate_first = scene.option(2)};
}

Layer few_tokens(Scene& scene) {
  Layer layer(scene);
  if (layer.tokens > 5 && !scene.fault()) layer.tokens = RK_MAX_PROJECTED_TOKENS / layer.batch;
  return layer;
}

rk_linear make_linear(Scene& scene, DLDataType dtype, int64_t outputs, int64_t hidden) {
  return {scene.input(dtype, {outputs, hidden}),
          scene.maybe() ? scene.input(dtype, {outputs}) : nullptr};
}

// Whether a dense cache can do without slots.
bool has_single_position(const rk_positions& positions) {
  return positions.axis_map == nullptr && (positions.ids != nullptr || positions.starts != nullptr);
}

}  // namespace

Outcome call_rope(Scene& scene) {
  Layer layer(scene);
  const Norm q_norm(scene, layer.q_heads, layer.width, kHeadFlags);
  const Norm k_norm(scene, layer.kv_heads, layer.width, kHeadFlags);
  const Norm v_norm(scene, layer.kv_heads, layer.width, RK_NORM_AFTER_ROTATION);
  const bool cached = scene.maybe();
  const auto operand = [&](int64_t heads, const Norm& norm, bool returned) {
    const DLTensor* in = scene.input(layer.dtype, layer.shape(heads));
    const bool has_out = returned != scene.fault();
    return rk_operand{in, has_out ? scene.output_or(in, layer.dtype, layer.shape(heads)) : nullptr,
                      norm.get()};
  };
  rk_rope_args args{.q = operand(layer.q_heads, q_norm, true),
                    .rotation = make_rotation(scene, layer)};
  if (cached || scene.maybe()) args.k = operand(layer.kv_heads, k_norm, !cached);
  if (cached != scene.fault()) args.v = operand(layer.kv_heads, v_norm, false);
  const bool single_position = has_single_position(args.rotation.positions);
  rk_cache cache = cached ? make_cache(scene, layer, single_position) : rk_cache{};
  if (cached) args.cache = &cache;
  if (cached == scene.fault() || scene.maybe()) return run(scene, rk_rope, args);

  const int64_t padding_slot = scene.integer(scene.between(0, 9));
  rk_serving serving{.padded = scene.option(2)};
  if (cache.slots != nullptr && scene.maybe()) serving.padding_slot = &padding_slot;
  if (serving.padded != 0) {
    Sizes shape = layer.per_token();
    shape.back() = scene.between(0, layer.tokens);
    cache.slots =
        scene.indices(shape, cache.layout == RK_CACHE_DENSE ? layer.rows : kBlocks * kBlockSize, 0);
  }
  if (scene.maybe()) {
    serving.q_scale = scene.filled(kFloat32, {scene.maybe() ? layer.q_heads : 1}, 2);
    args.q.out = scene.output(kFloat8E4M3, layer.shape(layer.q_heads));
  }
  if (scene.maybe()) {
    args.v = {};
    cache.v = cache.v_scale = nullptr;
  }
  if (scene.maybe())
    args.rotation = {.positions = args.rotation.positions, .pairing = RK_PAIRING_NONE};
  return run(scene, rk_rope_append, rk_rope_append_args{args, serving});
}

Outcome call_rope_backward(Scene& scene) {
  Layer layer(scene);
  const Norm q_norm(scene, layer.q_heads, layer.width, kHeadFlags);
  const Norm k_norm(scene, layer.kv_heads, layer.width, kHeadFlags);
  const auto operand = [&](int64_t heads, const Norm& norm) {
    const bool given = norm.present || scene.maybe();
    return rk_operand{given ? scene.input(layer.dtype, layer.shape(heads)) : nullptr, nullptr,
                      norm.get()};
  };
  rk_rope_backward_args args{
      .forward = {.q = operand(layer.q_heads, q_norm), .rotation = make_rotation(scene, layer)},
      .q = q_norm.gradient(scene, layer.dtype, layer.shape(layer.q_heads))};
  if (scene.maybe()) {
    args.forward.k = operand(layer.kv_heads, k_norm);
    args.k = k_norm.gradient(scene, layer.dtype, layer.shape(layer.kv_heads));
  }
  return run(scene, rk_rope_backward, args);
}

Outcome call_rms_norm(Scene& scene) {
  const DLDataType dtype = scene.float_type();
  const Sizes shape = row_shape(scene);
  rk_rms_norm_args args{.x = scene.input(dtype, shape),
                        .norm = Norm(scene, 1, shape.back(), kRowFlags).norm};
  args.out = scene.output_or(args.x, dtype, shape);
  if (scene.maybe()) {
    args.residual = scene.input(dtype, shape);
    args.sum = scene.output_or(args.residual, dtype, shape);
  }
  if (scene.maybe()) return run(scene, rk_rms_norm, args);
  const rk_gating gating = make_gating(scene, dtype, shape, args.residual != nullptr);
  return run(scene, rk_gated_rms_norm, rk_gated_rms_norm_args{args, gating});
}

Outcome call_rms_norm_backward(Scene& scene) {
  const DLDataType dtype = scene.float_type();
  const Sizes shape = row_shape(scene);
  const Norm norm(scene, 1, shape.back(), kRowFlags);
  const rk_rms_norm_backward_args args{
      .x = scene.input(dtype, shape),
      .norm = norm.norm,
      .gradient = norm.gradient(scene, dtype, shape),
      .upstream_sum = scene.maybe() ? scene.input(dtype, shape) : nullptr};
  if (scene.maybe()) return run(scene, rk_rms_norm_backward, args);
  rk_gated_rms_norm_backward_args gated{
      args, make_gating(scene, dtype, shape, args.upstream_sum != nullptr)};
  if ((gated.gating.gate != nullptr) != scene.fault())
    gated.gate_gradient = scene.output(dtype, shape);
  return run(scene, rk_gated_rms_norm_backward, gated);
}

Outcome call_project(Scene& scene) {
  const Layer layer = few_tokens(scene);
  const int64_t hidden = scene.pick({0, 1, 7, 32, 40, 1030});
  const int64_t outputs = scene.pick({0, 1, 3, 17, 130});
  const Norm norm(scene, 1, hidden, kRowFlags);
  const Sizes shape = layer.per_token({outputs});
  rk_project_args args{.x = scene.input(layer.dtype, layer.per_token({hidden})),
                       .norm = norm.get(),
                       .linear = make_linear(scene, layer.dtype, outputs, hidden),
                       .residual = scene.maybe() ? scene.input(layer.dtype, shape) : nullptr,
                       .activation = scene.option(3)};
  if (scene.maybe()) args.gate = make_linear(scene, layer.dtype, outputs, hidden);
  args.out = args.residual != nullptr ? scene.output_or(args.residual, layer.dtype, shape)
                                      : scene.output(layer.dtype, shape);
  return run(scene, rk_project, args);
}

Outcome call_project_append(Scene& scene) {
  Layer layer = few_tokens(scene);
  const int64_t hidden = scene.pick({0, 1, 3, 9});
  const Norm norm(scene, 1, hidden, kRowFlags);
  const Norm q_norm(scene, layer.q_heads, layer.width, kHeadFlags);
  const Norm k_norm(scene, layer.kv_heads, layer.width, kHeadFlags);
  const auto linear = [&](int64_t heads) {
    return make_linear(scene, layer.dtype, heads * layer.width, hidden);
  };
  rk_project_append_args args{.x = scene.input(layer.dtype, layer.per_token({hidden})),
                              .out = scene.output(layer.dtype, layer.shape(layer.q_heads)),
                              .norm = norm.get(),
                              .q = {linear(layer.q_heads), q_norm.get()},
                              .k = {linear(layer.kv_heads), k_norm.get()},
                              .v = {linear(layer.kv_heads)},
                              .rotation = make_rotation(scene, layer)};
  args.cache = make_cache(scene, layer, has_single_position(args.rotation.positions));
  return run(scene, rk_project_append, args);
}

}  // namespace ropekit::testing
