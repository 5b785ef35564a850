#include "python/ndarray.h"

#include "python/named.h"

namespace rk::python {
namespace {

// What `__array_struct__` points to, as NumPy's array interface defines it.
struct ArrayInterface {
  static constexpr int kNativeOrder = 0x200;
  static constexpr int kWriteable = 0x400;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const Py_intptr_t* shape;
  const Py_intptr_t* strides;
  void* data;
};

DLDataType read_dtype(const char* name, nb::handle array, char kind, int item_size) {
  static const nb::handle dtype_key = intern("dtype");
  static const nb::handle type_key = intern("type");
  const auto bits = static_cast<uint8_t>(item_size * 8);
  if (kind == 'f' && item_size > 1) return {kDLFloat, bits, 1};
  if (kind == 'i') return {kDLInt, bits, 1};
  if (kind == 'u') return {kDLUInt, bits, 1};
  if (kind == 'b') return {kDLBool, bits, 1};

  // ml_dtypes' types differ only by name. `dtype.name` would run Python code.
  const nb::object dtype = attribute(array, dtype_key);
  const std::string_view type =
      reinterpret_cast<PyTypeObject*>(attribute(dtype, type_key).ptr())->tp_name;
  if (const auto named = dtype_named(type.substr(type.rfind('.') + 1))) return *named;
  raise(PyExc_TypeError, name, " has dtype ", to_text(dtype), ", which is not supported");
}

nb::object numpy_dtype(DLDataType dtype) {
  const bool built_in = dtype.code != kDLBfloat && dtype.code <= kDLBool;
  if (built_in) return nb::str(dtype_name(dtype));
  return nb::module_::import_("ml_dtypes").attr(dtype_name(dtype));
}

// Completes a tensor whose data, device and dtype are set.
template <typename Size, typename ByteStride>
void set_layout(const char* name, Array& array, int rank, const Size& size,
                const ByteStride& byte_stride) {
  if (rank > kMaxRank) {
    raise(PyExc_ValueError, name, " must have at most ", kMaxRank, " axes, got ", rank);
  }
  DLTensor& tensor = array.tensor;
  const int item_size = tensor.dtype.bits / 8;
  for (int axis = 0; axis < rank; ++axis) {
    array.shape[axis] = size(axis);
    const int64_t bytes = byte_stride(axis);
    if (bytes % item_size != 0 && array.shape[axis] > 1) {
      raise(PyExc_ValueError, name, " must have strides that are multiples of its item size ",
            item_size, ", got ", bytes, " bytes on axis ", axis);
    }
    array.strides[axis] = bytes / item_size;
  }
  tensor.ndim = rank;
  tensor.shape = array.shape.data();
  tensor.strides = array.strides.data();
  tensor.byte_offset = 0;
}

// A subclass such as np.memmap is only its memory. One with a mask, or with arithmetic of its own
// as quantities with units have, means something that its memory does not say.
void require_plain_values(const char* name, nb::handle object, nb::handle base) {
  const nb::handle type = object.type();
  if (type.is(base)) return;
  const nb::handle masked = loaded_module("numpy.ma"_name.interned);
  const nb::handle ufunc = "__array_ufunc__"_name.interned;
  if ((masked.is_valid() && nb::isinstance(object, masked.attr("MaskedArray"))) ||
      !attribute(type, ufunc).is(attribute(base, ufunc))) {
    raise(PyExc_TypeError, name, " must be a plain array, got a ", type_of(object),
          ", whose mask or arithmetic would be ignored");
  }
}

class NumPy final : public Framework {
 public:
  bool owns(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), array_type_) != 0 ||
           PyObject_TypeCheck(object.ptr(), scalar_type_) != 0;
  }

  void describe(const char* name, Array& array) const override {
    if (PyObject_TypeCheck(array.object.ptr(), array_type_) != 0) {
      require_plain_values(name, array.object, reinterpret_cast<PyObject*>(array_type_));
    }
    array.memory = attribute(array.object, struct_key_);
    const auto* view =
        static_cast<const ArrayInterface*>(PyCapsule_GetPointer(array.memory.ptr(), nullptr));
    if (view == nullptr) throw nb::python_error();
    array.tensor.dtype = read_dtype(name, array.object, view->kind, view->item_size);
    if ((view->flags & ArrayInterface::kNativeOrder) == 0) {
      raise(PyExc_TypeError, name, " must have native byte order, got dtype ",
            to_text(array.object.attr("dtype")));
    }
    if (array.written && (view->flags & ArrayInterface::kWriteable) == 0) {
      raise(PyExc_ValueError, name, " must be writable, got a read-only array");
    }
    array.tensor.data = view->data;
    array.tensor.device = {kDLCPU, 0};
    set_layout(
        name, array, view->rank, [&](int axis) { return view->shape[axis]; },
        [&](int axis) { return view->strides[axis]; });
  }

  nb::object empty_like(const Array& array) const override {
    return invoke(empty_like_, array.object);
  }

  nb::object empty(const Array*, DLDataType dtype, std::span<const int64_t> shape) const override {
    return invoke(empty_, to_tuple(shape), numpy_dtype(dtype));
  }

  void fill(rk_context&, DLDevice) const override {}

 private:
  nb::handle member(const char* name) const { return nb::getattr(module_, name).release(); }

  nb::handle module_ = nb::module_::import_("numpy").release();
  nb::handle empty_ = member("empty");
  nb::handle empty_like_ = member("empty_like");
  PyTypeObject* array_type_ = reinterpret_cast<PyTypeObject*>(member("ndarray").ptr());
  PyTypeObject* scalar_type_ = reinterpret_cast<PyTypeObject*>(member("generic").ptr());
  nb::handle struct_key_ = intern("__array_struct__");
};

class CuPy final : public Framework {
 public:
  bool owns(nb::handle object) const {
    const nb::handle module = loaded_module(name_);
    return module.is_valid() && nb::isinstance(object, attribute(module, ndarray_));
  }

  void describe(const char* name, Array& array) const override {
    require_plain_values(name, array.object, attribute(loaded_module(name_), ndarray_));
    const nb::object dtype = attribute(array.object, dtype_);
    array.tensor.dtype =
        read_dtype(name, array.object, nb::cast<const char*>(attribute(dtype, kind_))[0],
                   nb::cast<int>(attribute(dtype, itemsize_)));
    const nb::object data = attribute(array.object, data_);
    array.tensor.data = address(data);
    array.tensor.device = {kDLCUDA, nb::cast<int32_t>(attribute(data, device_id_))};
    const auto shape = nb::cast<nb::tuple>(attribute(array.object, shape_));
    const auto strides = nb::cast<nb::tuple>(attribute(array.object, strides_));
    set_layout(
        name, array, static_cast<int>(shape.size()),
        [&](int axis) { return nb::cast<int64_t>(shape[axis]); },
        [&](int axis) { return nb::cast<int64_t>(strides[axis]); });
  }

  nb::object empty_like(const Array& array) const override {
    return on(array.tensor.device, "empty_like", array.object);
  }

  nb::object empty(const Array* beside, DLDataType dtype,
                   std::span<const int64_t> shape) const override {
    return on(beside->tensor.device, "empty", to_tuple(shape), numpy_dtype(dtype));
  }

  void fill(rk_context& context, DLDevice device) const override {
    const nb::object cuda = attribute(loaded_module(name_), cuda_);
    context.stream =
        address(invoke(attribute(cuda, get_current_stream_), nb::int_(device.device_id)));
  }

 private:
  void* address(nb::handle object) const {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(attribute(object, ptr_)));
  }

  // Calls a function of CuPy with `device` current, as that is where it allocates.
  template <typename... Handles>
  nb::object on(DLDevice device, const char* function, const Handles&... arguments) const {
    const nb::handle module = loaded_module(name_);
    const nb::object scope = attribute(module, cuda_).attr("Device")(device.device_id);
    const auto leave = [&] { scope.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
    scope.attr("__enter__")();
    nb::object result;
    try {
      result = invoke(module.attr(function), arguments...);
    } catch (const nb::python_error&) {
      leave();
      throw;
    }
    leave();
    return result;
  }

  nb::handle name_ = intern("cupy");
  nb::handle ndarray_ = intern("ndarray");
  nb::handle cuda_ = intern("cuda");
  nb::handle get_current_stream_ = intern("get_current_stream");
  nb::handle dtype_ = intern("dtype");
  nb::handle kind_ = intern("kind");
  nb::handle itemsize_ = intern("itemsize");
  nb::handle data_ = intern("data");
  nb::handle ptr_ = intern("ptr");
  nb::handle device_id_ = intern("device_id");
  nb::handle shape_ = intern("shape");
  nb::handle strides_ = intern("strides");
};

template <typename T>
const T& instance() {
  static const T framework;
  return framework;
}

}  // namespace

const Framework& numpy() { return instance<NumPy>(); }
const Framework& cupy() { return instance<CuPy>(); }
bool is_numpy(nb::handle object) { return instance<NumPy>().owns(object); }
bool is_cupy(nb::handle object) { return instance<CuPy>().owns(object); }

}  // namespace rk::python
