#include "cpu/walk.h"

#include <algorithm>
#include <cstdlib>
#include <memory>

namespace rk::cpu {
namespace {

constexpr int64_t kTileBytes = 4 * kKi;
constexpr int64_t kTableFloats = 4 * kKi;
constexpr int64_t kMostPlaces = 32;
constexpr int64_t kMostTilesAhead = 4;

void* element_at(const View& view, int64_t offset) {
  return static_cast<char*>(view.data) + (offset * element_size(view));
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
  firsts_ = {scratch.take<Row>(places), 0};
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
  const View& in = stream.in;
  const View& out = stream.out;
  stream_ = &stream;
  heads_ = part_of(stream.heads, share_.head_parts, share_.head_part);
  capacity_ = tile_capacity(stream);
  head_major_ =
      places_.size() > 1 && std::abs(in.token) < std::abs(in.head) && !stream.norm.across_heads;
  token_ = 0;
  head_ = heads_.begin;

  const int64_t heads = std::max<int64_t>(heads_.end - heads_.begin, 1);
  tokens_ahead_ = 0;
  heads_ahead_ = 0;
  if (head_major_) {
    heads_ahead_ = 1;
  } else if (heads > kMostTilesAhead * capacity_) {
    heads_ahead_ = capacity_;
  } else {
    tokens_ahead_ = (capacity_ + heads - 1) / heads;
  }

  const Address in_ahead = ahead(in);
  size_t count = 0;
  Row* firsts = firsts_.data();
  for (const Place& place : places_) {
    const Token& token = place.token;
    if (token.action == Action::kSkip || (stream.to_cache && !token.cached)) continue;
    void* from = element_at(in, in.offset(place.b, place.s));
    void* to = element_at(
        out, stream.to_cache ? out.offset(token.block, token.slot) : out.offset(place.b, place.s));
    firsts[count++] = {from, to, address_of(from) + in_ahead, &place, 0};
  }
  firsts_ = {firsts, count};
}

Address Walk::ahead(const View& view) const {
  return static_cast<Address>(view.offset(0, tokens_ahead_, heads_ahead_)) * element_size(view);
}

Tile Walk::next_tile() {
  const Stream& stream = *stream_;
  const int64_t in_step = stream.in.head * element_size(stream.in);
  const int64_t out_step = stream.out.head * element_size(stream.out);
  const auto row_of = [=](const Row first, int64_t head) {
    return Row{static_cast<char*>(first.from) + (head * in_step),
               static_cast<char*>(first.to) + (head * out_step), first.next + (head * in_step),
               first.place, head};
  };
  const Row* firsts = firsts_.data();
  const int64_t tokens = std::ssize(firsts_);
  Row* row = rows_;
  Row* const end = rows_ + capacity_;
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
  return {{rows_, row}, stream.in.channel, stream.out.channel, ahead(stream.out)};
}

}  // namespace rk::cpu
