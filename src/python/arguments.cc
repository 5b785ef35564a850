#include "python/arguments.h"

#include <structmember.h>

#include <string>

namespace rk::python {
namespace {

[[noreturn]] void raise_wrong_type(const char* name, const char* expected, nb::handle value) {
  PyErr_Clear();
  raise(PyExc_TypeError, name, " must be ", expected, ", got ", type_of(value));
}

}  // namespace

int64_t to_integer(const char* name, nb::handle value) {
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) {
    raise(PyExc_ValueError, name, " must fit in 64 bits, got ", nb::repr(value).c_str());
  }
  if (result == -1 && PyErr_Occurred() != nullptr) raise_wrong_type(name, "an integer", value);
  return result;
}

float to_float(const char* name, nb::handle value) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) raise_wrong_type(name, "a float", value);
  return static_cast<float>(result);
}

bool to_bool(const char* name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  // A string is always true, so an option passed one place off would go unnoticed.
  const int result = PyUnicode_Check(value.ptr()) ? -1 : PyObject_IsTrue(value.ptr());
  if (result < 0) raise_wrong_type(name, "True or False", value);
  return result != 0;
}

Choice::Choice(const char* name, std::initializer_list<const char*> values) : name_(name) {
  for (const char* value : values) values_.push_back(intern(value));
}

int32_t Choice::operator()(nb::handle value) const {
  const auto count = static_cast<int32_t>(values_.size());
  for (int32_t i = 0; i < count; ++i) {
    if (value.is(values_[i])) return i;
  }
  const bool is_string = PyUnicode_Check(value.ptr());
  for (int32_t i = 0; is_string && i < count; ++i) {
    if (PyUnicode_Compare(value.ptr(), values_[i].ptr()) == 0) return i;
  }
  std::string expected;
  for (int32_t i = 0; i < count; ++i) {
    if (i > 0) expected += i + 1 < count ? ", " : " or ";
    expected += nb::repr(values_[i]).c_str();
  }
  if (!is_string) raise_wrong_type(name_, expected.c_str(), value);
  raise(PyExc_ValueError, name_, " must be ", expected, ", got ", nb::repr(value).c_str());
}

nb::object Field::look_up(const char* name, nb::handle object) const {
  PyObject* found = PyObject_GetAttr(object.ptr(), key_.ptr());
  if (found == nullptr && PyErr_ExceptionMatches(PyExc_AttributeError) != 0) {
    raise_wrong_type(name, (std::string("a ropekit.") + class_name_).c_str(), object);
  }
  nb::object value = checked(found);

  PyTypeObject* type = Py_TYPE(object.ptr());
  if (type->tp_getattro != PyObject_GenericGetAttr || type->tp_version_tag == 0) return value;
  PyObject* slot = _PyType_Lookup(type, key_.ptr());
  if (slot != nullptr && Py_IS_TYPE(slot, &PyMemberDescr_Type)) {
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(slot)->d_member;
    offset_ = member.type == T_OBJECT_EX ? member.offset : 0;
    version_ = type->tp_version_tag;
  }
  return value;
}

}  // namespace rk::python
