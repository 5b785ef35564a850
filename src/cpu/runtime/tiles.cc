#include "cpu/runtime/tiles.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

namespace rk::cpu {
namespace {

constexpr int64_t kTileBytes = 4 * kKi;
constexpr int64_t kTableFloats = 4 * kKi;
constexpr int64_t kMostPlaces = 32;

static_assert(kTileBytes / 4 <= kNarrowWidth, "the sums take a wide row for a whole tile");

// By way of an integer, since the result may lie outside the tensor.
void* element_at(const View& view, void* base, int64_t offset) {
  const auto bytes = static_cast<uintptr_t>(offset) * element_size(view);
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + bytes);
}

}  // namespace

int64_t tile_capacity(const Operand& operand) {
  if (operand.norm && operand.norm.across_heads) return operand.heads;
  const int64_t row_bytes = operand.width * element_size(operand.in);
  if (row_bytes * kTileRows <= kTileBytes) return kTileRows;
  return std::max<int64_t>(kTileBytes / row_bytes, 1);
}

TileIterator::TileIterator(const Pass& pass, const TaskRange& range, int64_t table_floats,
                           Scratch& scratch)
    : pass_(pass), range_(range) {
  if (range.tokens.begin != 0) {
    b_ = range.tokens.begin / pass.tokens;
    s_ = range.tokens.begin % pass.tokens;
  }
  int64_t places = std::min(kMostPlaces, range.tokens.end - range.tokens.begin);
  if (places * table_floats > kTableFloats) {
    places = std::max<int64_t>(kTableFloats / table_floats, 1);
  }
  room_ = {scratch.take<Place>(places), static_cast<size_t>(places)};
  auto* tables = scratch.take<float>(places * table_floats);
  for (int64_t i = 0; i < places; ++i) {
    std::construct_at(&room_[i], Place{.table = tables + (i * table_floats)});
  }
  int64_t rows = 0;
  for (int i = 0; i < pass.operand_count; ++i)
    rows = std::max(rows, tile_capacity(pass.operands[i]));
  rows_ = scratch.take<Row>(2 * rows);
  other_rows_ = rows_ + rows;
  firsts_ = {scratch.take<Row>(places), 0};
}

std::span<const Place> TileIterator::next_tokens() {
  const int64_t count = std::min(std::ssize(room_), range_.tokens.end - range_.tokens.begin);
  range_.tokens.begin += count;
  places_ = room_.first(count);
  const bool has_indices = pass_.rotation.pairs != 0 || pass_.slots.used;
  for (Place& place : places_) {
    place.b = b_;
    place.s = s_;
    if (has_indices) new (&place.token) Token(locate(pass_, b_, s_));
    if (++s_ == pass_.tokens) {
      s_ = 0;
      ++b_;
    }
  }
  return places_;
}

void TileIterator::begin(const Operand& operand) {
  const View in = operand.in;
  const View out = operand.out;
  const bool to_cache = operand.to_cache;
  operand_ = &operand;
  heads_ = part_of(operand.heads, range_.head_parts, range_.head_part);
  capacity_ = tile_capacity(operand);
  head_major_ = places_.size() > 1 && !operand.norm.across_heads &&
                (operand.heads == 1 || std::abs(in.token) < std::abs(in.head));
  token_ = 0;
  head_ = heads_.begin;

  size_t count = 0;
  Row* firsts = firsts_.data();
  for (const Place& place : places_) {
    const Token& token = place.token;
    if (token.action == Action::kSkip || (to_cache && !token.cached)) continue;
    void* from = element_at(in, in.data, in.offset(place.b, place.s));
    void* to =
        element_at(out, out.data,
                   to_cache ? out.offset(token.block, token.slot) : out.offset(place.b, place.s));
    firsts[count++] = {from, to, &place, 0};
  }
  firsts_ = {firsts, count};
  upcoming_ = list(rows_);
}

bool TileIterator::next_tile(Tile& tile) {
  const int64_t count = upcoming_;
  if (count == 0) return false;
  const View& in = operand_->in;
  const View& out = operand_->out;
  tile = {{rows_, static_cast<size_t>(count)}, in.channel, out.channel};
  std::swap(rows_, other_rows_);
  int64_t later = upcoming_ = list(rows_);
  if (!worth_fetching(*operand_)) return true;
  if (later == 0) {
    if (range_.tokens.begin == range_.tokens.end) return true;
    // The next tokens are not located yet, but most likely follow these.
    token_ = 0;
    head_ = heads_.begin;
    later = list(rows_);
    for (Row& row : std::span(rows_, later)) {
      row.from = element_at(in, row.from, std::ssize(places_) * in.token);
      if (!operand_->to_cache) row.to = element_at(out, row.to, std::ssize(places_) * out.token);
    }
  }
  for (int64_t i = later; i < count; ++i) rows_[i] = other_rows_[i];
  tile.distance = rows_ - other_rows_;
  tile.continues = upcoming_ != 0;
  return true;
}

int64_t TileIterator::list(Row* rows) {
  const Operand& operand = *operand_;
  const int64_t in_step = operand.in.head * element_size(operand.in);
  const int64_t out_step = operand.out.head * element_size(operand.out);
  const auto row_of = [=](const Row first, int64_t head) {
    return Row{static_cast<char*>(first.from) + (head * in_step),
               static_cast<char*>(first.to) + (head * out_step), first.place, head};
  };
  const Row* firsts = firsts_.data();
  const int64_t tokens = std::ssize(firsts_);
  Row* row = rows;
  Row* const end = rows + capacity_;
  while (row < end && token_ < tokens && head_ < heads_.end) {
    const int64_t token = token_;
    const int64_t head = head_;
    if (head_major_) {
      const int64_t count = std::min(tokens - token, end - row);
      for (int64_t i = 0; i < count; ++i) *row++ = row_of(firsts[token + i], head);
      token_ += count;
      if (token_ == tokens) {
        token_ = 0;
        ++head_;
      }
    } else {
      const int64_t count = std::min(heads_.end - head, end - row);
      const Row first = firsts[token];
      for (int64_t i = 0; i < count; ++i) *row++ = row_of(first, head + i);
      head_ += count;
      if (head_ == heads_.end) {
        head_ = heads_.begin;
        ++token_;
      }
    }
  }
  return row - rows;
}

}  // namespace rk::cpu
