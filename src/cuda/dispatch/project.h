// The choice and the plan of a projection: pure functions, as those of select.h are.
#pragma once

#include <optional>

#include "cuda/dispatch/plan.h"

namespace rk::cuda {

struct ProjectPlan {
  const Variant* variant = nullptr;  // in variants_of()
  LaunchConfig launch;
  ProjectParams params;
  std::optional<Plan> pass;
};

// `pass` is the pass to run in the same launch, or null. Nothing if no variant can.
std::optional<ProjectPlan> select(const Projection& projection, const Problem* pass,
                                  const DeviceInfo& device);
std::optional<ProjectPlan> force(const Variant& variant, const Projection& projection,
                                 const Problem* pass, const DeviceInfo& device);

void run(const ProjectPlan& plan, const Problem* pass, int device, const rk_context& context);

}  // namespace rk::cuda
