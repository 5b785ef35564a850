// C++20 conveniences over the C API: tensor views that hold their own shape, and exceptions in
// place of statuses. The argument structs are the C API's.
#pragma once

#include <ropekit/ops.h>
#include <ropekit/project.h>
#include <ropekit/ropekit.h>
#include <ropekit/table.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace ropekit {

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};
inline constexpr DLDataType kFloat8E4M3{kDLFloat8_e4m3fn, 8, 1};
inline constexpr DLDataType kFloat8E5M2{kDLFloat8_e5m2, 8, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};

inline constexpr DLDevice kCpu{kDLCPU, 0};
constexpr DLDevice cuda(int32_t index = 0) { return {kDLCUDA, index}; }

class Error : public std::runtime_error {
 public:
  Error(rk_status status, const char* message) : std::runtime_error(message), status_(status) {}
  rk_status status() const { return status_; }

 private:
  rk_status status_;
};

// For the result of any function of the C API.
inline void throw_on_failure(rk_status status) {
  if (status != RK_OK) throw Error(status, rk_last_error());
}

// A view of the caller's memory. Strides count elements; none means contiguous.
class Tensor {
 public:
  Tensor(const void* data, DLDataType dtype, std::vector<int64_t> shape,
         std::vector<int64_t> strides = {}, DLDevice device = kCpu)
      : shape_(std::move(shape)),
        strides_(std::move(strides)),
        tensor_{const_cast<void*>(data),
                device,
                static_cast<int32_t>(shape_.size()),
                dtype,
                shape_.data(),
                strides_.empty() ? nullptr : strides_.data(),
                0} {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error(RK_INVALID_VALUE, "Tensor: strides must have one entry for each axis of shape");
    }
  }

  // Takes the dtype from a pointer to float, double or a signed integer.
  template <typename T>
    requires std::is_signed_v<T>
  Tensor(const T* data, std::vector<int64_t> shape, std::vector<int64_t> strides = {},
         DLDevice device = kCpu)
      : Tensor(data, DLDataType{std::is_integral_v<T> ? kDLInt : kDLFloat, sizeof(T) * 8, 1},
               std::move(shape), std::move(strides), device) {}

  Tensor(const Tensor& other)
      : Tensor(other.tensor_.data, other.tensor_.dtype, other.shape_, other.strides_,
               other.tensor_.device) {}
  Tensor(Tensor&&) noexcept = default;
  Tensor& operator=(const Tensor& other) { return *this = Tensor(other); }
  Tensor& operator=(Tensor&&) noexcept = default;
  ~Tensor() = default;

  // Valid while this view lives, which is why a temporary does not convert.
  operator const DLTensor*() const& { return &tensor_; }
  operator const DLTensor*() const&& = delete;

 private:
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  DLTensor tensor_;
};

// Keeps one caller's GPU errors apart from another's: put get() in rk_context::errors.
class ErrorSink {
 public:
  ErrorSink() {
    rk_error_sink* sink = nullptr;
    throw_on_failure(rk_error_sink_create(&sink));
    sink_.reset(sink);
  }

  rk_error_sink* get() const { return sink_.get(); }
  void check() const { throw_on_failure(rk_check(get())); }

 private:
  std::unique_ptr<rk_error_sink, void (*)(rk_error_sink*)> sink_{nullptr, rk_error_sink_destroy};
};

inline void rope(const rk_rope_args& args, const rk_context& context = {}) {
  throw_on_failure(rk_rope(&args, &context));
}

inline void rope_append(const rk_rope_append_args& args, const rk_context& context = {}) {
  throw_on_failure(rk_rope_append(&args, &context));
}

inline void rms_norm(const rk_rms_norm_args& args, const rk_context& context = {}) {
  throw_on_failure(rk_rms_norm(&args, &context));
}

inline void gated_rms_norm(const rk_gated_rms_norm_args& args, const rk_context& context = {}) {
  throw_on_failure(rk_gated_rms_norm(&args, &context));
}

inline void project(const rk_project_args& args, const rk_context& context = {}) {
  throw_on_failure(rk_project(&args, &context));
}

// These four compute nothing, and return false, if `workspace` needs `bytes` of memory first.
[[nodiscard]] inline bool project_append(const rk_project_append_args& args,
                                         rk_workspace& workspace, const rk_context& context = {}) {
  throw_on_failure(rk_project_append(&args, &workspace, &context));
  return workspace.bytes == 0;
}

[[nodiscard]] inline bool rope_backward(const rk_rope_backward_args& args, rk_workspace& workspace,
                                        const rk_context& context = {}) {
  throw_on_failure(rk_rope_backward(&args, &workspace, &context));
  return workspace.bytes == 0;
}

[[nodiscard]] inline bool rms_norm_backward(const rk_rms_norm_backward_args& args,
                                            rk_workspace& workspace,
                                            const rk_context& context = {}) {
  throw_on_failure(rk_rms_norm_backward(&args, &workspace, &context));
  return workspace.bytes == 0;
}

[[nodiscard]] inline bool gated_rms_norm_backward(const rk_gated_rms_norm_backward_args& args,
                                                  rk_workspace& workspace,
                                                  const rk_context& context = {}) {
  throw_on_failure(rk_gated_rms_norm_backward(&args, &workspace, &context));
  return workspace.bytes == 0;
}

// Waits for the GPUs, then throws if a kernel met a bad position or slot.
inline void check() { throw_on_failure(rk_check(nullptr)); }

// ---- Tables ----

struct Frequencies {
  std::vector<float> values;  // one for each pair
  double attention_factor = 1;
  int64_t max_seq_len = 0;  // a longer sequence has other frequencies; 0 if none does
};

inline Frequencies frequencies(const rk_rope_parameters& parameters) {
  rk_frequency_info info{};
  throw_on_failure(rk_frequencies(&parameters, nullptr, 0, &info));
  std::vector<float> values(static_cast<size_t>(info.pairs));
  throw_on_failure(rk_frequencies(&parameters, values.data(), info.pairs, &info));
  return {std::move(values), info.attention_factor, info.max_seq_len};
}

inline void fill_table(const Frequencies& of, const DLTensor* cos, const DLTensor* sin,
                       const rk_context& context = {}) {
  throw_on_failure(rk_fill_table(of.values.data(), std::ssize(of.values), of.attention_factor, cos,
                                 sin, &context));
}

// For rk_positions::axis_map.
inline std::vector<uint8_t> axis_map(const std::vector<int64_t>& sections,
                                     bool interleaved = false) {
  size_t size = 0;  // a section that is left out of it is one that rk_axis_map refuses
  for (const int64_t columns : sections) {
    if (columns > 0 && columns <= RK_TABLE_MAX_PAIRS) size += static_cast<size_t>(columns);
  }
  std::vector<uint8_t> map(size);
  throw_on_failure(rk_axis_map(sections.data(), static_cast<int32_t>(sections.size()),
                               interleaved ? 1 : 0, map.data(), std::ssize(map)));
  return map;
}

// ---- Named operators ----

// {"axis", -1}, {"epsilon", 1e-6} or {"mrope_section", {16, 24, 24}}.
class Attribute {
 public:
  Attribute(std::string name, std::integral auto value)
      : name_(std::move(name)), i_(static_cast<int64_t>(value)) {}
  Attribute(std::string name, std::floating_point auto value)
      : name_(std::move(name)), type_(RK_ATTRIBUTE_FLOAT), f_(static_cast<double>(value)) {}
  Attribute(std::string name, std::vector<int64_t> values)
      : name_(std::move(name)), type_(RK_ATTRIBUTE_INTS), ints_(std::move(values)) {}

  // Valid while this lives.
  rk_attribute get() const {
    return {name_.c_str(),
            type_,
            static_cast<int32_t>(ints_.size()),
            i_,
            f_,
            ints_.empty() ? nullptr : ints_.data()};
  }

 private:
  std::string name_;
  int32_t type_ = RK_ATTRIBUTE_INT;
  int64_t i_ = 0;
  double f_ = 0;
  std::vector<int64_t> ints_;
};

// A named operator with its attributes. Make it once, outside a hot loop.
class Operator {
 public:
  using Tensors = std::vector<const DLTensor*>;  // null for one that is left out

  // `name` is any that rk_op_find takes.
  explicit Operator(const std::string& name, std::vector<Attribute> attributes = {})
      : schema_(rk_op_find(name.c_str())),
        owned_(std::make_shared<const std::vector<Attribute>>(std::move(attributes))) {
    if (schema_ == nullptr) {
      throw Error(RK_UNSUPPORTED, ("there is no operator named " + name).c_str());
    }
    for (const Attribute& attribute : *owned_) attributes_.push_back(attribute.get());
  }

  const rk_op_schema& schema() const { return *schema_; }

  void run(const Tensors& inputs, Tensors outputs, const rk_context& context = {}) const {
    if (outputs.size() > RK_OP_MAX_OUTPUTS) throw Error(RK_INVALID_VALUE, "too many outputs");
    uint32_t wanted = 0;
    for (size_t i = 0; i < outputs.size(); ++i) wanted |= outputs[i] != nullptr ? 1U << i : 0;
    const auto give = [](void* user, int32_t index, DLDataType, int32_t, const int64_t*) {
      const Tensors& given = *static_cast<const Tensors*>(user);
      return index < std::ssize(given) ? given[static_cast<size_t>(index)] : nullptr;
    };
    const rk_op_args args = arguments(inputs, wanted);
    throw_on_failure(rk_op_run(&args, give, &outputs, &context));
  }

  // Whether it would run, and the types and shapes of the outputs in the mask.
  rk_op_answer query(const Tensors& inputs, DLDeviceType device = kDLCPU,
                     uint32_t outputs = 1) const {
    const rk_op_args args = arguments(inputs, outputs);
    rk_op_answer answer{};
    throw_on_failure(rk_op_query(&args, device, &answer));
    return answer;
  }

 private:
  rk_op_args arguments(const Tensors& inputs, uint32_t outputs) const {
    return {schema_->name,
            inputs.data(),
            static_cast<int32_t>(inputs.size()),
            attributes_.data(),
            static_cast<int32_t>(attributes_.size()),
            outputs};
  }

  const rk_op_schema* schema_;
  std::shared_ptr<const std::vector<Attribute>> owned_;  // shared, so that copies stay valid
  std::vector<rk_attribute> attributes_;
};

}  // namespace ropekit
