// C++20 conveniences over the C API: tensor views that hold their own shape, and exceptions in
// place of statuses. The argument structs are the C API's, filled with designated initialisers.
#pragma once

#include <ropekit/project.h>
#include <ropekit/ropekit.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

namespace ropekit {

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};
inline constexpr DLDataType kFloat8E4M3{kDLFloat8_e4m3fn, 8, 1};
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

}  // namespace ropekit
