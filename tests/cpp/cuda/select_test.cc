// The choice of a kernel, which needs no GPU.
#include "cuda/dispatch/select.h"

#include <gtest/gtest.h>

#include <set>

#include "core/error.h"
#include "random_problem.h"

namespace rk::cuda {
namespace {

constexpr DeviceInfo kH100 = {132, 228 << 10, 227 << 10, true};
constexpr DeviceInfo kRtx3060 = {28, 100 << 10, 99 << 10, false};

View dense(uintptr_t address, int heads, int width) {
  return {reinterpret_cast<void*>(address << 32),
          0,
          int64_t{heads} * width,
          width,
          1,
          DType::kBFloat16};
}

Operand normalised(int heads, int width) {
  const View weight = {dense(1, 1, width).data, 0, 0, 0, 1, DType::kBFloat16};
  return {.in = dense(2, heads, width),
          .out = dense(3, heads, width),
          .norm = {.weight = weight, .stage = NormStage::kBeforeRotation},
          .heads = heads,
          .width = width};
}

Pass hidden_state(int64_t tokens, int width) { return {1, tokens, 1, {normalised(1, width)}}; }

Pass q_and_k(int64_t tokens, int heads, int width) {
  Pass pass = {1, tokens, 2, {normalised(heads, width), normalised(8, width)}};
  pass.rotation = {dense(4, 1, width / 2), dense(5, 1, width / 2), tokens, width / 2};
  pass.operands[0].rotate = pass.operands[1].rotate = true;
  return pass;
}

Plan forward(const Pass& pass) { return select(Problem(pass), kH100); }

Plan backward(const Pass& pass, const DeviceInfo& device = kH100) {
  return select(Problem(Backward{pass}, 0, pass.operand_count), device);
}

void expect_variant(const Plan& plan, Kernel kernel, int vec, int fragments, Reduce reduce) {
  const Variant& variant = *plan.variant;
  EXPECT_EQ(std::tuple(variant.kernel, variant.vec, variant.fragments, variant.reduce),
            std::tuple(kernel, vec, fragments, reduce))
      << variant;
}

TEST(Select, GivesHeadsToTheQkvKernels) {
  expect_variant(forward(q_and_k(1, 32, 128)), Kernel::kQkv, 8, 1, Reduce::kShuffle);
  expect_variant(forward(q_and_k(4096, 32, 128)), Kernel::kQkv, 8, 2, Reduce::kShuffle);
  expect_variant(forward(q_and_k(4096, 32, 96)), Kernel::kQkv, 8, 2, Reduce::kSmem);
  expect_variant(forward(q_and_k(4096, 32, 120)), Kernel::kQkv, 4, 2, Reduce::kSmem);
  expect_variant(backward(q_and_k(4096, 32, 128)), Kernel::kQkvBackward, 8, 1, Reduce::kShuffle);
  EXPECT_EQ(backward(q_and_k(4096, 32, 72)).variant->vec, 4);
}

TEST(Select, GivesHiddenStatesToTheRowKernels) {
  expect_variant(forward(hidden_state(1, 896)), Kernel::kRowNorm, 2, 2, Reduce::kShuffle);
  expect_variant(forward(hidden_state(1, 4096)), Kernel::kRowNorm, 8, 1, Reduce::kBlock);
  expect_variant(forward(hidden_state(4096, 4096)), Kernel::kRowNorm, 8, 2, Reduce::kBlock);
  expect_variant(backward(hidden_state(4096, 4096)), Kernel::kRowNormBackward, 8, 1,
                 Reduce::kBlock);
}

TEST(Select, LeavesNoThreadIdleAcrossFortyHeads) {
  Pass pass = q_and_k(4096, 40, 128);
  pass.operands[0].norm.across_heads = pass.operands[1].norm.across_heads = true;
  const Plan plan = forward(pass);
  EXPECT_EQ(plan.layouts[0].threads, plan.launch.threads);
  EXPECT_EQ(plan.layouts[1].threads, plan.launch.threads);
}

TEST(Select, FallsBackForWhatDoesNotFit) {
  Pass strided = hidden_state(8, 4096);
  strided.operands[0].in.channel = 2;
  Pass far_apart = hidden_state(8, 4096);
  far_apart.operands[0].in.token = int64_t{1} << 30;
  for (const Pass& pass :
       {strided, far_apart, hidden_state(8, 4097), hidden_state(int64_t{1} << 31, 8)})
    EXPECT_EQ(forward(pass).variant->kernel, Kernel::kGeneric);
  EXPECT_EQ(backward(hidden_state(8, 16'384), kH100).stages, 2);
  EXPECT_EQ(backward(hidden_state(8, 16'384), kRtx3060).stages, 1);
}

TEST(Select, NeedsEveryVariantAndKeepsToTheDevice) {
  for (const DType dtype : kComputeTypes) {
    std::set<const Variant*> chosen;
    for (const Variant& variant : variants_of(dtype)) {
      if (is_projection(variant)) continue;
      std::mt19937 random(1);
      for (int i = 0; i < 20'000 && (i < 200 || !chosen.contains(&variant)); ++i) {
        const DeviceInfo& device = i % 3 == 0 ? kRtx3060 : kH100;
        const Plan plan = select(
            RandomProblem(variant, dtype, i % 2 == 0 ? 8 : 100'000, random).problem(), device);
        ASSERT_LE(plan.launch.smem_bytes, device.smem_per_block) << *plan.variant;
        ASSERT_LE(plan.launch.threads, plan.variant->max_threads) << *plan.variant;
        ASSERT_EQ(plan.launch.threads % kWarp, 0) << *plan.variant;
        chosen.insert(plan.variant);
      }
      EXPECT_TRUE(chosen.contains(&variant)) << variant << " is never chosen for " << dtype;
    }
  }
}

TEST(Force, RefusesAVariantThatWasNotCompiled) {
  const Problem problem(q_and_k(1, 32, 128));
  Variant variant = *select(problem, kH100).variant;
  EXPECT_TRUE(force(variant, problem, kH100));
  EXPECT_FALSE(force(variant, Problem(q_and_k(1, 32, 96)), kH100));
  variant.fragments = 3;
  EXPECT_EQ(guarded("force", [&] { force(variant, problem, kH100); }), RK_UNSUPPORTED);
}

}  // namespace
}  // namespace rk::cuda
