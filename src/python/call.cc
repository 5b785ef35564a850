#include "python/call.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace rk::python {
namespace {

// Below this many elements the work takes a few microseconds, and winning the GIL back from
// another thread can take thousands.
constexpr int64_t kReleaseGilElements = int64_t{1} << 16;

int32_t own_pool_threads = 0;

PyObject* exception_type(rk_status status) {
  switch (status) {
    case RK_INVALID_VALUE:
      return PyExc_ValueError;
    case RK_INVALID_TYPE:
      return PyExc_TypeError;
    case RK_OUT_OF_RANGE:
      return PyExc_IndexError;
    case RK_UNSUPPORTED:
      return PyExc_NotImplementedError;
    case RK_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

// From this size on malloc maps fresh pages for every result, and faulting them in one by one takes
// several times as long as the work. NumPy asks for huge pages itself; torch does not.
constexpr int64_t kHugePageBytes = int64_t{32} << 20;

void ask_for_huge_pages(const Array& dense) {
  const int64_t bytes = dense.count() * (dense.tensor.dtype.bits / 8);
  if (bytes < kHugePageBytes || dense.tensor.device.device_type != kDLCPU) return;
  const size_t before = reinterpret_cast<uintptr_t>(dense.tensor.data) % getpagesize();
  madvise(static_cast<char*>(dense.tensor.data) - before, bytes + before, MADV_HUGEPAGE);
}

[[noreturn]] void raise_not_an_array(const char* name, nb::handle object) {
  raise(PyExc_TypeError, name, " must be a NumPy array, a torch tensor or a CuPy array, got ",
        object.is_none() ? "None" : type_of(object));
}

}  // namespace

void raise_on_failure(rk_status status) {
  if (status != RK_OK) raise(exception_type(status), rk_last_error());
}

void set_num_threads(int count) {
  if (count < 0) raise(PyExc_ValueError, "count must be 0 (one per core) or more, got ", count);
  own_pool_threads = count;
}

const DLTensor* Call::read(const char* name, nb::handle object) {
  return object.is_none() ? nullptr : lend(name, object, false);
}

const DLTensor* Call::write(const char* name, nb::handle object) {
  return object.is_none() ? nullptr : lend(name, object, true);
}

const DLTensor* Call::read_required(const char* name, nb::handle object) {
  return lend(name, object, false);
}

const DLTensor* Call::write_required(const char* name, nb::handle object) {
  return lend(name, object, true);
}

Array& Call::next(nb::handle object, const Framework* framework, bool written) {
  Array& array = arrays_.at(count_);
  ++count_;
  array.object = nb::borrow(object);
  array.framework = framework;
  array.written = written;
  return array;
}

const DLTensor* Call::lend(const char* name, nb::handle object, bool written) {
  const Framework* framework = framework_of(object);
  if (framework == nullptr) raise_not_an_array(name, object);
  Array& array = next(object, framework, written);

  const Torch* torch = Torch::known();
  if (framework == torch) {
    if (!grad_enabled_) {
      const bool function_mode = torch->has_function_mode();
      declined_ = guard_ && torch->is_intercepted(function_mode);
      grad_enabled_ = torch->is_grad_enabled();
      if (function_mode) no_overrides_.enter(*torch);
    }
    if (guard_) {
      declined_ = declined_ || !torch->try_describe(array, *grad_enabled_);
      return declined_ ? nullptr : &array.tensor;
    }
    if (!torch->is_plain(object)) no_overrides_.enter(*torch);
  }
  framework->describe(name, array);
  return &array.tensor;
}

const Array& Call::array_of(const DLTensor* lent) const {
  return *std::ranges::find(arrays_, lent, [](const Array& a) { return &a.tensor; });
}

void Call::count_work(const DLTensor* lent) {
  largest_ = std::max(largest_, array_of(lent).count());
}

Output Call::adopt(nb::object object, const Framework& framework) {
  Array& array = next(object, &framework, false);
  framework.describe_new(array);
  ask_for_huge_pages(array);
  largest_ = std::max(largest_, array.count());
  return {std::move(object), &array.tensor};
}

Output Call::empty_like(const DLTensor* lent) {
  if (lent == nullptr) return {nb::none()};
  const Array& like = array_of(lent);
  return adopt(like.framework->empty_like(like), *like.framework);
}

Output Call::empty(DLDataType dtype, std::span<const int64_t> shape) {
  if (dtype_name(dtype) == nullptr) {
    raise(PyExc_TypeError, "results cannot have DLPack type code ", int{dtype.code}, " with ",
          int{dtype.bits}, " bits");
  }
  const Array* first = count_ == 0 ? nullptr : arrays_.data();
  const Framework& framework = first == nullptr ? numpy() : *first->framework;
  return adopt(framework.empty(first, dtype, shape), framework);
}

void Call::fill(rk_context& context) const {
  context.threads = own_pool_threads;
  if (count_ > 0) arrays_[0].framework->fill(context, arrays_[0].tensor.device);
}

bool Call::worth_releasing_gil() const {
  return count_ > 0 && arrays_[0].tensor.device.device_type == kDLCPU &&
         std::max(arrays_[0].count(), largest_) >= kReleaseGilElements;
}

void Call::mark_written() const {
  const Torch* torch = Torch::known();
  std::array<PyObject*, kMaxArrays> tensors;
  size_t count = 0;
  for (const Array& array : std::span(arrays_).first(count_)) {
    if (array.written && array.framework == torch) tensors[count++] = array.object.ptr();
  }
  if (count > 0) torch->bump_versions(std::span(tensors).first(count));
}

}  // namespace rk::python
