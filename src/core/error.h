#pragma once

#include <ropekit/ropekit.h>

#include <sstream>
#include <stdexcept>
#include <string>

#include "core/dtype.h"

namespace rk {

// Thrown inside the library, and turned into a status by guarded() before it reaches a caller.
class Error : public std::runtime_error {
 public:
  Error(rk_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  rk_status status() const { return status_; }

 private:
  rk_status status_;
};

// By value, so that a check that passes need not put the parts in memory.
template <typename... Parts>
// NOLINTNEXTLINE(performance-unnecessary-value-param)
[[noreturn, gnu::cold, gnu::noinline]] void fail(rk_status status, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

// The parts are formatted only on failure. Name the argument, the expectation and what arrived.
template <typename... Parts>
[[gnu::always_inline]] inline void require(bool condition, const Parts&... parts) {
  if (!condition) fail(RK_INVALID_VALUE, parts...);
}

// Stores "<operation>: <message>" of the exception in flight for rk_last_error().
rk_status record_exception(const char* operation) noexcept;

// The body of every C API function.
template <typename Body>
rk_status guarded(const char* operation, const Body& body) noexcept {
  try {
    body();
    return RK_OK;
  } catch (...) {
    return record_exception(operation);
  }
}

}  // namespace rk
