#include <ropekit/ropekit.h>

#include "python/bindings.h"
#include "python/call.h"

namespace rk::python {
namespace {

nb::list cpu_targets() {
  nb::list names;
  for (int32_t i = 0; rk_cpu_target_name(i) != nullptr; ++i) names.append(rk_cpu_target_name(i));
  return names;
}

void set_cpu_target(nb::handle name) {
  raise_on_failure(rk_set_cpu_target(name.is_none() ? nullptr : nb::str(name).c_str()));
}

void check() {
  const ExitGuard exit_guard;
  rk_status status = RK_OK;
  {
    const nb::gil_scoped_release released;
    status = rk_check(nullptr);
  }
  raise_on_failure(status);
}

}  // namespace

NB_MODULE(_native, module) {
  numpy();  // Its import must not happen later, inside a static's initialiser, with threads about.

  register_exit_handler();

  module.attr("__version__") = rk_version();
  module.def(
      "built_with_cuda", [] { return rk_built_with_cuda() != 0; },
      "Whether this build has the CUDA back end.");
  module.def("cpu_targets", cpu_targets, "The instruction sets that can run here, best first.");
  module.def("set_cpu_target", set_cpu_target, nb::arg().none(),
             "Makes the process use one of cpu_targets(). None returns to the best.");
  module.def("set_num_threads", set_num_threads,
             "Sets the threads for NumPy arrays; 0 is one per core. Torch tensors use torch's.");
  module.def("check", check);
  module.def("torch_intercepts", [] {
    const Torch& torch = Torch::load();
    return torch.is_intercepted(torch.has_function_mode());
  });
  bind_pass(module);
  bind_project(module);
  bind_outline(module);
  bind_ops(module);
  bind_table(module);
  bind_guards(module);
}

}  // namespace rk::python
