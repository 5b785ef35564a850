// The list of named operators, and the C API over it.
#include <ropekit/ops.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "core/error.h"
#include "ops/named/call.h"

namespace rk::ops {

extern const Operator kRotaryEmbedding, kContribRotaryEmbedding, kMRotaryEmbedding, kRmsNormRotary,
    kBranchwiseRmsNorm, kRmsNormalization, kSimplifiedLayerNormalization,
    kSkipSimplifiedLayerNormalization, kRotaryStride, kRange, kIsInf, kIsNan;

namespace {

constexpr std::array kOperators = {
    &kRotaryEmbedding,
    &kContribRotaryEmbedding,
    &kMRotaryEmbedding,
    &kRmsNormRotary,
    &kBranchwiseRmsNorm,
    &kRmsNormalization,
    &kSimplifiedLayerNormalization,
    &kSkipSimplifiedLayerNormalization,
    &kRotaryStride,
    &kRange,
    &kIsInf,
    &kIsNan,
};

// "Name" or "domain.Name". Where two domains share a name, the standard one is listed first.
const Operator* find_in_onnx(std::string_view name) {
  const size_t dot = name.rfind('.');
  const bool bare = dot == std::string_view::npos;
  for (const Operator* op : kOperators) {
    const rk_op_schema& schema = op->schema;
    if (schema.onnx_name == nullptr || name.substr(bare ? 0 : dot + 1) != schema.onnx_name)
      continue;
    const char* domain = schema.onnx_domain[0] == '\0' ? "ai.onnx" : schema.onnx_domain;
    if (bare || name.substr(0, dot) == domain) return op;
  }
  return nullptr;
}

const Operator* find(const char* name) {
  if (name == nullptr) return nullptr;
  // A caller that passes a schema's own name pays for no comparison of text.
  for (const Operator* op : kOperators) {
    if (op->schema.name == name) return op;
  }
  for (const Operator* op : kOperators) {
    if (std::strcmp(op->schema.name, name) == 0) return op;
  }
  return find_in_onnx(name);
}

// Calls body(op), and names the operator in any message.
template <typename Body>
rk_status with_operator(const char* function, const rk_op_args* args, const Body& body) {
  const Operator* op = args != nullptr ? find(args->name) : nullptr;
  return guarded(op != nullptr ? op->schema.name : function, [&] {
    require(args != nullptr && args->name != nullptr, "args or its name is null");
    if (op == nullptr) fail(RK_UNSUPPORTED, "there is no operator named ", args->name);
    body(*op);
  });
}

}  // namespace
}  // namespace rk::ops

using rk::ops::Call;
using rk::ops::Operator;

const rk_op_schema* rk_op_at(int32_t index) {
  using rk::ops::kOperators;
  return index >= 0 && index < std::ssize(kOperators) ? &kOperators[index]->schema : nullptr;
}

const rk_op_schema* rk_op_find(const char* name) {
  const Operator* op = rk::ops::find(name);
  return op != nullptr ? &op->schema : nullptr;
}

rk_status rk_op_run(const rk_op_args* args, rk_op_allocate allocate, void* user,
                    const rk_context* context) {
  return rk::ops::with_operator("rk_op_run", args, [&](const Operator& op) {
    Call call(op.schema, *args, allocate, user, context);
    op.body(call);
  });
}

rk_status rk_op_query(const rk_op_args* args, DLDeviceType device, rk_op_answer* answer) {
  if (args == nullptr || answer == nullptr) {
    return rk::guarded("rk_op_query", [] { rk::fail(RK_INVALID_VALUE, "args or answer is null"); });
  }
  *answer = {};
  const rk_status status = rk::ops::with_operator("rk_op_query", args, [&](const Operator& op) {
    Call call(op.schema, *args, device, *answer);
    op.body(call);
  });
  if (status == RK_OK) {
    answer->supported = 1;
    answer->capturable = answer->capture_reason[0] == '\0' ? 1 : 0;
  } else {
    *answer = {.status = status};
    std::snprintf(answer->reason, sizeof answer->reason, "%s", rk_last_error());
    std::memcpy(answer->capture_reason, answer->reason, sizeof answer->reason);
  }
  return RK_OK;
}
