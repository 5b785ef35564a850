#include "cuda/runtime/error_flag.h"

#include <atomic>
#include <mutex>
#include <vector>

#include "core/fault.h"
#include "cuda/cuda.h"
#include "cuda/runtime/device.h"

namespace rk::cuda {
namespace {

rk_error_sink shared_sink;

// Flags are reused and never freed: freeing mapped memory waits for the device, and would end a
// graph capture on any thread.
class FlagPool {
 public:
  static FlagPool& instance() {
    static auto* const pool = new FlagPool;
    return *pool;
  }

  void attach(rk_error_sink& sink, int device) {
    const std::lock_guard lock(mutex_);
    if (sink.record != nullptr) return;
    if (free_.empty()) grow(device);
    *free_.back() = {};
    sink.record = free_.back();
    free_.pop_back();
  }

  void detach(rk_error_sink& sink) noexcept {
    const std::lock_guard lock(mutex_);
    if (sink.record != nullptr) free_.push_back(static_cast<ErrorFlag*>(sink.record.load()));
  }

 private:
  static constexpr int kPerPage = 256;

  void grow(int device) {
    const DeviceGuard guard(device);
    free_.reserve(free_.capacity() + kPerPage);  // so that detach() cannot fail
    // The very first call may be inside a graph capture, which only the relaxed mode lets allocate.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    require_success(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing graph capture");
    void* page = nullptr;
    const cudaError_t status = cudaHostAlloc(&page, kPerPage * sizeof(ErrorFlag),
                                             cudaHostAllocMapped | cudaHostAllocPortable);
    cudaThreadExchangeStreamCaptureMode(&mode);
    require_success(status, "mapping the error word");
    for (int i = 0; i < kPerPage; ++i) free_.push_back(static_cast<ErrorFlag*>(page) + i);
  }

  std::mutex mutex_;
  std::vector<ErrorFlag*> free_;
};

void raise_pending(const rk_error_sink& sink, const char* prefix) {
  auto* record = static_cast<ErrorFlag*>(sink.record.load());
  if (record == nullptr || std::atomic_ref(record->tag).load() == 0) return;
  const uint32_t tag = std::atomic_ref(record->tag).exchange(0);
  if (tag == 0) return;
  const auto kind = static_cast<FaultKind>(tag % (1U << ErrorFlag::kKindBits));
  raise_fault({kind, record->value, record->limit}, tag >> ErrorFlag::kKindBits, prefix);
}

}  // namespace

ErrorFlag* error_flag(const rk_context& context, int device) {
  rk_error_sink& sink = context.errors != nullptr ? *context.errors : shared_sink;
  const uint64_t bit = uint64_t{1} << (device % kMaxDevices);
  if ((sink.devices & bit) == 0) {
    device_info(device);  // fails unless the GPU exists
    FlagPool::instance().attach(sink, device);
    sink.devices |= bit;
  }
  return static_cast<ErrorFlag*>(sink.record.load());
}

void begin_call(const rk_context& context) {
  forget_last_launch();
  raise_pending(context.errors != nullptr ? *context.errors : shared_sink,
                "this call did not run, because in an earlier call on the GPU ");
}

void check(rk_error_sink* given) {
  const rk_error_sink& sink = given != nullptr ? *given : shared_sink;
  for (int device = 0; device < kMaxDevices; ++device) {
    if ((sink.devices >> device & 1) == 0) continue;
    const DeviceGuard guard(device);
    require_success(cudaDeviceSynchronize(), "waiting for the GPU");
  }
  raise_pending(sink, "in an earlier call on the GPU ");
}

void release(rk_error_sink& sink) noexcept {
  if (sink.record != nullptr) FlagPool::instance().detach(sink);
}

}  // namespace rk::cuda
