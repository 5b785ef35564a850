// Reads Table, Positions, Norm and Cache into the C API's structs. Any object with the same
// attributes will do.
#pragma once

#include <ropekit/ropekit.h>

#include <cstdint>
#include <vector>

#include "python/call.h"

namespace rk::python {

class Rotation {
 public:
  Rotation(Call& call, nb::handle table, nb::handle positions);

  // Call this only if the Call has not declined: under a tracer the options may be symbolic.
  const rk_rotation& with(nb::handle pairing, nb::handle offset, nb::handle rounding,
                          nb::handle bad_position, nb::handle inverse);

 private:
  void read_axis_map(nb::handle axes);

  rk_rotation rotation_{};
  std::vector<uint8_t> axis_map_;
};

class Norm {
 public:
  // `object` may be None.
  Norm(Call& call, const char* name, const char* weight_name, nb::handle object);

  const rk_norm* get() const { return weight_.is_valid() ? &norm_ : nullptr; }
  nb::handle weight() const { return weight_.is_valid() ? nb::handle(weight_) : Py_None; }

 private:
  rk_norm norm_{};
  nb::object weight_;
};

rk_cache read_cache(Call& call, nb::handle cache);

}  // namespace rk::python
