// Cheap calls into Python, and errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <sstream>
#include <string>

namespace rk::python {

namespace nb = nanobind;

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void raise(PyObject* type, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  PyErr_SetString(type, message.str().c_str());
  throw nb::python_error();
}

inline const char* type_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// Takes the result of a Python C API function that returns a new reference, or null on failure.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline std::string to_text(nb::handle object) { return nb::str(object).c_str(); }

// For a static: the string is never released, as the interpreter may be gone by then.
inline nb::handle intern(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release();
}

inline nb::object attribute(nb::handle object, nb::handle name) {
  return checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}

template <typename... Handles>
nb::object invoke(nb::handle function, const Handles&... handles) {
  const std::array<PyObject*, sizeof...(Handles)> arguments{handles.ptr()...};
  return checked(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
}

// The module if the program has imported it, or a null handle.
inline nb::handle loaded_module(nb::handle name) {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
  return module == Py_None ? nullptr : module;
}

}  // namespace rk::python
