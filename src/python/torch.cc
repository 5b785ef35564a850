#include "python/torch.h"

#include <dlfcn.h>

#include <algorithm>
#include <string>

#include "python/named.h"

namespace rk::python {
namespace {

// A dotted name under `object`, kept for the life of the process.
nb::handle lookup(nb::handle object, const char* path) {
  return nb::module_::import_("operator").attr("attrgetter")(path)(object).release();
}

// The same, or null if there is none.
nb::handle lookup_optional(nb::handle object, const char* path) {
  try {
    return lookup(object, path);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_AttributeError)) throw;
    return {};
  }
}

// A function of torch's stable C ABI. Finding it at run time spares the build a copy of torch.
void* stable_function(const char* name) {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* address = library != nullptr ? dlsym(library, name) : nullptr;
  if (address == nullptr) raise(PyExc_ImportError, "this torch does not export ", name);
  return address;
}

const DLPackExchangeAPI* exchange_api(nb::handle module) {
  const nb::object capsule =
      nb::getattr(module.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) {
    raise(PyExc_ImportError, "ropekit needs torch 2.10 or later, got ",
          to_text(module.attr("__version__")));
  }
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  if (header == nullptr) {
    raise(PyExc_ImportError, "this torch does not offer DLPack ", DLPACK_MAJOR_VERSION);
  }
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

// An rk_parallel_for whose `pool` is torch_parallel_for.
void run_on_torch_pool(void* pool, int64_t count, void (*task)(void*, int64_t), void* closure) {
  using Range = void (*)(int64_t begin, int64_t end, void* closure);
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Range, void* closure);
  struct Job {
    void (*task)(void*, int64_t);
    void* closure;
  } job{task, closure};
  const Range run = [](int64_t begin, int64_t end, void* opaque) {
    const Job& job = *static_cast<const Job*>(opaque);
    for (int64_t i = begin; i < end; ++i) job.task(job.closure, i);
  };
  reinterpret_cast<ParallelFor>(pool)(0, count, 1, run, &job);
}

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) != 0; }

nb::object contiguous_strides(std::span<const int64_t> shape) {
  std::array<int64_t, kMaxRank> strides;
  uint64_t stride = 1;  // may wrap: torch then refuses the shape
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides.at(axis) = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return to_tuple(std::span(strides).first(shape.size()));
}

// Strides that lay elements out as empty_like would, or null unless the axes lie in their own
// order.
nb::object strides_like(const Array& array) {
  const std::span<const int64_t> sizes = array.sizes();
  const std::span<const int64_t> strides(array.tensor.strides, sizes.size());
  if (sizes.size() > kMaxRank) return {};
  bool dense = true;
  int64_t count = 1;
  int64_t inner = 0;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (sizes[axis] == 0 || strides[axis] <= inner) return {};
    dense = dense && strides[axis] == count;
    count *= sizes[axis];
    inner = strides[axis];
  }
  return dense ? to_tuple(strides) : contiguous_strides(sizes);
}

}  // namespace

Torch::Torch(nb::handle module)
    : module_(module.inc_ref()),
      tensor_(reinterpret_cast<PyTypeObject*>(lookup(module, "Tensor").ptr())),
      parameter_(reinterpret_cast<PyTypeObject*>(lookup(module, "nn.Parameter").ptr())),
      exchange_(exchange_api(module)),
      is_grad_enabled_(
          reinterpret_cast<bool (*)()>(stable_function("aoti_torch_grad_mode_is_enabled"))),
      get_num_threads_(
          reinterpret_cast<int32_t (*)(uint32_t*)>(stable_function("torch_get_num_threads"))),
      parallel_for_(stable_function("torch_parallel_for")),
      requires_grad_(lookup(module, "Tensor.requires_grad")),
      is_neg_(lookup(module, "Tensor.is_neg")),
      storage_offset_(lookup(module, "Tensor.storage_offset")),
      increment_version_(lookup(module, "_C._increment_version")),
      empty_like_(lookup(module, "empty_like")),
      new_empty_strided_(lookup(module, "Tensor.new_empty_strided")),
      empty_on_cpu_(lookup_optional(module, "_C._dynamo.guards._empty_strided_cpu")),
      empty_on_gpu_(lookup_optional(module, "_C._dynamo.guards._empty_strided_cuda")),
      current_gpu_(lookup_optional(module, "_C._cuda_getDevice")),
      has_function_mode_(lookup(module, "_C._is_torch_function_mode_enabled")),
      disable_torch_function_(lookup(module, "_C.DisableTorchFunction")),
      interception_probes_{lookup(module, "_C._len_torch_dispatch_stack"),
                           lookup(module, "_C._are_functorch_transforms_active"),
                           lookup(module, "_C._is_tracing")},
      is_key_included_(lookup(module, "_C._dispatch_tls_is_dispatch_key_included")),
      pre_dispatch_key_(lookup(module, "DispatchKey.PreDispatch")),
      forward_ad_(lookup(module, "autograd.forward_ad")) {
  std::ranges::transform(dtypes::kEntries, dtypes_.begin(),
                         [&](const dtypes::Entry& entry) { return lookup(module, entry.name); });
}

const Torch& Torch::load() {
  // Not a local static: the constructor runs Python, which may hand the GIL to another caller.
  if (instance_ == nullptr) instance_ = new Torch(nb::module_::import_("torch"));
  return *instance_;
}

const Torch* Torch::of(nb::handle object) {
  if (instance_ != nullptr) {
    return PyObject_TypeCheck(object.ptr(), instance_->tensor_) != 0 ? instance_ : nullptr;
  }
  const nb::handle module = loaded_module("torch"_name.interned);
  if (!module.is_valid()) return nullptr;
  const nb::object type = nb::getattr(module, "Tensor"_name.interned, nb::none());
  return type.is_type() && nb::isinstance(object, type) ? &load() : nullptr;
}

bool Torch::has_function_mode() const { return is_true(invoke(has_function_mode_)); }

// Tracing before dispatch, as torch.export does, always comes with a function mode.
bool Torch::is_intercepted(bool function_mode) const {
  const auto holds = [](nb::handle probe) { return is_true(invoke(probe)); };
  return std::ranges::any_of(interception_probes_, holds) ||
         (function_mode && is_true(invoke(is_key_included_, pre_dispatch_key_))) ||
         PyLong_AsLong(attribute(forward_ad_, "_current_level"_name.interned).ptr()) >= 0;
}

void Torch::NoOverrides::enter(const Torch& torch) {
  if (exit_.is_valid()) return;
  const nb::object scope = invoke(torch.disable_torch_function_);
  nb::object exit = attribute(scope, "__exit__"_name.interned);
  invoke(attribute(scope, "__enter__"_name.interned));
  exit_ = std::move(exit);
}

Torch::NoOverrides::~NoOverrides() {
  if (!exit_.is_valid()) return;
  Py_XDECREF(PyObject_CallFunctionObjArgs(exit_.ptr(), Py_None, Py_None, Py_None, nullptr));
}

void Torch::bump_versions(std::span<PyObject* const> tensors) const {
  const nb::object tuple = checked(PyTuple_New(std::ssize(tensors)));
  for (Py_ssize_t i = 0; i < std::ssize(tensors); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(tensors[i]));
  }
  invoke(increment_version_, tuple);
}

bool Torch::lend(Array& array) const {
  return exchange_->dltensor_from_py_object_no_sync(array.object.ptr(), &array.tensor) == 0;
}

// Such a view holds its values with the opposite sign, and DLPack has no way to say so.
bool Torch::is_negated(nb::handle tensor) const { return invoke(is_neg_, tensor).is(Py_True); }

// Where a storage has no memory, as after resize_(0), a view's address is just its offset. Few real
// addresses are that low, so most tensors are spared the question.
bool Torch::lacks_memory(const Array& array) const {
  constexpr uintptr_t kAboveAnyOffset = uintptr_t{1} << 42;
  const auto address = reinterpret_cast<uintptr_t>(array.tensor.data);
  if (address >= kAboveAnyOffset || array.count() == 0) return false;
  const size_t offset = PyLong_AsSize_t(invoke(storage_offset_, array.object).ptr());
  return address == 0 || address == offset * (array.tensor.dtype.bits / 8);
}

bool Torch::try_describe(Array& array, bool grad_enabled) const {
  if (!is_plain(array.object)) return false;
  if (!lend(array)) {  // meta, sparse, nested
    PyErr_Clear();
    return false;
  }
  if (lacks_memory(array)) return false;  // zero, functional, freed
  if (grad_enabled && array.tensor.dtype.code != kDLInt) {
    const descrgetfunc get = Py_TYPE(requires_grad_.ptr())->tp_descr_get;
    if (checked(get(requires_grad_.ptr(), array.object.ptr(), nullptr)).is(Py_True)) return false;
  }
  return !is_negated(array.object);
}

void Torch::describe(const char* name, Array& array) const {
  const auto lend_or_raise = [&] {
    if (lend(array)) return;
    const nb::python_error error;
    const std::string reason = to_text(error.value());
    raise(PyExc_TypeError, name, " must be a strided tensor with memory of its own (",
          reason.substr(0, reason.find('\n')), ")");
  };
  lend_or_raise();
  if (lacks_memory(array)) raise(PyExc_ValueError, name, " has no data: its storage is empty");
  if (!is_negated(array.object)) return;
  if (array.written) raise(PyExc_ValueError, name, " must be writable, got a negated view");
  array.object = array.object.attr("resolve_neg")();
  lend_or_raise();
}

void Torch::describe_new(Array& array) const {
  if (!lend(array)) throw nb::python_error();
}

// The function of (sizes, strides, dtype) with which torch.compile's code allocates, or null. It
// skips the argument parser and the dispatcher, which take half of empty_like's time.
nb::handle Torch::direct_allocator(DLDevice device) const {
  if (device.device_type == kDLCPU) return empty_on_cpu_;
  const bool current = device.device_type == kDLCUDA && current_gpu_.is_valid() &&
                       PyLong_AsLong(invoke(current_gpu_).ptr()) == device.device_id;
  return current ? empty_on_gpu_ : nb::handle();
}

nb::object Torch::empty_like(const Array& array) const {
  const nb::handle allocate = direct_allocator(array.tensor.device);
  const DType dtype = to_dtype(array.tensor.dtype);
  const nb::object strides = strides_like(array);
  if (!allocate.is_valid() || dtype == DType::kOther || !strides.is_valid()) {
    return invoke(empty_like_, array.object);
  }
  return invoke(allocate, to_tuple(array.sizes()), strides, dtypes_[static_cast<size_t>(dtype)]);
}

nb::object Torch::empty(const Array* beside, DLDataType dtype,
                        std::span<const int64_t> shape) const {
  const nb::object sizes = to_tuple(shape);
  const nb::object strides = contiguous_strides(shape);
  const nb::handle type = dtypes_.at(static_cast<size_t>(to_dtype(dtype)));
  const nb::handle allocate = direct_allocator(beside->tensor.device);
  if (allocate.is_valid()) return invoke(allocate, sizes, strides, type);
  return new_empty_strided_(beside->object, sizes, strides, nb::arg("dtype") = type);
}

void Torch::fill(rk_context& context, DLDevice device) const {
  if (device.device_type == kDLCUDA) {
    if (exchange_->current_work_stream(kDLCUDA, device.device_id, &context.stream) != 0) {
      throw nb::python_error();
    }
    return;
  }
  uint32_t threads = 1;
  get_num_threads_(&threads);
  context.parallel_for = run_on_torch_pool;
  context.pool = parallel_for_;
  context.threads = static_cast<int32_t>(threads);
}

}  // namespace rk::python
