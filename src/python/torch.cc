#include "python/torch.h"

#include <algorithm>
#include <string>
#include <tuple>

namespace rk::python {
namespace {

// A dotted name under `object`, kept for the life of the process.
nb::handle lookup(nb::handle object, const char* path) {
  return nb::module_::import_("operator").attr("attrgetter")(path)(object).release();
}

// Where a Python tensor keeps its at::Tensor: found by looking, since versions differ.
size_t find_native_offset(nb::handle module) {
  const nb::object scope = lookup(module, "_C._DisableTorchDispatch")();
  const nb::object tensor = module.attr("Tensor")();
  const auto wanted = nb::cast<uintptr_t>(tensor.attr("_cdata"));
  const std::span words(reinterpret_cast<const uintptr_t*>(tensor.ptr()),
                        Py_TYPE(tensor.ptr())->tp_basicsize / sizeof(uintptr_t));
  const auto found = std::ranges::find(words, wanted);
  if (found == words.end()) raise(PyExc_ImportError, "this torch's tensors have an unknown layout");
  return (found - words.begin()) * sizeof(uintptr_t);
}

// A thread has one of these dispatch keys on while a mode, a transform or a tracer is active.
std::array<uint16_t, 6> find_intercepting_keys(nb::handle module) {
  const auto key = [&](const char* name) {
    return nb::cast<uint16_t>(lookup(module, "_C._dispatch_key_parse")(name).attr("value"));
  };
  return {key("Python"),        key("PreDispatch"), key("FuncTorchDynamicLayerFrontMode"),
          key("Functionalize"), key("Tracer"),      key("VmapMode")};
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
  struct Job {
    void (*task)(void*, int64_t);
    void* closure;
  } job{task, closure};
  const TorchAbi::Range run = [](int64_t begin, int64_t end, void* opaque) {
    const Job& job = *static_cast<const Job*>(opaque);
    for (int64_t i = begin; i < end; ++i) job.task(job.closure, i);
  };
  reinterpret_cast<TorchAbi::ParallelFor>(pool)(0, count, 1, run, &job);
}

}  // namespace

Torch::Torch(nb::handle module)
    : module_(module.inc_ref()),
      tensor_(reinterpret_cast<PyTypeObject*>(lookup(module, "Tensor").ptr())),
      parameter_(reinterpret_cast<PyTypeObject*>(lookup(module, "nn.Parameter").ptr())),
      exchange_(exchange_api(module)),
      native_offset_(find_native_offset(module)),
      intercepting_keys_(find_intercepting_keys(module)),
      compute_types_{lookup(module, "bfloat16"), lookup(module, "float32"),
                     lookup(module, "float16")},
      forward_ad_(lookup(module, "autograd.forward_ad")),
      forward_level_(intern("_current_level")),
      empty_cpu_(lookup(module, "_C._dynamo.guards._empty_strided_cpu")),
      empty_cuda_(lookup(module, "_C._dynamo.guards._empty_strided_cuda")),
      current_device_(nb::getattr(module.attr("_C"), "_cuda_getDevice", nb::none()).release()) {}

const Torch* Torch::find() {
  static const nb::handle name = intern("torch");
  // Not a local static: the constructor runs Python, which may hand the GIL to another caller.
  if (instance_ == nullptr && loaded_module(name).is_valid()) {
    instance_ = new Torch(nb::module_::import_("torch"));
  }
  return instance_;
}

bool Torch::is_intercepted() const {
  return std::ranges::any_of(intercepting_keys_, abi_.is_key_included) ||
         PyLong_AsLong(attribute(forward_ad_, forward_level_).ptr()) >= 0;
}

void Torch::bump_version(nb::handle tensor) const {
  if (!abi_.is_inference(native(tensor))) abi_.bump_version(native(tensor));
}

// The exchange API takes the GIL anew for each tensor, which costs more than the rest of it.
bool Torch::lend_common(Array& array) const {
  const TorchAbi::Tensor tensor = native(array.object);
  const auto get = [&](TorchAbi::Getter<int32_t> getter) {
    int32_t value = -1;
    getter(tensor, &value);
    return value;
  };
  if (!is_plain(array.object) || get(abi_.layout) != abi_.strided) return false;
  const int32_t device = get(abi_.device_type);
  const auto* type = std::ranges::find(abi_.common_types, get(abi_.dtype), &TorchAbi::Type::code);
  if (type == abi_.common_types.end() || (device != abi_.cpu && device != abi_.cuda)) return false;

  DLTensor& out = array.tensor;
  int64_t rank = 0;
  if (abi_.sizes(tensor, &out.shape) != 0 || abi_.strides(tensor, &out.strides) != 0 ||
      abi_.rank(tensor, &rank) != 0 || abi_.data(tensor, &out.data) != 0) {
    return false;
  }
  out.device = device == abi_.cpu ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, get(abi_.device_index)};
  out.ndim = static_cast<int32_t>(rank);
  out.dtype = type->dtype;
  out.byte_offset = 0;
  return true;
}

bool Torch::lend(Array& array) const {
  return lend_common(array) ||
         exchange_->dltensor_from_py_object_no_sync(array.object.ptr(), &array.tensor) == 0;
}

bool Torch::try_describe(Array& array, bool grad_enabled) const {
  if (!is_plain(array.object)) return false;
  if (!lend(array)) {  // meta, sparse, nested
    PyErr_Clear();
    return false;
  }
  if (array.tensor.data == nullptr && array.count() != 0) return false;  // zero, functional
  return !abi_.is_neg(native(array.object)) &&
         !(grad_enabled && abi_.requires_grad(*native(array.object)));
}

void Torch::describe(const char* name, Array& array) const {
  if (abi_.is_neg(native(array.object))) {
    if (array.written) raise(PyExc_ValueError, name, " must be writable, got a negated view");
    array.object = array.object.attr("resolve_neg")();
  }
  if (!lend(array)) {
    const nb::python_error error;
    const std::string reason = to_text(error.value());
    raise(PyExc_TypeError, name, " must be a strided tensor with memory of its own (",
          reason.substr(0, reason.find('\n')), ")");
  }
}

nb::object Torch::dtype_object(DLDataType dtype) const {
  for (size_t i = 0; i < compute_types_.size(); ++i) {
    const DLDataType common = abi_.common_types[i].dtype;
    if (common.code == dtype.code && common.bits == dtype.bits)
      return nb::borrow(compute_types_[i]);
  }
  return nb::getattr(module_, dtype_name(dtype));
}

// Inductor's allocators skip argument parsing and the dispatcher, which are half of torch.empty.
nb::object Torch::empty_strided(DLDataType type, std::span<const int64_t> shape,
                                std::span<const int64_t> strides, DLDevice device) const {
  const nb::object dtype = dtype_object(type);
  const nb::object size = to_tuple(shape);
  const nb::object stride = to_tuple(strides);
  if (device.device_type == kDLCPU) return invoke(empty_cpu_, size, stride, dtype);
  if (device.device_type != kDLCUDA) {
    raise(PyExc_ValueError, "tensors must be on the CPU or a CUDA device, got DLPack device type ",
          static_cast<int>(device.device_type));
  }
  if (PyLong_AsLong(invoke(current_device_).ptr()) == device.device_id) {
    return invoke(empty_cuda_, size, stride, dtype);
  }
  return module_.attr("empty_strided")(
      size, stride, nb::arg("dtype") = dtype,
      nb::arg("device") = module_.attr("device")("cuda", device.device_id));
}

// Dense, with the axes in the order of the input's strides, as torch.empty_like lays it out.
nb::object Torch::empty_like(const Array& array) const {
  const DLTensor& like = array.tensor;
  const int rank = like.ndim;
  if (rank > Array::kMaxRank || array.count() == 0 || dtype_name(like.dtype) == nullptr ||
      std::find(like.strides, like.strides + rank, 0) != like.strides + rank) {
    return module_.attr("empty_like")(array.object);
  }
  const auto key = [&](int axis) {
    return std::tuple(like.strides[axis], like.shape[axis], -axis);
  };
  std::array<int64_t, Array::kMaxRank> strides;
  for (int axis = 0; axis < rank; ++axis) {
    strides[axis] = 1;
    for (int other = 0; other < rank; ++other) {
      if (key(other) < key(axis)) strides[axis] *= like.shape[other];
    }
  }
  return empty_strided(like.dtype, array.sizes(), std::span(strides).first(rank), like.device);
}

nb::object Torch::empty(DLDataType dtype, std::span<const int64_t> shape, DLDevice device) const {
  if (shape.size() > Array::kMaxRank) {
    raise(PyExc_ValueError, "a result may have at most ", Array::kMaxRank, " axes, got ",
          shape.size());
  }
  std::array<int64_t, Array::kMaxRank> strides;
  uint64_t stride = 1;  // may wrap: torch then refuses the shape
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return empty_strided(dtype, shape, std::span(strides).first(shape.size()), device);
}

void Torch::fill(rk_context& context, DLDevice device) const {
  if (device.device_type == kDLCUDA) {
    if (exchange_->current_work_stream(kDLCUDA, device.device_id, &context.stream) != 0) {
      throw nb::python_error();
    }
    return;
  }
  uint32_t threads = 1;
  abi_.num_threads(&threads);
  context.parallel_for = run_on_torch_pool;
  context.pool = reinterpret_cast<void*>(abi_.parallel_for);
  context.threads = static_cast<int32_t>(threads);
}

}  // namespace rk::python
