// Reads a call's rotation, norms and cache into the C API's structs.
//
// A public function passes them as Table, Positions, Norm and Cache, for which any object with the
// same attributes will do. A torch operator passes their parts one by one, named as in its schema.
#pragma once

#include <ropekit/ropekit.h>

#include <cstdint>
#include <vector>

#include "python/call.h"
#include "python/named.h"

namespace rk::python {

class Rotation {
 public:
  Rotation(Call& call, const Arguments& arguments);

  const rk_rotation& get() const { return rotation_; }

 private:
  void read_positions(Call& call, nb::handle positions);
  void read_axis_map(nb::handle axes);

  rk_rotation rotation_{};
  std::vector<uint8_t> axis_map_;
};

class Norm {
 public:
  enum Of { kQ, kK, kV, kX };

  Norm(Call& call, const Arguments& arguments, Of operand);

  // Null if the operand has no norm.
  const rk_norm* get() const { return present_ ? &norm_ : nullptr; }
  const DLTensor* weight() const { return norm_.weight; }

 private:
  rk_norm norm_{};
  bool present_ = false;
};

// From `weight`, `eps`, and those of Norm's flags that are among the arguments.
rk_norm read_row_norm(Call& call, const Arguments& arguments);

rk_cache read_cache(Call& call, const Arguments& arguments);

// The bit of each of Norm's flags, by name.
nb::dict norm_flags();

}  // namespace rk::python
