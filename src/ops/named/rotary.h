// What the rotary operators share.
#pragma once

#include <cstdint>

#include "core/pass.h"
#include "ops/named/call.h"

namespace rk::ops {

inline constexpr rk_attribute kBadPosition = int_attribute("bad_position", RK_BAD_POSITION_ERROR);

// x as the ONNX rotary operators take it: [batch, heads, tokens, width], or
// [batch, tokens, heads * width]. In a query any size may be unknown.
struct Heads {
  int64_t batch = kUnknown;
  int64_t tokens = kUnknown;
  int64_t count = kUnknown;
  int64_t width = kUnknown;
  int64_t pairs = kUnknown;  // R / 2
  bool interleaved = false;
};

// Reads x (the first input), interleaved, num_heads and rotary_embedding_dim. Where x has rank 3
// and num_heads is 0, heads are `implied_width` wide; 0 makes that an error.
Heads read_heads(const Call& call, int64_t implied_width = 0);

// Rules that both com.microsoft forms add: num_heads beside rotary_embedding_dim, and, for
// position ids, no more tokens than rows unless is_packed_batching.
void check_contrib_rules(const Call& call, const Heads& heads, int64_t rows, bool has_ids);

// Fails unless `rotated` is even and fits a head of `width`.
void check_rotated_width(const char* name, int64_t rotated, int64_t width);
// Both tables are [rows, columns] of `dtype`. `layout` names the axes.
void check_tables(const Input& cos, const Input& sin, DType dtype, int64_t columns,
                  const char* layout = "[rows, R/2]");

// A pass that rotates x into y, with tables and positions still to be set.
Pass rotate_heads(const Tensor& x, const Tensor& y, const Heads& heads);
// Tables are [rows, columns] or [batch, tokens, columns].
void set_tables(Pass& pass, const Tensor& cos, const Tensor& sin);
// Ids are [batch, tokens] or [axes, batch, tokens].
void set_ids(Pass& pass, const Tensor& ids);
// Makes a view of [batch * tokens, ...] one of [batch, tokens, ...].
inline void unflatten(View& view, int64_t tokens) { view.batch = view.token * tokens; }
// Token s of batch row b is at base + b * batch_step + s. All are bad unless `run` rows fit.
void set_base(Pass& pass, const Tensor& base, int64_t batch_step, int64_t run);

}  // namespace rk::ops
