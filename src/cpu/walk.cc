#include "cpu/walk.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

namespace rk::cpu {
namespace {

constexpr int64_t kTileBytes = 8 << 10;
constexpr int64_t kTableFloats = 4 << 10;
constexpr int64_t kMostPlaces = 32;
constexpr int64_t kMostTilesAhead = 4;

bool is_written(const Stream& stream, const Token& token) {
  return token.action != Action::kSkip && (token.cached || !stream.to_cache);
}

}  // namespace

int64_t tile_capacity(const Stream& stream) {
  if (stream.norm && stream.norm.across_heads) return stream.heads;
  const int64_t row_bytes = stream.width * element_size(stream.in);
  if (row_bytes * kTileRows <= kTileBytes) return kTileRows;
  return std::max<int64_t>(kTileBytes / row_bytes, 1);
}

Walk::Walk(const Pass& pass, const Share& share, int64_t table_floats, Scratch& scratch)
    : pass_(pass), share_(share) {
  if (share.tokens.begin != 0) {
    b_ = share.tokens.begin / pass.tokens;
    s_ = share.tokens.begin % pass.tokens;
  }
  int64_t places = std::min(kMostPlaces, share.tokens.end - share.tokens.begin);
  if (places * table_floats > kTableFloats) {
    places = std::max<int64_t>(kTableFloats / table_floats, 1);
  }
  room_ = {scratch.take<Place>(places), static_cast<size_t>(places)};
  auto* tables = scratch.take<float>(places * table_floats);
  for (int64_t i = 0; i < places; ++i) {
    std::construct_at(&room_[i], Place{.table = tables + (i * table_floats)});
  }
  int64_t rows = 0;
  for (int i = 0; i < pass.stream_count; ++i) rows = std::max(rows, tile_capacity(pass.streams[i]));
  rows_ = scratch.take<Row>(rows);
}

std::span<const Place> Walk::next_tokens() {
  const int64_t count = std::min(std::ssize(room_), share_.tokens.end - share_.tokens.begin);
  share_.tokens.begin += count;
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

void Walk::begin(const Stream& stream) {
  stream_ = &stream;
  heads_ = part_of(stream.heads, share_.head_parts, share_.head_part);
  capacity_ = tile_capacity(stream);
  head_major_ = stream.in.token != 0 && std::abs(stream.in.token) < std::abs(stream.in.head) &&
                !stream.norm.across_heads;
  place_ = 0;
  head_ = heads_.begin;
  const int64_t heads = heads_.end - heads_.begin;
  const bool long_tokens = heads > kMostTilesAhead * capacity_;
  heads_ahead_ = head_major_ ? 1 : long_tokens ? capacity_ : 0;
  tokens_ahead_ = heads_ahead_ != 0    ? 0
                  : heads >= capacity_ ? 1
                                       : capacity_ / std::max<int64_t>(heads, 1);
}

Address Walk::ahead(const View& view) const {
  return static_cast<Address>(view.offset(0, tokens_ahead_, heads_ahead_)) * element_size(view);
}

Tile Walk::next_tile() {
  const Stream& stream = *stream_;
  const View in = stream.in;
  const View out = stream.out;
  const int64_t in_size = element_size(in);
  const int64_t out_size = element_size(out);
  const Address in_ahead = ahead(in);
  Row* row = rows_;
  Row* const end = rows_ + capacity_;

  const auto add = [&](const Place& place, int64_t head, int64_t count) {
    if (!is_written(stream, place.token)) return;
    const int64_t target = stream.to_cache ? out.offset(place.token.block, place.token.slot, head)
                                           : out.offset(place.b, place.s, head);
    char* from = static_cast<char*>(in.data) + (in.offset(place.b, place.s, head) * in_size);
    char* to = static_cast<char*>(out.data) + (target * out_size);
    for (int64_t i = 0; i < count; ++i) {
      char* input = from + (i * in.head * in_size);
      *row++ = {input, to + (i * out.head * out_size), address_of(input) + in_ahead, &place,
                head + i};
    }
  };

  size_t place = place_;
  int64_t head = head_;
  if (head_major_) {
    while (row < end && head < heads_.end) {
      add(places_[place], head, 1);
      if (++place == places_.size()) {
        place = 0;
        ++head;
      }
    }
  } else {
    while (row < end && place < places_.size()) {
      const int64_t count = std::min(heads_.end - head, end - row);
      add(places_[place], head, count);
      head += count;
      if (head == heads_.end) {
        head = heads_.begin;
        ++place;
      }
    }
  }
  place_ = place;
  head_ = head;
  return {.rows = {rows_, row},
          .from_stride = in.channel,
          .to_stride = out.channel,
          .to_ahead = ahead(out)};
}

}  // namespace rk::cpu
