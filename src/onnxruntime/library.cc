// The entry point of the custom-op library.

#include <map>
#include <mutex>

#include "onnxruntime/operator.h"

namespace rk::ort {
namespace {

// Stored models depend on these. A change of meaning needs a new version beside the old kernels.
constexpr const char* kDomain = "ropekit";
constexpr int kDomainVersion = 1;
// A model holds one function body per name, and ONNX Runtime 1.26 silently confuses overloads. So
// nodes that need different bodies use `name`, `name_2`, ... `name_16`, which share their kernels.
constexpr int kAliases = 16;

// The GPU kernels of a session share a sink. Its logger is all that identifies a session here.
std::shared_ptr<rk_error_sink> session_sink(const OrtApi& api, const OrtKernelInfo* info) {
  static std::mutex mutex;
  static std::map<const OrtLogger*, std::weak_ptr<rk_error_sink>> sinks;
  const OrtLogger* session = nullptr;
  check(api, api.KernelInfo_GetLogger(info, &session));
  const std::scoped_lock lock(mutex);
  std::erase_if(sinks, [](const auto& entry) { return entry.second.expired(); });
  auto sink = sinks[session].lock();
  if (!sink) {
    rk_error_sink* created = nullptr;
    check(rk_error_sink_create(&created));
    sink.reset(created, rk_error_sink_destroy);
    sinks[session] = sink;
  }
  return sink;
}

uint32_t named_outputs(const OrtApi& api, const OrtKernelInfo* info) {
  size_t count = 0;
  uint32_t mask = 0;
  check(api, api.KernelInfo_GetOutputCount(info, &count));
  for (size_t i = 0; i < count; ++i) {
    size_t bytes = 0;  // with the terminator
    check(api, api.KernelInfo_GetOutputName(info, i, nullptr, &bytes));
    if (bytes > 1) mask |= 1U << i;
  }
  return mask;
}

struct Node {
  const OrtApi& api;
  std::unique_ptr<Kernel> kernel;
  std::shared_ptr<rk_error_sink> errors;  // null on the CPU
  uint32_t host_inputs;
  uint32_t outputs;

  void compute(OrtKernelContext* context) const {
    try {
      Run run(api, context, errors.get(), host_inputs);
      kernel->compute(run, outputs);
    } catch (const Error& error) {
      // Kernels still in flight may report the same position again, to an innocent later run.
      if (errors && error.status() == RK_OUT_OF_RANGE) rk_check(errors.get());
      throw;
    }
  }
};

// One name of an operator, for one element type and one device.
struct Registration : OrtCustomOp {
  Registration(const OrtApi& api, const Operator& op, std::string name, ElementType type, bool gpu);

  const OrtApi& api;
  const Operator& op;
  std::string name;
  ElementType type;
  bool gpu;
};

const Registration& self(const OrtCustomOp* op) { return *static_cast<const Registration*>(op); }

Registration::Registration(const OrtApi& api, const Operator& op, std::string name,
                           ElementType type, bool gpu)
    : OrtCustomOp{}, api(api), op(op), name(std::move(name)), type(type), gpu(gpu) {
  using Op = const OrtCustomOp*;
  version = std::min<uint32_t>(kApiVersion, ORT_API_VERSION);
  GetName = [](Op op) { return self(op).name.c_str(); };
  GetStartVersion = GetEndVersion = [](Op) { return kDomainVersion; };
  GetExecutionProviderType = [](Op op) {
    return self(op).gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  GetInputTypeCount = [](Op op) { return self(op).op.inputs; };
  GetInputType = [](Op op, size_t i) {
    return i == self(op).op.typed_input ? self(op).type : kAnyType;
  };
  GetInputCharacteristic = [](Op op, size_t i) {
    const bool optional = (self(op).op.optional_inputs >> i & 1U) != 0;
    return optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
  };
  GetInputMemoryType = [](Op op, size_t i) {
    const bool host = self(op).gpu && (self(op).op.host_inputs >> i & 1U) != 0;
    return host ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  GetOutputTypeCount = [](Op op) { return self(op).op.outputs.size(); };
  GetOutputType = [](Op op, size_t i) {
    return self(op).op.outputs[i] == kAnyType ? self(op).type : self(op).op.outputs[i];
  };
  GetOutputCharacteristic = [](Op, size_t i) {
    return i == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  };
  InferOutputShapeFn = [](Op op, OrtShapeInferContext* context) -> OrtStatus* {
    const Registration& r = self(op);
    // What is wrong with the node is reported when its kernel is created or run.
    succeeded(r.api, to_status(r.api, [&] {
                Shapes shapes(r.api, context);
                r.op.create(Attributes(r.api, context))->infer(shapes);
              }));
    return nullptr;
  };
  CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** node) {
    const Registration& r = self(op);
    return to_status(r.api, [&] {
      *node = new Node{r.api, r.op.create(Attributes(r.api, info)),
                       r.gpu ? session_sink(r.api, info) : nullptr, r.op.host_inputs,
                       named_outputs(r.api, info)};
    });
  };
  KernelComputeV2 = [](void* opaque, OrtKernelContext* context) {
    const auto& node = *static_cast<const Node*>(opaque);
    return to_status(node.api, [&] { node.compute(context); });
  };
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
}

struct Domain {
  explicit Domain(const OrtApi& api) : operators(named_operators()) {
    operators.push_back(rope_operator());
    operators.push_back(rms_norm_operator());
    check(api, api.CreateCustomOpDomain(kDomain, &handle));
    for (const Operator& op : operators) {
      for (int alias = 1; alias <= kAliases; ++alias) {
        const std::string name = alias == 1 ? op.name : op.name + "_" + std::to_string(alias);
        for (const ElementType type : op.types) {
          for (const bool gpu : {false, true}) {
            if (gpu && rk_built_with_cuda() == 0) continue;
            Registration& added = registrations.emplace_back(api, op, name, type, gpu);
            check(api, api.CustomOpDomain_Add(handle, &added));
          }
        }
      }
    }
  }

  std::vector<Operator> operators;
  std::deque<Registration> registrations;
  OrtCustomOpDomain* handle = nullptr;
};

// A process may hold several runtimes. Never freed, since sessions may outlive static objects.
OrtCustomOpDomain* domain_of(const OrtApi& api) {
  static std::mutex mutex;
  static auto& domains = *new std::map<const OrtApi*, Domain>;
  const std::scoped_lock lock(mutex);
  return domains.try_emplace(&api, api).first->second.handle;
}

}  // namespace
}  // namespace rk::ort

extern "C" RK_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace rk::ort;
  const OrtApi* api = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "ropekit needs ONNX Runtime 1.26 or later");
  }
  return to_status(*api, [&] {
    // Options may be reused, and a domain that is added twice fails every later session.
    // An entry cannot be removed, so an empty one counts as absent.
    constexpr const char* kMarker = "ropekit.registered";
    size_t bytes = 0;  // with the terminator
    if (succeeded(*api, api->GetSessionConfigEntry(options, kMarker, nullptr, &bytes)) && bytes > 1)
      return;
    check(*api, api->AddCustomOpDomain(options, domain_of(*api)));
    check(*api, api->AddSessionConfigEntry(options, kMarker, "1"));
  });
}
