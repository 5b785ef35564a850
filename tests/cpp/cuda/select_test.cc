// The choice of a kernel, which needs no GPU.
#include "cuda/dispatch/select.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "cuda/dispatch/project.h"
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

// q, k and v of Qwen3-8B, in `dtype`, with a cache of `stored`.
Pass append(int64_t tokens, DType dtype, DType stored) {
  Pass pass = q_and_k(tokens, 32, 128);
  pass.operands[pass.operand_count++] = {.in = dense(6, 8, 128), .heads = 8, .width = 128};
  pass.rotation.cos.dtype = pass.rotation.sin.dtype = dtype;
  pass.slots = {.ids = {dense(7, 1, 1).data, 0, 1, 0, 0, DType::kInt64},
                .capacity = 1 << 20,
                .block_size = 16,
                .used = true};
  for (Operand& operand : pass.operands) {
    operand.in.dtype = operand.out.dtype = operand.norm.weight.dtype = dtype;
    if (&operand == pass.operands) continue;
    operand.to_cache = true;
    operand.out = {dense(8, 1, 1).data, 16'384, 1024, 128, 1, stored};
  }
  return pass;
}

TEST(Select, GivesEnginesCachesLeanKernels) {
  using enum DType;
  for (const int64_t tokens : {1, 8192}) {
    const Pass plain = append(tokens, kBFloat16, kBFloat16);
    Pass side_by_side = plain;
    side_by_side.operands[1].out = {dense(8, 1, 1).data, 32'768, 256, 4096, 1, kBFloat16};
    side_by_side.operands[2].out = side_by_side.operands[1].out;
    side_by_side.operands[2].out.data = static_cast<char*>(side_by_side.operands[1].out.data) + 256;
    Pass flat_and_padded = plain;
    flat_and_padded.slots.block_size = 1 << 20;
    flat_and_padded.slots.padding = 0;
    flat_and_padded.slots.tokens = tokens / 2;
    Pass no_v = plain;
    no_v.operand_count = 2;
    Pass no_table = plain;
    no_table.rotation = {};
    no_table.operands[0].rotate = no_table.operands[1].rotate = false;
    Pass from_number = plain;
    from_number.positions = {.fixed_start = 5, .source = PositionSource::kStarts};
    for (const Pass& pass : {side_by_side, no_v, no_table})
      EXPECT_EQ(forward(pass).variant, forward(plain).variant) << *forward(pass).variant;

    Pass fp8_q = append(tokens, kBFloat16, kFloat8E4M3FN);
    fp8_q.operands[0].out.dtype = kFloat8E4M3FN;
    expect_variant(forward(fp8_q), Kernel::kQkv, 8, tokens > 1 ? 4 : 1, Reduce::kShuffle);
    for (const Pass& pass :
         {flat_and_padded, from_number, append(tokens, kBFloat16, kFloat8E5M2),
          append(tokens, kFloat32, kFloat16), append(tokens, kFloat32, kBFloat16)}) {
      using namespace variant_list;
      const Plan plan = forward(pass);
      expect_variant(plan, Kernel::kQkv, kVecBytes / size_of(pass.dtype()), tokens > 1 ? 2 : 1,
                     Reduce::kShuffle);
      EXPECT_EQ(plan.variant->options, tokens > 1 ? kRope | kNorm128 : kServing | kLeanNorm);
    }
  }
}

TEST(Select, ReleasesNothingEarlyInAnAppend) {
  const Pass usual = append(8, DType::kBFloat16, DType::kBFloat16);
  Pass strided = usual;
  strided.operands[0].in.channel = 2;
  ASSERT_EQ(forward(strided).variant->kernel, Kernel::kGeneric);
  EXPECT_FALSE(forward(usual).tokens.releases);
  EXPECT_FALSE(forward(strided).tokens.releases);
  EXPECT_TRUE(forward(q_and_k(8, 32, 128)).tokens.releases);
}

TEST(Select, GivesAFloat32ResidualToTheRowKernels) {
  for (const int width : {128, 768, 2560, 16'384}) {
    Pass pass = hidden_state(4096, width);
    pass.extras = {.residual = dense(4, 1, width), .round_sum = false};
    pass.extras.residual.dtype = DType::kFloat32;
    pass.extras.sum = pass.extras.residual;
    EXPECT_EQ(forward(pass).variant->kernel, Kernel::kRowNorm) << width;
  }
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

TEST(Select, GivesAHeadToAClusterOfSeveralBlocks) {
  const std::span<const Variant> variants = variants_of(DType::kBFloat16);
  const Variant& variant = *std::ranges::find(variants, Kernel::kProjectAppend, &Variant::kernel);
  std::mt19937 random(1);
  std::set<int> sizes;
  for (int i = 0; i < 2000; ++i) {
    const RandomProblem drawn(variant, DType::kBFloat16, 8, random);
    const Problem pass = drawn.problem();
    DeviceInfo device = kH100;
    if (i % 2 == 0) device.multiprocessors = 1;
    if (const auto plan = select(drawn.projection(), &pass, device))
      sizes.insert(plan->launch.cluster_blocks);
  }
  EXPECT_EQ(sizes, std::set({2, 4, 8}));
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
