#include <gtest/gtest.h>

#include <array>
#include <string>

#include "layer.h"

namespace ropekit::testing {
namespace {

using Floats = std::vector<float>;

// One token, and one head of two channels for each of q, k and v. The table is a quarter turn.
class Project : public ::testing::Test {
 protected:
  rk_project_append_args append_args() const {
    return {.x = x,
            .out = q,
            .q = {{weight}},
            .k = {{weight, bias}},
            .v = {{weight}},
            .rotation = {.cos = cos, .sin = sin},
            .cache = {.k = k_cache, .v = v_cache, .slots = slots}};
  }

  Floats x_values{1, 2, 3};
  Floats weight_values{1, 0, 1, 0, 1, 1};
  Floats bias_values{10, 20};
  Floats turn{0, 1};
  std::array<int32_t, 1> slot_values{0};
  Floats results = Floats(6);
  Tensor x{x_values.data(), {1, 3}};
  Tensor weight{weight_values.data(), {2, 3}};
  Tensor bias{bias_values.data(), {2}};
  Tensor cos{turn.data(), {1, 1}};
  Tensor sin{&turn[1], {1, 1}};
  Tensor slots{slot_values.data(), {1}};
  Tensor q{results.data(), {1, 1, 2}};
  Tensor k_cache{&results[2], {1, 1, 1, 2}};
  Tensor v_cache{&results[4], {1, 1, 1, 2}};
};

TEST_F(Project, AddsToTheResidualInPlace) {
  const Tensor residual(bias_values.data(), {1, 2});
  project({.x = x, .out = residual, .linear = {weight}, .residual = residual});
  EXPECT_EQ(bias_values, (Floats{14, 25}));
}

TEST_F(Project, AsksForItsWorkspaceAndThenAppends) {
  rk_workspace workspace{};
  ASSERT_FALSE(project_append(append_args(), workspace));
  ASSERT_EQ(workspace.bytes, 6 * sizeof(float));
  EXPECT_EQ(results, Floats(6));
  alignas(16) std::array<float, 6> memory{};
  workspace.data = memory.data();
  ASSERT_TRUE(project_append(append_args(), workspace));
  EXPECT_EQ(results, (Floats{-5, 4, -25, 14, 4, 5}));
}

TEST_F(Project, RefusesABadWorkspace) {
  const rk_project_append_args args = append_args();
  alignas(16) std::array<float, 6> memory{};
  rk_workspace small{memory.data(), sizeof(memory) - 1};
  rk_workspace overlapping{weight_values.data(), sizeof(memory)};
  EXPECT_EQ(rk_project_append(&args, nullptr, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_project_append(&args, &small, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(rk_project_append(&args, &overlapping, nullptr), RK_INVALID_VALUE);
  EXPECT_NE(std::string(rk_last_error()).find("the workspace overlaps"), std::string::npos);
  EXPECT_EQ(results, Floats(6));
}

TEST_F(Project, OnlyChecksTooManyTokens) {
  constexpr int64_t kTokens = RK_MAX_PROJECTED_TOKENS + 1;
  Floats values(kTokens * 2);
  const Tensor many(x_values.data(), {kTokens, 3}, {0, 1});
  const Tensor out(values.data(), {kTokens, 2});
  rk_project_args args{.x = many, .out = out, .linear = {weight}};
  EXPECT_EQ(rk_project(&args, nullptr), RK_UNSUPPORTED);
  args.check_only = 1;
  EXPECT_EQ(rk_project(&args, nullptr), RK_OK);
  args.activation = 3;
  EXPECT_EQ(rk_project(&args, nullptr), RK_INVALID_VALUE);
  EXPECT_EQ(values, Floats(kTokens * 2));
}

}  // namespace
}  // namespace ropekit::testing
