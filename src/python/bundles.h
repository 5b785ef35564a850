// Reads a call's rotation, norms and cache into the C API's structs.
//
// A public function passes them as Table, Positions, Norm and Cache, for which any object with the
// same attributes will do. A torch operator passes their parts one by one, named as in its schema.
#pragma once

#include <ropekit/ropekit.h>

#include <array>
#include <cstdint>
#include <vector>

#include "python/call.h"
#include "python/named.h"

namespace rk::python {

// An argument that may be an array or a Python number. A torch operator has one argument for each.
class ArrayOrNumber {
 public:
  // `dtype`, int64 or float32, is what a number becomes. Null for None.
  const DLTensor* read(Call& call, const char* name, nb::handle value, DType dtype);
  const DLTensor* read(Call& call, const char* name, nb::handle array, nb::handle number,
                       DType dtype) {
    return read(call, name, number.is_none() ? array : number, dtype);
  }

 private:
  DLTensor tensor_;
  int64_t integer_;
  float real_;
};

class Rotation {
 public:
  // If `optional`, the table may be None, and then nothing rotates.
  Rotation(Call& call, const Arguments& arguments, bool optional = false);

  const rk_rotation& get() const { return rotation_; }

 private:
  void read_positions(Call& call, nb::handle positions);
  void read_axis_map(nb::handle axes);

  rk_rotation rotation_{};
  ArrayOrNumber starts_;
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

// With `q_scale`.
class Cache {
 public:
  Cache(Call& call, const Arguments& arguments);

  const rk_cache& get() const { return cache_; }
  const rk_serving& serving() const { return serving_; }
  // The dtype of the new q, if q has `unscaled`.
  DLDataType q_dtype(DLDataType unscaled) const;

 private:
  rk_cache cache_{};
  rk_serving serving_{};
  int64_t padding_slot_;
  std::array<ArrayOrNumber, 3> scales_;
  std::array<DLTensor, 2> retyped_;
};

// The bit of each of Norm's flags, by name.
nb::dict norm_flags();

}  // namespace rk::python
