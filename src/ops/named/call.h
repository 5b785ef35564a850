// What a named operator sees of a call. Each operator is one function that checks its contract,
// declares its outputs, returns if the call only asks, and otherwise describes its work.
#pragma once

#include <ropekit/ops.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <optional>
#include <span>

#include "core/error.h"
#include "core/pass.h"
#include "core/tensor.h"
#include "dispatch/backend.h"

namespace rk::ops {

// A query may not know a size. A check on it passes, and is made when the operator runs.
inline constexpr int64_t kUnknown = RK_UNKNOWN;
constexpr bool known(int64_t size) { return size != kUnknown; }
constexpr bool agree(int64_t a, int64_t b) { return !known(a) || !known(b) || a == b; }
int64_t times(int64_t a, int64_t b);
// Fails if one token has more elements than a pass takes. Both then fit in 32 bits.
void check_token_size(int64_t heads, int64_t width);

// Prints sizes with "?" for the unknown ones.
struct Sizes {
  std::span<const int64_t> sizes;
};
std::ostream& operator<<(std::ostream& out, Sizes sizes);

class Input {
 public:
  Input() = default;
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  void set(const char* name, const DLTensor* tensor, bool asking);

  explicit operator bool() const { return tensor_.has_value(); }
  // In a query this is a scalar stand-in: only its name and dtype mean anything.
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only optional inputs can be absent
  const Tensor& operator*() const { return *tensor_; }
  const Tensor* operator->() const { return &**this; }

  int rank() const { return given_->ndim; }
  bool ranked() const { return known(rank()); }
  // A negative axis counts from the end.
  int64_t size(int axis) const {
    return ranked() ? given_->shape[axis < 0 ? axis + rank() : axis] : kUnknown;
  }
  Sizes shape() const { return {{given_->shape, static_cast<size_t>(ranked() ? rank() : 0)}}; }
  // The first element if the host can read it, or null.
  const void* host_value() const;

  bool may_be(std::initializer_list<int64_t> sizes) const;
  bool may_be_scalar() const { return may_be({}) || may_be({1}); }
  bool may_be_one_value() const;  // of any rank
  // `layout` says in words what is expected, as in "[batch, tokens]".
  void require_rank(int low, int high, const char* layout) const;
  void require_shape(std::initializer_list<int64_t> sizes, const char* layout) const;
  void require_shape_of(const Input& other) const;

 private:
  const DLTensor* given_ = nullptr;
  DLTensor stand_in_;
  std::optional<Tensor> tensor_;
};

// One size of an output: `factor` times the first input's sizes along a mask of axes.
struct Extent {
  int64_t factor;
  uint32_t axes;

  static constexpr Extent fixed(int64_t size) { return {size, 0}; }
  static constexpr Extent of(int axis) { return {1, 1U << axis}; }
  constexpr Extent operator*(Extent other) const {
    return {factor * other.factor, axes | other.axes};
  }
};

class OutputShape {
 public:
  OutputShape(std::initializer_list<Extent> extents);
  static OutputShape like(const Input& first);
  // Replaces the sizes from `axis` on, where the rank is known. A negative axis counts from the
  // end.
  OutputShape& replace_from(int axis, Extent extent);

  int rank() const { return rank_; }
  Extent operator[](int axis) const { return extents_[axis]; }

 private:
  int rank_ = 0;
  std::array<Extent, RK_OP_MAX_RANK> extents_;
};

class Call {
 public:
  // To run.
  Call(const rk_op_schema& schema, const rk_op_args& args, rk_op_allocate allocate, void* user,
       const rk_context* context);
  // To ask.
  Call(const rk_op_schema& schema, const rk_op_args& args, DLDeviceType device,
       rk_op_answer& answer);

  bool asking() const { return answer_ != nullptr; }
  const Input& input(int index) const { return inputs_[index]; }
  Device device() const { return {device_, &context_}; }

  // Attributes, by name. Each fails unless the value is of the kind it names.
  int64_t integer(const char* name) const { return attribute(name).i; }
  int64_t non_negative(const char* name) const;
  bool flag(const char* name) const;
  float finite(const char* name) const;
  float epsilon() const;
  std::span<const int64_t> integers(const char* name) const;
  // prefill_numerics: the host input at `index` if there is one, or else the attribute.
  bool prefill_numerics(int index);

  bool wants(int output) const { return output == 0 || (args_.outputs >> output & 1) != 0; }
  // Allocates the output, and returns it unless it is not wanted or the call only asks.
  const Tensor* output(int index, DType dtype, const OutputShape& shape);
  // Only a query listens.
  void forbid_capture(const char* reason);

  // Fails if `out`, an output that no pass describes whole, overlaps another of the call's tensors.
  void require_apart(const Tensor& out) const;
  void run(Pass& pass) const;

 private:
  void read_inputs();
  void read_attributes();
  const rk_attribute& attribute(const char* name) const;

  const rk_op_schema& schema_;
  const rk_op_args& args_;
  rk_op_allocate allocate_ = nullptr;
  void* user_ = nullptr;
  const rk_context& context_;
  rk_op_answer* answer_ = nullptr;
  DLDevice device_{kDLCPU, 0};
  std::array<const rk_attribute*, RK_OP_MAX_ATTRIBUTES> attributes_{};
  std::array<Input, RK_OP_MAX_INPUTS> inputs_;
  std::array<std::optional<Tensor>, RK_OP_MAX_OUTPUTS> outputs_;
};

struct Operator {
  rk_op_schema schema;
  void (*body)(Call& call);
};

// For writing schemas.
constexpr rk_attribute int_attribute(const char* name, int64_t value = 0) noexcept {
  return {.name = name, .type = RK_ATTRIBUTE_INT, .i = value};
}
constexpr rk_attribute float_attribute(const char* name, double value) noexcept {
  return {.name = name, .type = RK_ATTRIBUTE_FLOAT, .f = value};
}
template <typename... Index>
constexpr uint32_t mask(Index... index) noexcept {
  return ((1U << index) | ...);
}

}  // namespace rk::ops
