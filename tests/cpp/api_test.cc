#include <gtest/gtest.h>

#include <array>
#include <optional>

#include "layer.h"

namespace ropekit::testing {
namespace {

using Floats = std::vector<float>;

// Row 0 leaves a pair alone, and row 1 is a quarter turn.
class Api : public ::testing::Test {
 protected:
  rk_rotation rotation() const { return {.cos = cos, .sin = sin, .positions = {.ids = ids}}; }

  Floats cos_values{1, 0};
  Floats sin_values{0, 1};
  std::array<int32_t, 2> positions{1, 0};
  Floats values{1, 2, 3, 4};
  Tensor cos{cos_values.data(), {2, 1}};
  Tensor sin{sin_values.data(), {2, 1}};
  Tensor ids{positions.data(), {2}};
  Tensor x{values.data(), {2, 1, 2}};
};

TEST_F(Api, RotatesInPlace) {
  rope({.q = {x, x}, .rotation = rotation()});
  EXPECT_EQ(values, (Floats{-2, 1, 3, 4}));
}

TEST_F(Api, HonoursByteOffset) {
  Floats padded{9, 1, 2, 3, 4};
  DLTensor shifted = *static_cast<const DLTensor*>(x);
  shifted.data = padded.data();
  shifted.byte_offset = sizeof(float);
  rope({.q = {&shifted, &shifted}, .rotation = rotation()});
  EXPECT_EQ(padded, (Floats{9, -2, 1, 3, 4}));
}

TEST_F(Api, AppendsToACacheAndSkipsPadding) {
  Floats result(4);
  Floats keys(6);
  Floats stored(6);
  const std::array<int64_t, 2> slots{2, -1};
  const Tensor out(result.data(), {2, 1, 2});
  const Tensor k_cache(keys.data(), {1, 3, 1, 2});
  const Tensor v_cache(stored.data(), {1, 3, 1, 2});
  const Tensor slot_ids(slots.data(), {2});
  const rk_cache cache{.k = k_cache, .v = v_cache, .slots = slot_ids};
  rope({.q = {x, out}, .k = {x}, .v = {x}, .rotation = rotation(), .cache = &cache});
  EXPECT_EQ(keys, (Floats{0, 0, 0, 0, -2, 1}));
  EXPECT_EQ(stored, (Floats{0, 0, 0, 0, 1, 2}));
}

TEST_F(Api, ABadPositionThrowsAndWritesNothing) {
  positions[1] = 77;
  try {
    rope({.q = {x, x}, .rotation = rotation()});
    FAIL() << "no exception";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), RK_OUT_OF_RANGE);
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, "77", error.what());
  }
  EXPECT_EQ(values, (Floats{1, 2, 3, 4}));
}

TEST_F(Api, AddsAResidualAndNormalises) {
  Floats others{2, -5, -1, -2};
  const Tensor residual(others.data(), {2, 1, 2});
  rms_norm(
      {.x = x, .out = x, .norm = {.flags = RK_NORM_DIVIDE}, .residual = residual, .sum = residual});
  EXPECT_EQ(others, (Floats{3, -3, 2, 2}));
  EXPECT_EQ(values, (Floats{1, -1, 1, 1}));
}

// silu(64) is 64 in fp32, and its derivative 1. At -128 both are 0.
TEST_F(Api, GatesEachGroupAndGivesItsGradient) {
  const Floats inputs{2, -2, 4, 4};
  const Floats gates{64, -128, 64, 64};
  const Floats weights{1, 2, 3, 4};
  Floats result(4);
  Floats of_gate(4);
  Floats of_weight(4);
  const Tensor input(inputs.data(), {4});
  const Tensor gate(gates.data(), {4});
  const Tensor weight(weights.data(), {4});
  const Tensor out(result.data(), {4});
  const rk_gating gating{.gate = gate, .group_size = 2};
  gated_rms_norm({{.x = input, .out = out, .norm = {weight}}, gating});
  EXPECT_EQ(result, (Floats{64, 0, 192, 256}));

  const Tensor upstream(values.data(), {4});
  const Tensor gate_gradient(of_gate.data(), {4});
  const Tensor weight_gradient(of_weight.data(), {4});
  rk_workspace workspace{};
  ASSERT_TRUE(gated_rms_norm_backward(
      {{.x = input, .norm = {weight}, .gradient = {upstream, out, weight_gradient}},
       gating,
       gate_gradient},
      workspace));
  EXPECT_EQ(result, (Floats{16, 16, -56, 56}));
  EXPECT_EQ(of_gate, (Floats{1, 0, 9, 16}));
  EXPECT_EQ(of_weight, (Floats{64, 0, 192, 256}));
}

TEST_F(Api, TheGradientOfARotationTurnsBack) {
  Floats result(4);
  const Tensor gradient(result.data(), {2, 1, 2});
  rk_workspace workspace{};
  ASSERT_TRUE(rope_backward({.forward = {.rotation = rotation()}, .q = {x, gradient}}, workspace));
  EXPECT_EQ(result, (Floats{2, -1, 3, 4}));
}

TEST_F(Api, WeightGradientsUseTheWorkspace) {
  const Floats inputs{2, 2, 4, -4};
  const Floats ones{1, 1};
  Floats of_input(4);
  Floats of_weight(2);
  const Tensor input(inputs.data(), {2, 1, 2});
  const Tensor weight(ones.data(), {2});
  const Tensor input_gradient(of_input.data(), {2, 1, 2});
  const Tensor weight_gradient(of_weight.data(), {2});
  const rk_rms_norm_backward_args args{
      .x = input, .norm = {weight}, .gradient = {x, input_gradient, weight_gradient}};
  rk_workspace workspace{};
  if (!rms_norm_backward(args, workspace)) {
    std::vector<std::byte> memory(workspace.bytes);
    workspace.data = memory.data();
    ASSERT_TRUE(rms_norm_backward(args, workspace));
  }
  EXPECT_EQ(of_weight, (Floats{1 + 3, 2 - 4}));
}

TEST(Arguments, NullIsAnErrorNotACrash) {
  rk_workspace workspace{};
  EXPECT_EQ(rk_rope(nullptr, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_rms_norm(nullptr, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_rope_backward(nullptr, &workspace, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_rms_norm_backward(nullptr, &workspace, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_gated_rms_norm(nullptr, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_gated_rms_norm_backward(nullptr, &workspace, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_error_sink_create(nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_cpu_target_name(-1), nullptr);
  rk_error_sink_destroy(nullptr);
}

TEST(Context, LargeWorkGoesThroughTheCallersPool) {
  int64_t tasks = 0;
  const rk_parallel_for counting = [](void* pool, int64_t count, auto task, void* closure) {
    *static_cast<int64_t*>(pool) += count;
    for (int64_t i = 0; i < count; ++i) task(closure, i);
  };
  const rk_context context{.parallel_for = counting, .pool = &tasks, .threads = 4};
  Layer(1).run(context);
  EXPECT_EQ(tasks, 0);
  const Layer layer(512);
  EXPECT_TRUE(same_bits(layer.run(context), layer.run({.threads = 1})));
  EXPECT_GE(tasks, 4);
}

TEST(Wrapper, ACopyOfAViewOutlivesIt) {
  const float value = 0;
  std::optional<Tensor> original(std::in_place, &value, std::vector<int64_t>{5},
                                 std::vector<int64_t>{0});
  const Tensor copy = *original;
  original.reset();
  const DLTensor* view = copy;
  EXPECT_EQ(view->shape[0], 5);
  EXPECT_EQ(view->strides[0], 0);
  EXPECT_THROW(Tensor(&value, {1, 1}, {1}), Error);
}

TEST(Wrapper, GivesFrequenciesAndAxisMaps) {
  const Frequencies linear =
      frequencies({.scaling = RK_SCALING_LINEAR, .head_dim = 4, .rope_theta = 16, .factor = 2});
  EXPECT_EQ(linear.values, (std::vector{0.5F, 0.125F}));
  EXPECT_THROW(frequencies({.head_dim = 4, .rope_theta = -1}), Error);
  EXPECT_THROW(fill_table(linear, nullptr, nullptr), Error);
  EXPECT_EQ(axis_map({2, 1}), (std::vector<uint8_t>{0, 0, 1}));
  EXPECT_EQ(axis_map({2, 1}, true), (std::vector<uint8_t>{0, 1, 0}));
  EXPECT_THROW(axis_map({2, -1}), Error);
  EXPECT_THROW(axis_map({2, INT64_MAX}), Error);
}

TEST(Wrapper, RunsAndQueriesANamedOperator) {
  std::optional<Operator> original(std::in_place, "com.microsoft.SkipSimplifiedLayerNormalization",
                                   std::vector<Attribute>{{"epsilon", 12.0}});
  const Operator norm = *original;
  original.reset();
  const std::vector<float> ones{1, 1};
  std::vector<float> results(4);
  const Tensor x(ones.data(), {1, 2});
  const Tensor gamma(ones.data(), {2});
  const Tensor y(results.data(), {1, 2});
  const Tensor sum(results.data() + 2, {1, 2});
  norm.run({x, x, gamma}, {y, nullptr, nullptr, sum});
  EXPECT_EQ(results, (std::vector{0.5F, 0.5F, 2.0F, 2.0F}));
  EXPECT_EQ(norm.query({x, x, gamma}).outputs[0].shape[1], 2);
  EXPECT_FALSE(norm.query({x}).supported);
  EXPECT_THROW(norm.run({x, x, gamma}, {}), Error);
  EXPECT_THROW(Operator("Softmax"), Error);
  EXPECT_EQ(Attribute("mrope_section", {7}).get().type, RK_ATTRIBUTE_INTS);
  const Attribute sections("mrope_section", {16, 24, 24});
  EXPECT_EQ(sections.get().ints[2], 24);
}

TEST(Version, IsTheHeaders) {
  EXPECT_EQ(rk_version(), std::to_string(RK_VERSION_MAJOR) + '.' +
                              std::to_string(RK_VERSION_MINOR) + '.' +
                              std::to_string(RK_VERSION_PATCH));
}

TEST(Wrapper, ChecksPassWhereNoGpuWasUsed) {
  EXPECT_NO_THROW(check());
  EXPECT_NO_THROW(ErrorSink().check());
}

}  // namespace
}  // namespace ropekit::testing
