// The pass for cuda/direct.h's plans. Every address is ready before the wait, every load is issued
// before the first use of any, and the longest chain, from position to table, comes first.
#pragma once

#include "cuda/direct.h"
#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

#ifndef RK_BOUND
#define RK_BOUND 640
#endif
namespace rk::cuda {

RK_DEVICE int32_t step_to(const Steps& steps, uint32_t b, uint32_t s, uint32_t head = 0) {
  return (b * steps.batch) + (s * steps.token) + (head * steps.head);
}

template <typename Byte>
RK_DEVICE Byte* stepped(Byte* base, int32_t steps, int size = kChunkBytes) {
  return base + (int64_t{steps} * size);
}

// The chunks of item_at()'s item. A plain item with only one has it twice.
RK_DEVICE Two<int> direct_chunks(const DirectStream& stream, int index) {
  const int pairs = stream.rotated_items;
  if (index < pairs) return {stream.leading_chunks + index, stream.leading_chunks + pairs + index};
  const auto plain = [&](int i) { return i < stream.leading_chunks ? i : i + (2 * pairs); };
  const int first = plain(index - pairs);
  const int second = plain(index - pairs + stream.plain_items);
  return {first, second < stream.chunks ? second : first};
}

// Clears and sets the options that a kernel is compiled without and with.
template <Direct kMode>
RK_DEVICE Settings known(Settings settings) {
#ifdef RK_MASK
  if (kMode == Direct::kOneHead) settings.options &= (RK_MASK);
#endif
  settings.set(Option::kRoundSum, true);
  if (kMode != Direct::kStaged) settings.set(Option::kExactMean, true);
  return settings;
}

// One item of a run of heads. Weight is void if no stream has a norm.
template <typename T, typename Table, typename Weight, Direct kMode>
class DirectThread {
 public:
  // An idle thread takes token 0, and writes nothing.
  RK_DEVICE DirectThread(const DirectPlan& plan, const DirectStream& stream, uint32_t token,
                         int head, int index, bool active)
      : plan_(plan),
        stream_(stream),
        settings_(known<kMode>(pinned(stream.settings))),
        token_(token),
        where_(plan.tokens.divide(token)),
        head_(head),
        heads_(!active  ? 0
               : kLoops ? min(stream.run, stream.heads - head)
                        : 1),
        leads_(active && (index | head) == 0),
        rotated_(index < stream.rotated_items),
        chunks_(direct_chunks(stream, index)),
        gap_(pinned((chunks_[1] - chunks_[0]) * kChunkBytes)),
        token_read_(plan.lookup, plan.positions + step_to(plan.position_steps, b(), s()),
                    plan.slots + step_to(plan.slot_steps, b(), s()), b(), s()),
        in_(pinned(stepped(stream.in, step_to(stream.in_steps, b(), s(), head) + chunks_[0]))),
        in_step_(kLoops ? pinned(stream.in_steps.head) : 0),
        weight_(
            pinned(stepped(stream.weight, (head * stream.weight_step) + chunks_[0], kWeightBytes))),
        table_(pinned(step_to(plan.table_steps, b(), 0, index))),
        out_steps_{pinned(stream.out_steps.batch), pinned(stream.out_steps.token),
                   pinned(stream.out_steps.head)},
        out_(pinned(stepped(stream.out, (head * out_steps_.head) + chunks_[0], out_bytes()))) {}

  RK_DEVICE Spans spans(int first_column) const {
    const auto span = [&](int chunk) {
      return Span{first_column + (chunk * kChunk<T>), kChunk<T>};
    };
    return {span(chunks_[0]), span(chunks_[1])};
  }

  RK_DEVICE uint32_t digest() const {
    return digest_of(settings_, token_read_.digest(plan_.lookup), in_, gap_,
                     kNorms ? weight_ : nullptr, table_, plan_.cos, plan_.table_gap, out_,
                     out_steps_.batch, out_steps_.token);
  }

  template <typename Sums>
  RK_DEVICE void run(Sums& sums) {
    token_read_.read(plan_.lookup);
    Two<Chunk> x = load(0);
    Two<Chunk> next = {};
    if (kLoops && heads_ > 1) next = load(1);
    Two<Factors<kChunk<T>>> weights;
    if (has_norm()) {
      weights[0].read_chunk(weight_, kDType<Weight>);
      weights[1].read_chunk(weight_ + (gap_ / kChunkBytes * kWeightBytes), kDType<Weight>);
    }
    const bool large = kLoops && s() + plan_.ahead < plan_.tokens.value;
    if (large) look_ahead();
    const Place place = token_read_.place(plan_, b(), s(), token_, leads_);
    const Two<Factors<kChunk<T>>> angles = read_angles(place);
    const bool cached = settings_.has(Option::kToCache);
    out_ = stepped(out_, step_to(out_steps_, cached ? place.block : b(), cached ? place.slot : s()),
                   out_bytes());
    const auto weight_values = [&] {
      return with_offset(settings_, Two<Values<T>>{weights[0].values(kDType<Weight>),
                                                   weights[1].values(kDType<Weight>)});
    };
    const auto make_rotor = [&]() -> Rotor<T, Tables::kPlain> {
      if (!rotated_) return {};
      return {settings_,
              place.action,
              {angles[0].values(kDType<Table>)},
              {angles[1].values(kDType<Table>)}};
    };

    if constexpr (!kLoops) {
      // The table arrives while the norm is computed.
      if (has_norm()) x = pack_both<T>(norm(x, sums, true) * weight_values());
      if (place.writes(settings_)) write(make_rotor()(settings_, x), 0);
    } else {
      Two<Values<T>> w;
      if (has_norm()) w = weight_values();
      const Rotor<T, Tables::kPlain> rotor = make_rotor();
      const int writes = place.writes(settings_) ? heads_ : 0;
      const int run = stream_.run;
#pragma unroll 1
      for (int i = 0; i < run; ++i) {
        if (large && i + kPrefetchedHeads < heads_) prefetch((i + kPrefetchedHeads) * in_step_);
        if (has_norm()) x = pack_both<T>(norm(x, sums, i < heads_) * w);
        if (i < writes) write(rotor(settings_, x), i);
        x = next;
        if (i + 2 < heads_) next = load(i + 2);
      }
    }
  }

 private:
  static constexpr bool kNorms = !std::is_void_v<Weight>;
  static constexpr bool kLoops = kMode != Direct::kOneHead;
  static constexpr int kWeightBytes = kChunk<T> * sizeof(std::conditional_t<kNorms, Weight, T>);

  RK_DEVICE uint32_t b() const { return where_.quotient; }
  RK_DEVICE uint32_t s() const { return where_.remainder; }
  RK_DEVICE bool has_norm() const { return kNorms && settings_.has(Option::kNorm); }
  RK_DEVICE int out_bytes() const {
    return settings_.has(Option::kQuantise) ? kChunk<T> : kChunkBytes;
  }

  RK_DEVICE Two<Chunk> load(int head) const {
    Two<Chunk> x;
    load_piece<0, kChunkBytes>(x[0], stepped(in_, head * in_step_));
    load_piece<0, kChunkBytes>(x[1], stepped(in_, head * in_step_) + gap_);
    return x;
  }

  RK_DEVICE void prefetch(int32_t steps) const {
    prefetch_at(stepped(in_, steps));
    prefetch_at(stepped(in_, steps) + gap_);
  }

  RK_DEVICE void look_ahead() const {
    const int32_t ahead = step_to(stream_.in_steps, 0, plan_.ahead);
#pragma unroll
    for (int i = 0; i < kPrefetchedHeads; ++i) {
      if (i < heads_) prefetch(ahead + (i * in_step_));
    }
  }

  RK_DEVICE Two<Factors<kChunk<T>>> read_angles(const Place& place) const {
    constexpr int kBytes = kChunk<T> / 2 * sizeof(Table);
    Two<Factors<kChunk<T>>> angles;
    if (!rotated_ || place.action != Action::kRotate) return angles;
    const int32_t low = table_ + step_to(plan_.table_steps, 0, place.rows[0]);
    const int32_t high = low + plan_.table_gap;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const char* table = i == 0 ? plan_.cos : plan_.sin;
      angles[i].read_halves({stepped(table, low, kBytes), stepped(table, high, kBytes)},
                            {true, true}, kDType<Table>);
    }
    return angles;
  }

  template <typename Sums>
  RK_DEVICE Two<Values<T>> norm(const Two<Chunk>& x, Sums& sums, bool live) const {
    const Two<Values<T>> values = unpack_both<T>(x);
    sums.template put<true>(0, values * values, live);
    sums.finish();
    // A staged row that is not live has garbage for its total, which could take the slow ways.
    const float sum = kMode != Direct::kStaged || live ? sums.total(0) : 1;
    return normalised<T>(settings_, values, x, Rms(sum, settings_));
  }

  RK_DEVICE void write(const Two<Chunk>& x, int head) const {
    if (settings_.has(Option::kQuantise)) {
      char* at = stepped(out_, head * out_steps_.head, kChunk<T>);
      const auto bytes = quantised<T>(x, stream_.scale[(head_ + head) * stream_.scale_step]);
      store_piece<0, kChunk<T>>(bytes[0], at);
      store_piece<0, kChunk<T>>(bytes[1], at + (gap_ / int{sizeof(T)}));
    } else {
      char* at = stepped(out_, head * out_steps_.head);
      store_piece<0, kChunkBytes>(x[0], at);
      store_piece<0, kChunkBytes>(x[1], at + gap_);
    }
  }

  const DirectPlan& plan_;
  const DirectStream& stream_;
  Settings settings_;
  uint32_t token_;
  Divisor::Result where_;
  int head_;
  int heads_;
  bool leads_;
  bool rotated_;
  Two<int> chunks_;
  int gap_;  // bytes from the first chunk to the second
  TokenRead token_read_;
  const char* in_;
  int32_t in_step_;
  const char* weight_;
  int32_t table_;
  Steps out_steps_;
  char* out_;
};

// The bound on threads is there to bound registers: 1,024 threads leave each 64, and 640 leave 96.
template <typename Table, typename Weight, Direct kMode>
inline constexpr int kDirectBound = kMode == Direct::kOneHead ? (sizeof(Table) == 2 ? 1024 : 768)
                                    : std::is_void_v<Weight>  ? 768
                                                              : RK_BOUND;

template <typename T, typename Table, typename Weight, Direct kMode>
__global__ void __launch_bounds__(kDirectBound<Table, Weight, kMode>)
    direct_kernel(const __grid_constant__ DirectPlan plan) {
  const int which = int{blockIdx.x >= plan.second_block} + int{blockIdx.x >= plan.third_block};
  const DirectStream& stream = plan.streams[which];
  const auto [task, index] =
      stream.items.divide(((blockIdx.x - stream.first_block) * stream.threads) + threadIdx.x);
  const auto [step, group] = stream.groups.divide(task);
  const uint32_t token = (blockIdx.y * plan.slab) + step;
  const bool active = step < plan.slab && token < plan.total;
  const int head = kMode == Direct::kOneHead ? group : group * stream.run;

  if constexpr (kMode == Direct::kStaged) {
    const Layout& layout = plan.layouts[which];
    const bool seated = active && threadIdx.x < stream.threads;
    DirectThread<T, Table, Weight, kMode> thread(plan, stream, seated ? token : 0, head, index,
                                                 seated);
    const auto [row, seat] = layout.row_threads.divide(threadIdx.x);
    // Across heads, a head's columns follow those of the heads before it.
    const int heads_before = stream.items.divide(seat).quotient;
    StagedSums<1> sums(layout, row, seat, thread.spans(heads_before * stream.chunks * kChunk<T>));
    wait_with(thread);
    thread.run(sums);
  } else {
    // All lanes of a head leave together, so the shuffles of those that stay are whole.
    if (!active) return;
    DirectThread<T, Table, Weight, kMode> thread(plan, stream, token, head, index, true);
    DirectSums<1> sums;
    wait_with(thread);
    thread.run(sums);
  }
}

}  // namespace rk::cuda
