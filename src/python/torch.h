// Torch tensors, reached through DLPack's exchange API and through names found at run time, so that
// one build serves every torch from 2.10.
#pragma once

#include <array>
#include <cstdint>

#include "python/array.h"
#include "python/torch_abi.h"

namespace rk::python {

class Torch final : public Framework {
 public:
  // Null unless the program has imported torch. known() does not look again.
  static const Torch* find();
  static const Torch* known() { return instance_; }

  bool is_tensor(nb::handle object) const { return PyObject_TypeCheck(object.ptr(), tensor_) != 0; }
  bool is_plain(nb::handle object) const {
    return Py_TYPE(object.ptr()) == tensor_ || Py_TYPE(object.ptr()) == parameter_;
  }

  // Whether a tracer, a transform or a dispatch mode expects to see this thread's operators.
  bool is_intercepted() const;
  bool is_grad_enabled() const { return abi_.is_grad_enabled(); }
  // Like describe(), but returns false for a tensor that only the dispatcher can handle.
  bool try_describe(Array& array, bool grad_enabled) const;
  // Tells autograd that the tensor has changed.
  void bump_version(nb::handle tensor) const;

  void describe(const char* name, Array& array) const override;
  nb::object empty_like(const Array& array) const override;
  nb::object empty(DLDataType dtype, std::span<const int64_t> shape,
                   DLDevice device) const override;
  void fill(rk_context& context, DLDevice device) const override;

 private:
  explicit Torch(nb::handle module);

  TorchAbi::Tensor native(nb::handle tensor) const {
    return reinterpret_cast<TorchAbi::Tensor>(reinterpret_cast<char*>(tensor.ptr()) +
                                              native_offset_);
  }
  bool lend_common(Array& array) const;
  bool lend(Array& array) const;
  nb::object dtype_object(DLDataType dtype) const;
  nb::object empty_strided(DLDataType dtype, std::span<const int64_t> shape,
                           std::span<const int64_t> strides, DLDevice device) const;

  static inline const Torch* instance_ = nullptr;

  nb::handle module_;
  PyTypeObject* tensor_;
  PyTypeObject* parameter_;
  const DLPackExchangeAPI* exchange_;

  TorchAbi abi_;
  size_t native_offset_;
  std::array<uint16_t, 6> intercepting_keys_;
  std::array<nb::handle, 3> compute_types_;  // as the first of abi_.common_types
  nb::handle forward_ad_, forward_level_, empty_cpu_, empty_cuda_, current_device_;
};

}  // namespace rk::python
