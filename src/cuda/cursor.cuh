// Where the two chunks of an item lie in one tensor. Making a cursor does all the address
// arithmetic, so a kernel makes its cursors before it waits for the previous one.
#pragma once

#include "cuda/access.cuh"

namespace rk::cuda {

template <typename T, bool kAligned>
class Cursor {
 public:
  Cursor() = default;
  // `row` is the offset of channel 0, and `size` that of the tensor's elements.
  RK_DEVICE Cursor(const View& view, int64_t row, const Spans& spans, int size = sizeof(T))
      : stride_(kAligned ? 1 : view.channel),
        first_(pinned(static_cast<char*>(view.data) + ((row + (spans[0].first * stride_)) * size))),
        gap_((spans[1].first - spans[0].first) * stride_ * size),
        counts_{spans[0].count, spans[1].count} {}

  RK_DEVICE uint32_t digest() const { return digest_of(first_, gap_, counts_[0], counts_[1]); }

  RK_DEVICE void advance(int64_t elements, int size = sizeof(T)) { first_ += elements * size; }

  // The item of T that is so many elements further on.
  RK_DEVICE Cursor moved(int64_t elements) const {
    Cursor cursor = *this;
    cursor.first_ += elements * int{sizeof(T)};
    return cursor;
  }

  // Zeros unless `live`.
  RK_DEVICE Two<Chunk> load(bool live = true) const {
    return {load_at<T, kAligned>(first_, stride_, live ? counts_[0] : 0),
            load_at<T, kAligned>(first_ + gap_, stride_, live ? counts_[1] : 0)};
  }

  // Stores what two chunks of T became: as many elements, of any size.
  template <int kWords>
  RK_DEVICE void store(const Two<Words<kWords>>& words) const {
    constexpr int kBytes = kWords * 4 / kChunk<T>;
    store_at<kBytes, kAligned>(first_, stride_, counts_[0], words[0]);
    store_at<kBytes, kAligned>(first_ + gap_, stride_, counts_[1], words[1]);
  }

  RK_DEVICE void prefetch() const {
    if (counts_[0] > 0) prefetch_at(first_);
    if (counts_[1] > 0) prefetch_at(first_ + gap_);
  }

 private:
  int64_t stride_;
  char* first_;
  int64_t gap_;
  Two<int> counts_;
};

// Rounds to Out on the way.
template <typename Out, typename T, bool kAligned>
RK_DEVICE void store_as(const View& view, int64_t row, const Spans& spans,
                        const Two<Values<T>>& values) {
  using Packed = decltype(pack<Out>(values[0]));
  Cursor<T, kAligned>(view, row, spans, sizeof(Out))
      .store(Two<Packed>{pack<Out>(values[0]), pack<Out>(values[1])});
}

}  // namespace rk::cuda
