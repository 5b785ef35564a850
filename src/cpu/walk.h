// The order in which one thread visits its share of a pass: a few tokens at a time, and for those,
// each stream in tiles of rows that stay in the first-level cache from one stage to the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <span>

#include "core/pass.h"
#include "core/token.h"
#include "cpu/parallel.h"

namespace rk::cpu {

inline int64_t element_size(const View& view) {
  if (view.dtype == DType::kFloat32) return 4;
  return view.dtype == DType::kFloat8E4M3FN ? 1 : 2;
}

// One task's working memory. Its size depends on widths, never on the number of tokens, and all but
// very wide rows fit on the stack.
class Scratch {
 public:
  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(memory_.allocate(count * sizeof(T), kAlignment));
  }

 private:
  static constexpr size_t kAlignment = 64;

  alignas(kAlignment) std::byte stack_[40 * kKi];
  std::pmr::monotonic_buffer_resource memory_{stack_, sizeof(stack_),
                                              std::pmr::new_delete_resource()};
};

// One task's part of a pass.
struct Share {
  Interval tokens;  // counted through the batch
  int64_t head_parts = 1;
  int64_t head_part = 0;
};

struct Place {
  int64_t b = 0;
  int64_t s = 0;
  Token token;
  float* table = nullptr;  // room for the token's cosines and sines
};

// An address that may lie outside every tensor.
using Address = uintptr_t;

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// One head of one token.
struct Row {
  void* from;    // the row's latest values
  void* to;      // where the next stage puts them
  Address next;  // an input row of a later tile
  const Place* place;
  int64_t head;

  int64_t offset_in(const View& view) const { return view.offset(place->b, place->s, head); }
};

struct Tile {
  std::span<Row> rows;
  int64_t from_stride = 1;  // between channels
  int64_t to_stride = 1;
  Address to_ahead = 0;  // from a row's `to` to that of a later tile

  bool dense() const { return from_stride == 1 && to_stride == 1; }

  // Makes one stage's results the next one's input.
  void advance() {
    for (Row& row : rows) row.from = row.to;
    from_stride = to_stride;
  }
};

// The most rows in a tile, except that one whose norm is across heads is all heads of one token.
inline constexpr int64_t kTileRows = 32;

int64_t tile_capacity(const Stream& stream);

class Walk {
 public:
  // `table_floats` is how much room each token's table needs.
  Walk(const Pass& pass, const Share& share, int64_t table_floats, Scratch& scratch);

  // Moves on to the next few tokens. Empty at the end.
  std::span<const Place> next_tokens();

  // Starts on one stream of those tokens.
  void begin(const Stream& stream);
  // The distance from a row of `view` to one that is reached a tile or two later.
  Address ahead(const View& view) const;
  // Its rows go from the stream's `in` to its `out`. They are empty at the end.
  Tile next_tile();

 private:
  const Pass& pass_;
  Share share_;
  int64_t b_ = 0;
  int64_t s_ = 0;
  std::span<Place> room_;
  std::span<Place> places_;
  Row* rows_ = nullptr;

  // The current stream. `firsts_` has the row of head 0 for each token that is written.
  const Stream* stream_ = nullptr;
  std::span<Row> firsts_;
  Interval heads_;
  int64_t capacity_ = 0;
  int64_t tokens_ahead_ = 0;
  int64_t heads_ahead_ = 0;
  bool head_major_ = false;
  int64_t token_ = 0;
  int64_t head_ = 0;
};

}  // namespace rk::cpu
