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

// An attribute of arguments that should be instances of ropekit.<class_name>. Keep it in a static.
class Field {
 public:
  Field(const char* class_name, const char* key) : class_name_(class_name), key_(intern(key)) {}

  // A call reads some twenty fields, so one that is a slot is read as the interpreter would: by
  // its offset, for as long as the class is the same.
  nb::object operator()(const char* name, nb::handle object) const {
    if (offset_ != 0 && Py_TYPE(object.ptr())->tp_version_tag == version_) {
      PyObject* value =
          *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
      if (value != nullptr) return nb::borrow(value);
    }
    return look_up(name, object);
  }

 private:
  nb::object look_up(const char* name, nb::handle object) const;

  const char* class_name_;
  nb::handle key_;
  mutable Py_ssize_t offset_ = 0;
  mutable unsigned version_ = 0;
};

inline nb::object not_implemented() { return nb::borrow(Py_NotImplemented); }

// Binds a function of positional handles, any of which may be None.
template <typename... Handles>
void define(nb::module_& module, const char* name, nb::object (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nb::arg().none())...);
}

}  // namespace rk::python
