// One call from Python: lends the caller's arrays to the C API as DLTensors, makes outputs of the
// same kind, and finds the stream and thread pool that their framework is using.
#pragma once

#include <nanobind/nanobind.h>
#include <ropekit/ropekit.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "python/array.h"
#include "python/exit.h"
#include "python/named.h"
#include "python/torch.h"

namespace rk::python {

// Raises the Python exception that matches `status`, with rk_last_error() as its message.
void raise_on_failure(rk_status status);

// The number of threads of ropekit's own pool; 0 is one per core. Torch tensors use torch's pool.
void set_num_threads(int count);

struct Output {
  nb::object object;
  const DLTensor* tensor = nullptr;
};

class Call {
 public:
  // With `guard`, torch tensors that need the dispatcher make declined() true.
  explicit Call(bool guard) : guard_(guard) {}

  // Null for None. The first array read decides the framework of stream, pool and new outputs.
  // Tensors stay valid for as long as the Call does.
  const DLTensor* read(const char* name, nb::handle object);
  const DLTensor* read(Argument argument) { return read(argument.name, argument.value); }
  // Also checks that the array may be written; run() then bumps torch's version counter.
  const DLTensor* write(const char* name, nb::handle object);

  // These raise TypeError for None.
  const DLTensor* read_required(const char* name, nb::handle object);
  const DLTensor* read_required(Argument argument) {
    return read_required(argument.name, argument.value);
  }
  const DLTensor* write_required(const char* name, nb::handle object);

  // If true, some tensors came back null and the call must not run. Other arrays are still checked,
  // so that they are refused in the same words on the way to the dispatcher.
  bool declined() const { return declined_; }

  // Dense, with its axes in the order of the strides of `lent`, which came from this Call. None
  // for null.
  Output empty_like(const DLTensor* lent);
  // Contiguous. A NumPy array if nothing has been read.
  Output empty(DLDataType dtype, std::span<const int64_t> shape);

  // Says that the call reads all of `lent`, as it does its first array, so that it may be large.
  void count_work(const DLTensor* lent);

  // Calls body(const rk_context*), which returns a status, and raises on failure. Large CPU calls
  // release the GIL unless `body` calls back into Python.
  template <typename Body>
  void run(const Body& body, bool needs_gil = false) {
    rk_context context{};
    fill(context);
    rk_status status = RK_OK;
    if (needs_gil || !worth_releasing_gil()) {
      status = body(&context);
    } else {
      const nb::gil_scoped_release released;
      status = body(&context);
    }
    raise_on_failure(status);
    mark_written();
  }

  // The framework's allocator provides the scratch memory, so it is ordered on the right stream.
  template <typename Args>
  void run_with_workspace(rk_status (*function)(const Args*, rk_workspace*, const rk_context*),
                          const Args& args) {
    rk_workspace workspace{};
    const auto body = [&](const rk_context* context) {
      return function(&args, &workspace, context);
    };
    run(body);
    if (workspace.bytes == 0) return;
    const std::array shape{static_cast<int64_t>(workspace.bytes / sizeof(float) + 1)};
    workspace.data = empty(to_dlpack(DType::kFloat32), shape).tensor->data;
    run(body);
  }

 private:
  static constexpr int kMaxArrays = 24;

  Array& next(nb::handle object, const Framework* framework, bool written);
  const DLTensor* lend(const char* name, nb::handle object, bool written);
  const Array& array_of(const DLTensor* lent) const;
  Output adopt(nb::object object, const Framework& framework);
  void fill(rk_context& context) const;
  bool worth_releasing_gil() const;
  void mark_written() const;

  ExitGuard exit_guard_;
  Torch::NoOverrides no_overrides_;
  std::array<Array, kMaxArrays> arrays_;
  int count_ = 0;
  int64_t largest_ = 0;               // elements, of an output or of what count_work() was given
  std::optional<bool> grad_enabled_;  // torch's, looked up at the first tensor
  bool guard_;
  bool declined_ = false;
};

}  // namespace rk::python
