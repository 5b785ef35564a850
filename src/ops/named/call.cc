#include "ops/named/call.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <ostream>
#include <string>

#include "core/overlap.h"
#include "dispatch/run.h"

namespace rk::ops {
namespace {

bool has(uint32_t mask, int index) { return (mask >> index & 1) != 0; }

// The linker merges equal literals, so an operator's own names match by address.
bool same_name(const char* a, const char* b) {
  return a == b || (a[0] == b[0] && std::strcmp(a, b) == 0);
}

int find_attribute(const rk_op_schema& schema, const char* name) {
  for (int i = 0; i < RK_OP_MAX_ATTRIBUTES && schema.attributes[i].name != nullptr; ++i) {
    if (same_name(schema.attributes[i].name, name)) return i;
  }
  std::string names;
  for (const rk_attribute& attribute : schema.attributes) {
    if (attribute.name != nullptr)
      names += (names.empty() ? "" : ", ") + std::string(attribute.name);
  }
  fail(RK_INVALID_VALUE, "unknown attribute ", name, "; expected ", names.empty() ? "none" : names);
}

const char* type_name(int32_t type) {
  switch (type) {
    case RK_ATTRIBUTE_INT:
      return "an integer";
    case RK_ATTRIBUTE_FLOAT:
      return "a float";
    case RK_ATTRIBUTE_INTS:
      return "a list of integers";
    default:
      return "a value of unknown type";
  }
}

// A `type` that was left out is RK_ATTRIBUTE_INT, which would turn any other value into 0.
void require_value_of_its_type(const rk_attribute& given) {
  // In the order of rk_attribute_type.
  const std::array is_set = {given.i != 0, given.f != 0, given.ints != nullptr};
  constexpr std::array kFields = {".i", ".f", ".ints"};
  constexpr std::array kTypes = {"RK_ATTRIBUTE_INT", "RK_ATTRIBUTE_FLOAT", "RK_ATTRIBUTE_INTS"};
  if (given.type < 0 || given.type > RK_ATTRIBUTE_INTS || is_set[given.type]) return;
  for (size_t other = 0; other < is_set.size(); ++other) {
    if (!is_set[other]) continue;
    fail(RK_INVALID_TYPE, given.name, " has its value in ", kFields[other],
         ", so its .type must be ", kTypes[other], ", got ", kTypes[given.type]);
  }
}

int64_t evaluate(Extent extent, const Input& first) {
  int64_t size = extent.factor;
  for (uint32_t axes = extent.axes; axes != 0; axes &= axes - 1) {
    size = times(size, first.size(std::countr_zero(axes)));
  }
  return size;
}

}  // namespace

int64_t times(int64_t a, int64_t b) {
  if (!known(a) || !known(b)) return kUnknown;
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "the size ", a, " x ", b, " overflows 64 bits");
  return product;
}

void check_token_size(int64_t heads, int64_t width) {
  require(times(std::max<int64_t>(heads, 1), std::max<int64_t>(width, 1)) <= kMaxTokenElements,
          "heads x width must be at most 2^30, got ", Sizes{std::array{heads, width}});
}

std::ostream& operator<<(std::ostream& out, Sizes sizes) {
  const char* separator = "";
  out << '[';
  for (const int64_t size : sizes.sizes) {
    out << separator << (known(size) ? std::to_string(size) : "?");
    separator = ", ";
  }
  return out << ']';
}

void Input::set(const char* name, const DLTensor* tensor, bool asking) {
  given_ = tensor;
  require(tensor->ndim <= RK_OP_MAX_RANK, name, " must have at most ", int{RK_OP_MAX_RANK},
          " axes, got ", tensor->ndim);
  if (asking) {
    require(tensor->ndim >= kUnknown && (tensor->ndim <= 0 || tensor->shape != nullptr), name,
            " must have a shape or an unknown rank");
    require(std::ranges::all_of(shape().sizes, [](int64_t size) { return size >= kUnknown; }), name,
            " has a negative size: ", shape());
    static int64_t never_read = 0;
    stand_in_ = {.data = &never_read, .device = {kDLCPU, 0}, .dtype = tensor->dtype};
  }
  tensor_.emplace(name, asking ? &stand_in_ : tensor);
}

const void* Input::host_value() const {
  const auto type = *reinterpret_cast<const int32_t*>(&given_->device.device_type);
  if (given_->data == nullptr || (type != kDLCPU && type != kDLCUDAHost)) return nullptr;
  return static_cast<const char*>(given_->data) + given_->byte_offset;
}

bool Input::may_be(std::initializer_list<int64_t> sizes) const {
  return !ranked() || std::ranges::equal(shape().sizes, sizes, agree);
}

bool Input::may_be_one_value() const {
  return std::ranges::all_of(shape().sizes, [](int64_t size) { return agree(size, 1); });
}

void Input::require_rank(int low, int high, const char* layout) const {
  require(!ranked() || (rank() >= low && rank() <= high), (*this)->name(), " must be ", layout,
          ", got shape ", shape());
}

void Input::require_shape(std::initializer_list<int64_t> sizes, const char* layout) const {
  require(may_be(sizes), (*this)->name(), " must be ", layout, " = ", Sizes{sizes}, ", got ",
          shape());
}

void Input::require_shape_of(const Input& other) const {
  require(
      !ranked() || !other.ranked() || std::ranges::equal(shape().sizes, other.shape().sizes, agree),
      (*this)->name(), " must have the shape of ", other->name(), ", ", other.shape(), ", got ",
      shape());
}

OutputShape::OutputShape(std::initializer_list<Extent> extents)
    : rank_(static_cast<int>(extents.size())) {
  std::ranges::copy(extents, extents_.begin());
}

OutputShape OutputShape::like(const Input& first) {
  OutputShape shape({});
  shape.rank_ = first.rank();
  for (int axis = 0; axis < shape.rank_; ++axis) shape.extents_[axis] = Extent::of(axis);
  return shape;
}

OutputShape& OutputShape::replace_from(int axis, Extent extent) {
  if (!known(rank_)) return *this;
  std::fill(&extents_[axis < 0 ? axis + rank_ : axis], extents_.data() + rank_, extent);
  return *this;
}

Call::Call(const rk_op_schema& schema, const rk_op_args& args, rk_op_allocate allocate, void* user,
           const rk_context* context)
    : schema_(schema),
      args_(args),
      allocate_(allocate),
      user_(user),
      context_(context_or_default(context)) {
  read_inputs();
  device_ = inputs_[0]->device();
  for (int i = 1; i < args.input_count; ++i) {
    const Input& input = inputs_[i];
    if (!input || (has(schema.host_inputs, i) && input.host_value() != nullptr)) continue;
    input->require_device_of(*inputs_[0]);
  }
  require_backend(device_);
  read_attributes();
}

Call::Call(const rk_op_schema& schema, const rk_op_args& args, DLDeviceType device,
           rk_op_answer& answer)
    : schema_(schema),
      args_(args),
      context_(context_or_default(nullptr)),
      answer_(&answer),
      device_{device, 0} {
  if (device != kDLCPU && device != kDLCUDA) {
    fail(RK_UNSUPPORTED, "the device must be the CPU or CUDA, got DLPack device type ",
         int{device});
  }
  require_backend(device_);
  if (device == kDLCPU) forbid_capture("work on the CPU is not part of a CUDA graph");
  read_inputs();
  read_attributes();
}

void Call::read_inputs() {
  const auto count = std::ranges::find(schema_.inputs, nullptr) - schema_.inputs;
  require(args_.input_count >= 0 && args_.input_count <= count, "expected at most ", count,
          " inputs, got ", args_.input_count);
  require(args_.input_count == 0 || args_.inputs != nullptr, "inputs is null");
  for (int i = 0; i < count; ++i) {
    if (i < args_.input_count && args_.inputs[i] != nullptr) {
      inputs_[i].set(schema_.inputs[i], args_.inputs[i], asking());
    } else {
      require(has(schema_.optional_inputs, i), schema_.inputs[i], " is required");
    }
  }
  const auto outputs = std::ranges::find(schema_.outputs, nullptr) - schema_.outputs;
  require(args_.outputs >> outputs == 0, "there is no output ", std::bit_width(args_.outputs) - 1,
          ": the last is ", outputs - 1);
}

void Call::read_attributes() {
  require(args_.attribute_count == 0 || (args_.attribute_count > 0 && args_.attributes != nullptr),
          "attributes is null, or its count is negative");
  for (const rk_attribute& given : std::span(args_.attributes, args_.attribute_count)) {
    require(given.name != nullptr, "an attribute has no name");
    const int index = find_attribute(schema_, given.name);
    const int32_t type = schema_.attributes[index].type;
    require_value_of_its_type(given);
    if (given.type != type && (type != RK_ATTRIBUTE_FLOAT || given.type != RK_ATTRIBUTE_INT)) {
      fail(RK_INVALID_TYPE, given.name, " must be ", type_name(type), ", got ",
           type_name(given.type));
    }
    require(
        type != RK_ATTRIBUTE_INTS || given.count == 0 || (given.count > 0 && given.ints != nullptr),
        given.name, " is null, or its count is negative");
    require(attributes_[index] == nullptr, given.name, " is given twice");
    attributes_[index] = &given;
  }
  for (int i = 0; i < RK_OP_MAX_ATTRIBUTES; ++i) {
    if (attributes_[i] != nullptr) continue;
    require(!has(schema_.required_attributes, i), schema_.attributes[i].name, " is required");
    attributes_[i] = &schema_.attributes[i];
  }
}

const rk_attribute& Call::attribute(const char* name) const {
  return *attributes_[find_attribute(schema_, name)];
}

int64_t Call::non_negative(const char* name) const {
  const int64_t value = integer(name);
  require(value >= 0, name, " must not be negative, got ", value);
  return value;
}

bool Call::flag(const char* name) const {
  const int64_t value = integer(name);
  require(value == 0 || value == 1, name, " must be 0 or 1, got ", value);
  return value == 1;
}

float Call::finite(const char* name) const {
  const rk_attribute& given = attribute(name);
  const double value = given.type == RK_ATTRIBUTE_INT ? static_cast<double>(given.i) : given.f;
  require(std::isfinite(static_cast<float>(value)), name, " must be finite in float32, got ",
          value);
  return static_cast<float>(value);
}

float Call::epsilon() const {
  const float value = finite("epsilon");
  require(value >= 0, "epsilon must not be negative, got ", value);
  return value;
}

std::span<const int64_t> Call::integers(const char* name) const {
  const rk_attribute& given = attribute(name);
  return {given.ints, static_cast<size_t>(given.count)};
}

bool Call::prefill_numerics(int index) {
  const bool fallback = flag("prefill_numerics");
  const Input& mode = inputs_[index];
  if (!mode) return fallback;
  mode->require_dtype(DType::kInt32);
  require(mode.may_be_one_value(), "prefill_numerics must be one value, got shape ", mode.shape());
  if (mode.host_value() == nullptr) {
    require(asking(), "prefill_numerics must be in host memory, got a GPU tensor");
    forbid_capture(
        "prefill_numerics is read on the host, so a replay would keep the captured value; make it "
        "a constant");
    return fallback;
  }
  int32_t value = 0;
  std::memcpy(&value, mode.host_value(), sizeof value);
  require(value == 0 || value == 1, "prefill_numerics must be 0 or 1, got ", value);
  return value == 1;
}

const Tensor* Call::output(int index, DType dtype, const OutputShape& shape) {
  if (!wants(index)) return nullptr;
  const int rank = shape.rank();
  std::array<int64_t, RK_OP_MAX_RANK> sizes;
  for (int axis = 0; axis < rank; ++axis) sizes[axis] = evaluate(shape[axis], inputs_[0]);
  if (asking()) {
    rk_op_output& declared = answer_->outputs[index];
    declared.dtype = to_dlpack(dtype);
    declared.rank = rank;
    for (int axis = 0; axis < rank; ++axis) {
      declared.shape[axis] = sizes[axis];
      declared.factor[axis] = shape[axis].factor;
      declared.axes[axis] = shape[axis].axes;
    }
    return nullptr;
  }

  const char* name = schema_.outputs[index];
  const Shape expected{{sizes.data(), static_cast<size_t>(rank)}};
  require(allocate_ != nullptr, "allocate is null");
  const DLTensor* allocated = allocate_(user_, index, to_dlpack(dtype), rank, sizes.data());
  if (allocated == nullptr) {
    fail(RK_OUT_OF_MEMORY, "cannot allocate ", name, ", ", dtype, " ", expected);
  }
  const Tensor& tensor = outputs_[index].emplace(name, allocated);
  tensor.require_dtype(dtype);
  require(tensor.shape() == expected, name, " must have shape ", expected, ", got ",
          tensor.shape());
  if (has(schema_.host_inputs, 0) && inputs_[0].host_value() != nullptr) {
    device_ = tensor.device();
    require_backend(device_);
  } else {
    tensor.require_device_of(*inputs_[0]);
  }
  return &tensor;
}

void Call::forbid_capture(const char* reason) {
  if (!asking() || answer_->capture_reason[0] != '\0') return;
  std::snprintf(answer_->capture_reason, sizeof answer_->capture_reason, "%s", reason);
}

void Call::require_apart(const Tensor& out) const {
  for (const Input& input : inputs_) {
    if (input) reject_overlap(out, *input);
  }
  for (const std::optional<Tensor>& other : outputs_) {
    if (other && &*other != &out) reject_overlap(out, *other);
  }
}

void Call::run(Pass& pass) const { rk::run(pass, device()); }

}  // namespace rk::ops
