#include "core/error.h"

#include <array>
#include <cstdio>
#include <new>

namespace rk {
namespace {

// A fixed buffer, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error;

rk_status record(rk_status status, const char* operation, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", operation, message);
  return status;
}

}  // namespace

rk_status record_exception(const char* operation) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), operation, error.what());
  } catch (const std::bad_alloc&) {
    return record(RK_OUT_OF_MEMORY, operation, "out of memory");
  } catch (const std::exception& error) {
    return record(RK_INTERNAL_ERROR, operation, error.what());
  } catch (...) {
    return record(RK_INTERNAL_ERROR, operation, "a callback threw an exception");
  }
}

}  // namespace rk

const char* rk_last_error() { return rk::last_error.data(); }
