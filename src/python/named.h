// Functions whose arguments C++ looks up by name, at a few nanoseconds each.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "python/objects.h"

namespace rk::python {

struct Name {
  const char* text;
  PyObject* interned;
  size_t* place;  // where among a group of arguments it was found last
};

template <size_t kSize>
struct Literal {
  constexpr Literal(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize]{};
};

template <Literal kLiteral>
Name operator""_name() {
  static PyObject* const interned = intern(kLiteral.text).ptr();
  static size_t place = 0;  // the GIL protects it
  return {kLiteral.text, interned, &place};
}

// A value, and the name that an error gives it.
struct Argument {
  const char* name;
  nb::handle value;

  int64_t integer() const;
  float real() const;
  bool flag() const;
};

// Names are compared by address, so they must be interned, as the fields of named tuples are.
class Arguments {
 public:
  // `names` is a tuple, and both must outlive this.
  void add(PyObject* names, PyObject* const* values);

  // A null handle if there is no such argument.
  nb::handle find(Name name) const {
    const size_t i = *name.place;
    for (const Group& group : std::span(groups_).first(count_)) {
      if (i < group.names.size() && group.names[i] == name.interned) return group.values[i];
    }
    return search(name);
  }

  Argument optional(Name name) const {
    const nb::handle value = find(name);
    return {name.text, value.is_valid() ? value : Py_None};
  }

  Argument operator[](Name name) const {
    const nb::handle value = find(name);
    if (!value.is_valid()) raise(PyExc_TypeError, "the argument ", name.text, " is missing");
    return {name.text, value};
  }

 private:
  struct Group {
    std::span<PyObject* const> names;
    PyObject* const* values;
  };

  nb::handle search(Name name) const;

  std::array<Group, 6> groups_;
  size_t count_ = 0;
};

// With `guard`, returns NotImplemented for torch tensors that need torch's dispatcher.
using Function = nb::object (*)(const Arguments& arguments, bool guard);

// Binds `name(*positional, **options)`. What `function` declines goes, with the same arguments, to
// the function of that name in ropekit._torch.
void define_public(nb::module_& module, const char* name, Function function,
                   std::initializer_list<const char*> positional);

// Binds `name(*named_tuples, guard, **options)`, where each field of a tuple is an argument.
void define_flat(nb::module_& module, const char* name, Function function);

}  // namespace rk::python
