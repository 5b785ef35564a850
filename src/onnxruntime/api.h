// ONNX Runtime's C API, with exceptions in place of statuses.
#pragma once

#include <onnxruntime_c_api.h>
#include <ropekit/ropekit.h>

#include <exception>
#include <string>

#include "core/error.h"

namespace rk::ort {

// The oldest supported runtime. Fixed, so that a build against newer headers still loads there.
inline constexpr uint32_t kApiVersion = 26;

using ElementType = ONNXTensorElementDataType;

// Whether a call succeeded, for those whose failure only means "absent".
inline bool succeeded(const OrtApi& api, OrtStatus* status) {
  if (status != nullptr) api.ReleaseStatus(status);
  return status == nullptr;
}

inline void check(const OrtApi& api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw Error(RK_INTERNAL_ERROR, message);
}

inline void check(rk_status status) {
  if (status != RK_OK) throw Error(status, rk_last_error());
}

// The body of every function that ONNX Runtime calls.
template <typename Body>
OrtStatus* to_status(const OrtApi& api, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    const bool argument = error.status() <= RK_OUT_OF_RANGE;
    return api.CreateStatus(argument ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  }
}

DLDataType to_dlpack(ElementType type);
ElementType to_onnx(DLDataType type);

}  // namespace rk::ort
