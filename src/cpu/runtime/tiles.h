// The order in which one thread visits its share of a pass: a few tokens at a time, and for those,
// each operand in tiles of rows that stay in the first-level cache from one stage to the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <span>

#include "core/pass.h"
#include "core/token.h"
#include "cpu/runtime/parallel.h"

namespace rk::cpu {

inline int64_t element_size(const View& view) {
  if (view.dtype == DType::kFloat32) return 4;
  return is_fp8(view.dtype) ? 1 : 2;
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
struct TaskRange {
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

// One head of one token.
struct Row {
  void* from;  // the row's latest values
  void* to;    // where the next stage puts them
  const Place* place;
  int64_t head;

  int64_t offset_in(const View& view) const { return view.offset(place->b, place->s, head); }
};

struct Tile {
  std::span<Row> rows;
  int64_t from_stride = 1;  // between channels
  int64_t to_stride = 1;
  int64_t distance = 0;    // from each row to its later one
  bool continues = false;  // the later rows' `from` is what this stage gets next

  // The row that is worked on one tile later, whose memory is worth fetching now. It need not
  // exist.
  const Row& later(const Row& row) const { return (&row)[distance]; }
  bool dense() const { return from_stride == 1 && to_stride == 1; }

  // Makes one stage's results the next one's input.
  void advance() {
    for (Row& row : rows) row.from = row.to;
    from_stride = to_stride;
    continues = false;
  }
};

// The most rows in a tile, except that one whose norm is across heads is all heads of one token.
inline constexpr int64_t kTileRows = 32;

int64_t tile_capacity(const Operand& operand);

// A longer row would leave the cache again before its turn came.
inline bool worth_fetching(const Operand& operand) { return operand.width <= 64 * kKi; }

class TileIterator {
 public:
  // `table_floats` is how much room each token's table needs.
  TileIterator(const Pass& pass, const TaskRange& range, int64_t table_floats, Scratch& scratch);

  // Moves on to the next few tokens. Empty at the end.
  std::span<const Place> next_tokens();

  // Starts on one operand of those tokens.
  void begin(const Operand& operand);
  // Its rows go from the operand's `in` to its `out`. False at the end. The tile is not returned: a
  // wide load of its narrow stores would wait for every store before them.
  bool next_tile(Tile& tile);

 private:
  // Lists the operand's next rows, and returns their count.
  int64_t list(Row* rows);

  const Pass& pass_;
  TaskRange range_;
  int64_t b_ = 0;
  int64_t s_ = 0;
  std::span<Place> room_;
  std::span<Place> places_;
  Row* rows_ = nullptr;  // one tile
  Row* other_rows_ = nullptr;

  // The current operand. `firsts_` has the row of head 0 for each token that is written.
  const Operand* operand_ = nullptr;
  std::span<Row> firsts_;
  Interval heads_;
  int64_t capacity_ = 0;
  int64_t upcoming_ = 0;  // how many rows are listed in rows_
  bool head_major_ = false;
  int64_t token_ = 0;
  int64_t head_ = 0;
};

}  // namespace rk::cpu
