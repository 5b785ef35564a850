// The functions of torch's libraries that the binding calls, found by name at run time. Their
// Python counterparts would double the cost of a call, release the GIL, and run any function mode,
// such as that of torch.set_default_device, for each tensor.
#pragma once

#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>

#include "python/objects.h"

namespace rk::python {

class TorchAbi {
  // Converts to any function pointer.
  class Symbol {
   public:
    explicit Symbol(const char* name) {
      void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
      address_ = library != nullptr ? dlsym(library, name) : nullptr;
      if (address_ == nullptr) raise(PyExc_ImportError, "this torch does not export ", name);
    }

    template <typename Function>
    explicit operator Function*() const {
      return reinterpret_cast<Function*>(address_);
    }

   private:
    void* address_;
  };

  static int32_t constant(const char* name) { return static_cast<int32_t (*)()>(Symbol(name))(); }

 public:
  // The address of an at::Tensor, which is one pointer to its implementation.
  using Tensor = void* const*;
  // Returns 0 on success.
  template <typename T>
  using Getter = int32_t (*)(Tensor, T*);
  using Range = void (*)(int64_t begin, int64_t end, void* closure);
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Range, void* closure);

  struct Type {
    int32_t code;
    DLDataType dtype;
  };

  // The stable C ABI.
  int32_t cpu = constant("aoti_torch_device_type_cpu");
  int32_t cuda = constant("aoti_torch_device_type_cuda");
  int32_t strided = constant("aoti_torch_layout_strided");
  std::array<Type, 6> common_types{{
      {constant("aoti_torch_dtype_bfloat16"), {kDLBfloat, 16, 1}},
      {constant("aoti_torch_dtype_float32"), {kDLFloat, 32, 1}},
      {constant("aoti_torch_dtype_float16"), {kDLFloat, 16, 1}},
      {constant("aoti_torch_dtype_int64"), {kDLInt, 64, 1}},
      {constant("aoti_torch_dtype_int32"), {kDLInt, 32, 1}},
      {constant("aoti_torch_dtype_float8_e4m3fn"), {kDLFloat8_e4m3fn, 8, 1}},
  }};
  Getter<int32_t> layout{Symbol("aoti_torch_get_layout")};
  Getter<int32_t> dtype{Symbol("aoti_torch_get_dtype")};
  Getter<int32_t> device_type{Symbol("aoti_torch_get_device_type")};
  Getter<int32_t> device_index{Symbol("aoti_torch_get_device_index")};
  Getter<int64_t> rank{Symbol("aoti_torch_get_dim")};
  Getter<int64_t*> sizes{Symbol("aoti_torch_get_sizes")};
  Getter<int64_t*> strides{Symbol("aoti_torch_get_strides")};
  Getter<void*> data{Symbol("aoti_torch_get_data_ptr")};
  bool (*is_grad_enabled)(){Symbol("aoti_torch_grad_mode_is_enabled")};
  int32_t (*num_threads)(uint32_t*){Symbol("torch_get_num_threads")};
  ParallelFor parallel_for{Symbol("torch_parallel_for")};

  // The C++ API, for what that lacks.
  bool (*is_key_included)(uint16_t key){
      Symbol("_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE")};
  bool (*requires_grad)(const void* implementation){
      Symbol("_ZNK3c1010TensorImpl13requires_gradEv")};
  bool (*is_neg)(Tensor){Symbol("_ZN2at6native6is_negERKNS_6TensorE")};
  bool (*is_inference)(Tensor){Symbol("_ZN2at6native12is_inferenceERKNS_6TensorE")};
  void (*bump_version)(Tensor){Symbol("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")};
};

}  // namespace rk::python
