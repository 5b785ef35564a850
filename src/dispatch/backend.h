// What the library asks of a back end. backend.cc is the only place that tells devices apart.
#pragma once

#include <ropekit/ropekit.h>

#include <cstddef>
#include <cstdint>

#include "core/elementwise.h"
#include "core/pass.h"
#include "core/projection.h"

namespace rk {

// Work arrives valid and not empty. `device` is the index of a GPU.
struct Backend {
  // If so, positions and slots are checked before anything is written. If not, by the kernels.
  bool in_host_memory;
  // Raises the error that an earlier call's kernel left pending.
  void (*begin_call)(const rk_context& context);

  void (*forward)(const Pass& pass, int device, const rk_context& context);

  // Whether the operand's rotation is reversed inside the gradient of its norm.
  bool (*fuses_gradient)(const Pass& pass, const Operand& operand, int device);
  size_t (*workspace_bytes)(const Backward& backward, int device);
  void (*backward)(const Backward& backward, void* workspace, int device,
                   const rk_context& context);
  void (*fill_zero)(const View& weight_gradient, int heads, int width, int device,
                    const rk_context& context);

  // `hidden` may be 0, with addresses for x and the weights that must not be read.
  void (*project)(const Projection& projection, int device, const rk_context& context);
  // Runs both in one launch, or does nothing and returns false. Linear i feeds operand i. Neither
  // the projection's `out` nor any operand's `in` has data.
  bool (*project_append)(const Projection& projection, const Pass& pass, int device,
                         const rk_context& context);

  void (*test_bits)(const Elements& in, BitTest<uint64_t> test, uint8_t* out, int device,
                    const rk_context& context);
  void (*copy)(const Elements& in, void* out, int device, const rk_context& context);
  void (*fill)(const Progression& progression, void* out, int device, const rk_context& context);

  bool (*is_capturing)(int device, const rk_context& context);
  // Waits for the stream.
  void (*read_back)(void* host, const void* data, size_t bytes, int device,
                    const rk_context& context);
  // In stream order, so also under graph capture.
  void* (*allocate)(size_t bytes, int device, const rk_context& context);
  void (*deallocate)(void* data, int device, const rk_context& context) noexcept;
};

// Fails if `device` is a GPU and this build has no CUDA.
const Backend& backend_of(DLDevice device);
inline void require_backend(DLDevice device) { backend_of(device); }

// Checks `context`, which may be null.
const rk_context& context_or_default(const rk_context* context);

// Where a call runs.
struct Device {
  Device(DLDevice device, const rk_context* optional_context)
      : backend(backend_of(device)),
        index(device.device_id),
        context(context_or_default(optional_context)) {}

  const Backend& backend;
  int index;
  const rk_context& context;
};

// Temporary memory on a device.
class Buffer {
 public:
  Buffer(size_t bytes, const Device& device)
      : device_(device), data_(device.backend.allocate(bytes, device.index, device.context)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { device_.backend.deallocate(data_, device_.index, device_.context); }

  void* data() const { return data_; }

 private:
  Device device_;
  void* data_;
};

}  // namespace rk
