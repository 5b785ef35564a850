// Torch tensors. One build serves every torch from 2.10, because it reaches torch in three ways
// only: DLPack's exchange API for memory and streams, the stable C ABI for threads and the grad
// mode, and Python calls for the rest.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "python/array.h"

namespace rk::python {

class Torch final : public Framework {
 public:
  // Null unless `object` is a tensor, so that a torch too old for us troubles no other arrays.
  static const Torch* of(nb::handle object);
  // Null until a tensor has been seen.
  static const Torch* known() { return instance_; }
  static const Torch& load();

  bool is_plain(nb::handle object) const {
    return Py_TYPE(object.ptr()) == tensor_ || Py_TYPE(object.ptr()) == parameter_;
  }

  // Whether a __torch_function__ mode, such as that of torch.set_default_device, is active.
  bool has_function_mode() const;
  // Whether a tracer, a transform or a dispatch mode expects to see this thread's operators.
  bool is_intercepted(bool function_mode) const;
  bool is_grad_enabled() const { return is_grad_enabled_(); }
  // Like describe(), but returns false for a tensor that only the dispatcher can handle.
  bool try_describe(Array& array, bool grad_enabled) const;
  // Tells autograd that the tensors have changed.
  void bump_versions(std::span<PyObject* const> tensors) const;

  // Keeps our own Python calls, several for each tensor, from running any __torch_function__.
  class NoOverrides {
   public:
    NoOverrides() = default;
    NoOverrides(const NoOverrides&) = delete;
    NoOverrides& operator=(const NoOverrides&) = delete;
    ~NoOverrides();
    void enter(const Torch& torch);  // lasts until destruction

   private:
    nb::object exit_;
  };

  void describe(const char* name, Array& array) const override;
  void describe_new(Array& array) const override;
  nb::object empty_like(const Array& array) const override;
  nb::object empty(const Array* beside, DLDataType dtype,
                   std::span<const int64_t> shape) const override;
  void fill(rk_context& context, DLDevice device) const override;

 private:
  explicit Torch(nb::handle module);

  bool lend(Array& array) const;
  bool is_negated(nb::handle tensor) const;
  bool lacks_memory(const Array& array) const;
  nb::handle direct_allocator(DLDevice device) const;

  static inline const Torch* instance_ = nullptr;

  nb::handle module_;
  PyTypeObject* tensor_;
  PyTypeObject* parameter_;
  const DLPackExchangeAPI* exchange_;

  bool (*is_grad_enabled_)();
  int32_t (*get_num_threads_)(uint32_t* count);
  void* parallel_for_;

  nb::handle requires_grad_, is_neg_, storage_offset_, increment_version_;
  nb::handle empty_like_, new_empty_strided_;
  nb::handle empty_on_cpu_, empty_on_gpu_, current_gpu_;  // null where torch lacks them
  std::array<nb::handle, dtypes::kEntries.size()> dtypes_;
  nb::handle has_function_mode_, disable_torch_function_;
  std::array<nb::handle, 3> interception_probes_;
  nb::handle is_key_included_, pre_dispatch_key_, forward_ad_;
};

}  // namespace rk::python
