// Python values that are not arrays. Functions take every argument as a handle and convert it here,
// so that an error names the argument, not the signature.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "python/objects.h"

namespace rk::python {

int64_t to_integer(const char* name, nb::handle value);
float to_float(const char* name, nb::handle value);
bool to_bool(const char* name, nb::handle value);

// An option whose values are strings. Keep it in a static.
class Choice {
 public:
  Choice(const char* name, std::initializer_list<const char*> values);
  // The index of `value` among the values.
  int32_t operator()(nb::handle value) const;

 private:
  const char* name_;
  std::vector<nb::handle> values_;
};

// An attribute of an argument that should be an instance of ropekit.<class_name>.
nb::object field(const char* name, const char* class_name, nb::handle object, nb::handle key);

inline nb::object not_implemented() { return nb::borrow(Py_NotImplemented); }

// Binds a function of positional handles, any of which may be None.
template <typename... Handles>
void define(nb::module_& module, const char* name, nb::object (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nb::arg().none())...);
}

}  // namespace rk::python
