// The kernel for cuda/hidden.h's plans. A thread holds its items rounded to T, and both ways to cut
// a row into items leave the terms in the lanes that sum them.
#pragma once

#include "cuda/hidden.h"
#include "cuda/kernels.h"
#include "cuda/norm.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// A warp takes a narrow row. Each lane has two neighbours of every 64 columns, and so two partials.
template <typename T>
class WarpCut {
 public:
  static constexpr int kItems = kNarrowWidth / kWarp / (2 * kChunk<T>);

  RK_DEVICE explicit WarpCut(const HiddenPlan& plan) : trips_(plan.width / kPartials) {}

  RK_DEVICE static uint32_t row() {
    return (blockIdx.x * (blockDim.x / kWarp)) + (threadIdx.x / kWarp);
  }
  RK_DEVICE static uint32_t offset() { return threadIdx.x % kWarp * kPiece; }
  RK_DEVICE bool has(int item) const { return item * kTrips < trips_; }

  // What is past the row's end reads as a value that takes no slow way.
  RK_DEVICE Two<Chunk> load(const char* at, int item) const {
    Two<Chunk> x = pack_both<T>({filled<kChunk<T>>(1), filled<kChunk<T>>(1)});
    for_pieces(item, [&](int k, int bytes) {
      Words<kPiece / 4> piece;
      load_nth<kPiece>(piece, 0, at + bytes);
#pragma unroll
      for (int w = 0; w < kPiece / 4; ++w) x[(k + w) / 4][(k + w) % 4] = piece[w];
    });
    return x;
  }

  RK_DEVICE void store(char* at, int item, const Two<Chunk>& x) const {
    for_pieces(item, [&](int k, int bytes) {
      Words<kPiece / 4> piece;
#pragma unroll
      for (int w = 0; w < kPiece / 4; ++w) piece[w] = x[(k + w) / 4][(k + w) % 4];
      store_nth<kPiece>(piece, 0, at + bytes);
    });
  }

  RK_DEVICE void prefetch(const char* at) const {
    const int lane = threadIdx.x % kWarp;
    if (lane < 2 * trips_) prefetch_at(at + (lane * (kTripBytes / 2 - kPiece)));
  }

  RK_DEVICE void put(int item, const Two<Values<T>>& terms) {
    for_pieces(item, [&](int k, int /*bytes*/) {
      const int first = k * 4 / sizeof(T);
      const Values<T>& chunk = terms[first / kChunk<T>];
      partials_ = partials_ + Floats<2>{chunk[first % kChunk<T>], chunk[(first % kChunk<T>)+1]};
    });
  }

  RK_DEVICE float total() const { return fold(partials_); }

 private:
  static constexpr int kPiece = 2 * sizeof(T);
  static constexpr int kTrips = kChunk<T>;  // of an item
  static constexpr int kTripBytes = kPartials * sizeof(T);

  // Calls visit(first word, byte offset) for each piece that the row has.
  template <typename Visit>
  RK_DEVICE void for_pieces(int item, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kTrips; ++i) {
      const int trip = (item * kTrips) + i;
      if (trip < trips_) visit(i * kPiece / 4, trip * kTripBytes);
    }
  }

  int trips_;
  Floats<2> partials_ = {};
};

// A block takes a wide row, by segment_spans().
template <typename T, int kCount>
class BlockCut {
 public:
  static constexpr int kItems = kCount;

  RK_DEVICE explicit BlockCut(const HiddenPlan& plan)
      : spans_(segment_spans<T>(threadIdx.x, plan.width)), sums_(plan.segments, spans_) {}

  RK_DEVICE static uint32_t row() { return blockIdx.x; }
  RK_DEVICE uint32_t offset() const { return spans_[0].first * sizeof(T); }
  RK_DEVICE bool has(int item) const { return has(item, 0); }

  RK_DEVICE Two<Chunk> load(const char* at, int item) const {
    Two<Chunk> x = {};
    for_chunks(item, [&](int i, int bytes) { load_nth<kChunkBytes>(x[i], 0, at + bytes); });
    return x;
  }

  RK_DEVICE Two<Chunk> load_anywhere(const char* at, int item) const {
    Two<Chunk> x = {};
    for_chunks(item, [&](int i, int bytes) { x[i] = load_shifted<T>(at + bytes); });
    return x;
  }

  RK_DEVICE void store(char* at, int item, const Two<Chunk>& x) const {
    for_chunks(item, [&](int i, int bytes) { store_nth<kChunkBytes>(x[i], 0, at + bytes); });
  }

  RK_DEVICE void prefetch(const char* at) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      for_chunks(item, [&](int, int bytes) { prefetch_at(at + bytes); });
    }
  }

  RK_DEVICE void put(int item, const Two<Values<T>>& terms) {
    sums_.template put<true>(0, terms, true, columns_before(item));
  }

  RK_DEVICE float total() {
    sums_.finish();
    return sums_.total(0);
  }

 private:
  RK_DEVICE static int columns_before(int item) { return item * blockDim.x * 2 * kChunk<T>; }
  RK_DEVICE bool has(int item, int chunk) const {
    return spans_[chunk].count > columns_before(item);
  }

  template <typename Visit>
  RK_DEVICE void for_chunks(int item, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (has(item, i)) visit(i, (columns_before(item) + (i * kPartials)) * sizeof(T));
    }
  }

  Spans spans_;
  SegmentSums<1> sums_;
};

// kAligned is about the input.
template <typename T, typename Cut, bool kAligned = true>
__global__ void __launch_bounds__(kMostThreads)
    hidden_kernel(const __grid_constant__ HiddenPlan plan) {
  constexpr int kItems = Cut::kItems;
  constexpr bool kEarlyWeights = kItems <= 2;  // if registers allow, since it saves a trip to L2
  const uint32_t row = Cut::row();
  if (row >= plan.rows) return;
  Cut cut(plan);
  const auto at = [&](const HiddenPlan::Rows& rows, uint32_t index) {
    return rows.first + (index * rows.stride) + cut.offset();
  };
  Settings settings = plan.settings;
  settings.set(Option::kRoundSum, true);
  const bool adds = settings.has(Option::kResidual);
  const char* in = pinned(at(plan.in, row));
  const char* weight = pinned(at(plan.weight, plan.heads.divide(row).remainder));

  wait_with(settings, in, weight);
  Array<Two<Chunk>, kItems> x;
  Array<Two<Chunk>, kItems> w;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if constexpr (kAligned) {
      x[i] = cut.load(in, i);
    } else {
      x[i] = cut.load_anywhere(in, i);
    }
  }
  if (row + plan.ahead < plan.rows) {
    cut.prefetch(at(plan.in, row + plan.ahead));
    if (adds) cut.prefetch(at(plan.residual, row + plan.ahead));
  }
  const auto read_weights_early = [&] {
#pragma unroll
    for (int i = 0; i < kItems && kEarlyWeights; ++i) w[i] = cut.load(weight, i);
  };
  if (adds) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      x[i] =
          pack_both<T>(unpack_both<T>(cut.load(at(plan.residual, row), i)) + unpack_both<T>(x[i]));
    }
    read_weights_early();
#pragma unroll
    for (int i = 0; i < kItems && settings.has(Option::kSum); ++i)
      cut.store(at(plan.sum, row), i, x[i]);
  } else {
    read_weights_early();
  }

#pragma unroll
  for (int i = 0; i < kItems; ++i) cut.put(i, unpack_both<T>(x[i]) * unpack_both<T>(x[i]));
  const Rms rms = rms_of(cut.total(), settings);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (!cut.has(i)) break;
    if (!kEarlyWeights) w[i] = cut.load(weight, i);
    // Unpacking again takes fewer registers than keeping the floats of every item.
    const Two<Chunk> bits = kItems == 1 ? x[i] : pinned(x[i]);
    const Two<Values<T>> y = normalised<T>(settings, unpack_both<T>(bits), bits, {rms});
    cut.store(at(plan.out, row), i, pack_both<T>(y * with_offset(settings, unpack_both<T>(w[i]))));
  }
}

}  // namespace rk::cuda
