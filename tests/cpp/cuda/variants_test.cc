// Forces every compiled variant on random problems. Each must write what the CPU does, bit for bit,
// and nothing else.
#include "cuda/dispatch/project.h"
#include "cuda/dispatch/run.h"
#include "cuda/dispatch/select.h"
#include "dispatch/run.h"
#include "mirror.h"

namespace rk::cuda {
namespace {

Device cpu() { return {{kDLCPU, 0}, nullptr}; }

// Returns whether the variant can run the problem.
bool run_pass(const RandomProblem& drawn, const Variant& variant, const DeviceInfo& device,
              std::mt19937& random) {
  if (!force(variant, drawn.problem(), device)) return false;
  Mirror memory(drawn.buffers(), random);
  const Problem problem = drawn.problem(memory.device);
  const std::optional<Plan> plan = force(variant, problem, device);
  if (!plan) return false;
  const DeviceMemory workspace = upload(Bytes(workspace_bytes(*plan) + 1, std::byte{0xFF}));
  run(problem, *plan, workspace.get(), 0, {});

  Backward call = drawn.call(memory.host);
  drawn.is_gradient() ? rk::run(call, cpu(), nullptr) : rk::submit(call.pass, cpu());
  memory.expect_same();
  return true;
}

bool run_projection(const RandomProblem& drawn, const Variant& variant, const DeviceInfo& device,
                    std::mt19937& random) {
  const bool appends = variant.kernel == Kernel::kProjectAppend;
  const auto run_forced = [&](std::span<char* const> bases, const auto& use) {
    const Problem problem = drawn.problem(bases);
    const Problem* pass = appends ? &problem : nullptr;
    const std::optional<ProjectPlan> plan = force(variant, drawn.projection(bases), pass, device);
    if (plan) use(*plan, pass);
    return plan.has_value();
  };
  if (!run_forced({}, [](const ProjectPlan&, const Problem*) {})) return false;
  Mirror memory(drawn.buffers(), random);
  run_forced(memory.device,
             [](const ProjectPlan& plan, const Problem* pass) { run(plan, pass, 0, {}); });

  Projection projection = drawn.projection(memory.host);
  Pass pass = drawn.call(memory.host).pass;
  Bytes products;
  if (appends) {
    int64_t outputs = 0;
    for (const Linear& linear : projection.linears) outputs += linear.outputs;
    const int size = size_of(pass.dtype());
    products.resize(pass.batch * pass.tokens * outputs * size);
    View next =
        projection.out = {products.data(), pass.tokens * outputs, outputs, 0, 1, pass.dtype()};
    for (int i = 0; i < pass.operand_count; ++i) {
      next.head = pass.operands[i].width;
      pass.operands[i].in = next;
      next.data = static_cast<char*>(next.data) + (int64_t{projection.linears[i].outputs} * size);
    }
  }
  cpu().backend.project(projection, 0, cpu().context);
  if (appends) rk::submit(pass, cpu());
  memory.expect_same();
  return true;
}

int failures() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

class Variants : public OnGpu, public testing::WithParamInterface<DType> {};

// With --gtest_shuffle, each run draws other problems.
TEST_P(Variants, GiveTheBitsOfTheCpu) {
  const int first_seed =
      GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  for (const Variant& variant : variants_of(GetParam())) {
    if (variant.kernel == Kernel::kProjectAppend && !device_info(0).hopper_code) continue;
    int left = is_projection(variant) ? 64 : 24;
    const int failed_before = failures();
    for (int seed = first_seed; left > 0 && failures() == failed_before; ++seed) {
      ASSERT_LT(seed - first_seed, 100'000) << variant << " takes none of the problems";
      SCOPED_TRACE(testing::Message() << variant << ", seed " << seed);
      std::mt19937 random(seed);
      const RandomProblem drawn(variant, GetParam(),
                                is_projection(variant) ? 8
                                : seed % 4 == 0        ? 40
                                                       : 4,
                                random);
      // On a small device, blocks loop even over a small problem.
      DeviceInfo device = device_info(0);
      if (!is_projection(variant) || seed % 2 == 0) device.multiprocessors = 1 + (seed % 3);
      if (seed % 5 == 0) device.smem_per_sm = (device.smem_per_block = 99 << 10) + kReservedSmem;
      left -= (is_projection(variant) ? run_projection : run_pass)(drawn, variant, device, random);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Of, Variants, testing::ValuesIn(kComputeTypes),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace rk::cuda
