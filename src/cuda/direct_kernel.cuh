// The pass for cuda/direct.h's plans. Every address is ready before the wait, every load is issued
// before the first use of any, and the longest chain, from position to table, comes first.
#pragma once

#include "cuda/direct.h"
#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

RK_DEVICE int32_t step_to(const Steps& steps, uint32_t b, uint32_t s, uint32_t head = 0) {
  return (b * steps.batch) + (s * steps.token) + (head * steps.head);
}

template <typename Byte>
RK_DEVICE Byte* stepped(Byte* base, int32_t steps, int size) {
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
template <int kRun, bool kStaged>
RK_DEVICE Settings known(Settings settings) {
  if (kRun == 1 && !kStaged) settings.options &= ~kNotForOneHead;
  settings.set(Option::kRoundSum, true);
  if (!kStaged) settings.set(Option::kExactMean, true);
  return settings;
}

// One item of kRun heads. Weight is void if no stream has a norm. A kStaged kernel takes norms of
// any layout, and the fp32 output.
template <typename T, typename Table, typename Weight, int kRun, bool kStaged, bool kAligned = true>
class DirectThread {
 public:
  // An idle thread takes token 0, and writes nothing.
  RK_DEVICE DirectThread(const DirectPlan& plan, const DirectStream& stream, uint32_t token,
                         int head, int index, bool active)
      : plan_(plan),
        stream_(stream),
        settings_(known<kRun, kStaged>(pinned(stream.settings))),
        token_(token),
        where_(plan.tokens.divide(token)),
        head_(head),
        active_(active),
        both_(kRun > 1 && head + stream.groups.value < stream.heads),
        leads_(active && (index | head) == 0),
        rotated_(index < stream.rotated_items),
        chunks_(direct_chunks(stream, index)),
        gap_(pinned((chunks_[1] - chunks_[0]) * kChunkBytes)),
        token_read_(plan.lookup, plan.positions + step_to(plan.position_steps, b(), s()),
                    plan.slots + step_to(plan.slot_steps, b(), s()), b(), s()),
        in_(pinned(stepped(stream.in,
                           step_to(stream.in_steps, b(), s(), head) + (chunks_[0] * kSteps),
                           kStepBytes))),
        in_step_(both_ ? stream.in_steps.head * stream.groups.value : 0),
        weight_(
            pinned(stepped(stream.weight, (head * stream.weight_step) + chunks_[0], kWeightBytes))),
        table_(pinned(step_to(plan.table_steps, b(), 0, index))),
        out_steps_{pinned(stream.out_steps.batch), pinned(stream.out_steps.token), 0},
        out_(pinned(stepped(stream.out, (head * stream.out_steps.head) + (chunks_[0] * kSteps),
                            out_bytes()))) {}

  RK_DEVICE Spans spans(int first_column) const {
    const auto span = [&](int chunk) {
      return Span{first_column + (chunk * kChunk<T>), kChunk<T>};
    };
    return {span(chunks_[0]), span(chunks_[1])};
  }

  // Two heads with a norm are for large passes, where registers count for more than latency.
  RK_DEVICE void wait() const {
    if (kNorms && kRun > 1) return wait_for_previous_kernel();
    wait_with(settings_, token_read_.digest(plan_.lookup), in_, gap_, kNorms ? weight_ : nullptr,
              table_, plan_.cos, plan_.table_gap, out_, out_steps_.batch, out_steps_.token);
  }

  template <typename Sums>
  RK_DEVICE void run(Sums& sums) {
    token_read_.read(plan_.lookup);
    Heads x;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const char* at = stepped(in_, i * in_step_, kStepBytes);
      x[i] = {load(at), load(at + gap_)};
    }
    const bool has_norm = kNorms && settings_.has(Option::kNorm);
    Two<Factors<kChunk<T>>> weights;
    if (has_norm) {
      weights[0].read_chunk(weight_, kDType<Weight>);
      weights[1].read_chunk(weight_ + (gap_ / kChunkBytes * kWeightBytes), kDType<Weight>);
    }
    if ((kRun > 1 || kStaged) && s() + plan_.ahead < plan_.tokens.value) look_ahead();
    const Place place = token_read_.place(plan_, b(), s(), token_, leads_);
    const Two<Factors<kChunk<T>>> angles = read_angles(place);
    const bool cached = settings_.has(Option::kToCache);
    out_ = stepped(out_, step_to(out_steps_, cached ? place.block : b(), cached ? place.slot : s()),
                   out_bytes());

    if (has_norm) normalise(x, weights, sums);  // while the table arrives
    if (!active_ || !place.writes(settings_)) return;
    if (kStaged && settings_.has(Option::kWidened)) {
      widen(x[0], head_);
      if (both_) widen(x[kRun - 1], head_ + stream_.groups.value);
    }
    if (rotated_) {
      const Rotor<T, Tables::kPlain> rotor(settings_, place.action,
                                           {angles[0].values(kDType<Table>)},
                                           {angles[1].values(kDType<Table>)});
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = rotor(settings_, x[i]);
    }
    write(x[0], 0);
    if (both_) write(x[kRun - 1], stream_.groups.value);
  }

 private:
  using Heads = Array<Two<Chunk>, kRun>;
  static constexpr bool kNorms = !std::is_void_v<Weight>;
  static constexpr int kWeightBytes = kChunk<T> * sizeof(std::conditional_t<kNorms, Weight, T>);

  // Of a stream's input and output.
  static constexpr int kSteps = kAligned ? 1 : kChunk<T>;
  static constexpr int kStepBytes = kChunkBytes / kSteps;

  RK_DEVICE static Chunk load(const char* at) {
    return kAligned ? load_at<T, true>(at, 1, kChunk<T>) : load_shifted<T>(at);
  }

  template <int kWords>
  RK_DEVICE void store(int32_t steps, const Two<Words<kWords>>& words) const {
    constexpr int kBytes = kWords * 4 / kChunk<T>;
    char* at = stepped(out_, steps, kChunk<T> * kBytes / kSteps);
    store_at<kBytes, kAligned>(at, 1, kChunk<T>, words[0]);
    store_at<kBytes, kAligned>(at + (gap_ / int{sizeof(T) / kBytes}), 1, kChunk<T>, words[1]);
  }

  RK_DEVICE uint32_t b() const { return where_.quotient; }
  RK_DEVICE uint32_t s() const { return where_.remainder; }
  RK_DEVICE int out_bytes() const {
    return settings_.has(Option::kQuantise) ? kStepBytes / sizeof(T) : kStepBytes;
  }

  RK_DEVICE void look_ahead() const {
    const int32_t ahead = step_to(stream_.in_steps, 0, plan_.ahead);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      prefetch_at(stepped(in_, ahead + (i * in_step_), kStepBytes));
      prefetch_at(stepped(in_, ahead + (i * in_step_), kStepBytes) + gap_);
    }
    if (leads_)
      token_read_.prefetch(plan_.lookup, step_to(plan_.position_steps, 0, plan_.ahead),
                           step_to(plan_.slot_steps, 0, plan_.ahead));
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
  RK_DEVICE void normalise(Heads& x, const Two<Factors<kChunk<T>>>& weights, Sums& sums) const {
    const auto put = [&](int i) {
      const Two<Values<T>> values = unpack_both<T>(x[i]);
      sums.template put<true>(i, values * values, active_);
    };
    if constexpr (kStaged) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) put(i);
      sums.finish();
      if (!active_) return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (!kStaged) put(i);
      const Two<Values<T>> y =
          normalised<T>(settings_, unpack_both<T>(x[i]), x[i], Rms(sums.total(i), settings_));
      const Two<Values<T>> w = {weights[0].values(kDType<Weight>),
                                weights[1].values(kDType<Weight>)};
      x[i] = pack_both<T>(y * with_offset(settings_, w));
    }
  }

  RK_DEVICE void widen(const Two<Chunk>& x, int head) const {
    constexpr int kBytes = kChunk<T> * sizeof(float);
    const int32_t row = step_to(plan_.widened_steps, b(), s(), head);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store_at<4, true>(stepped(plan_.widened, row + chunks_[i], kBytes), 1, kChunk<T>,
                        pack<float>(unpack<T>(x[i])));
    }
  }

  RK_DEVICE void write(const Two<Chunk>& x, int further_heads) const {
    const int32_t steps = further_heads * stream_.out_steps.head;
    if (settings_.has(Option::kQuantise)) {
      store(steps, quantised<T>(x, stream_.scale[(head_ + further_heads) * stream_.scale_step]));
    } else {
      store(steps, x);
    }
  }

  const DirectPlan& plan_;
  const DirectStream& stream_;
  Settings settings_;
  uint32_t token_;
  Divisor::Result where_;
  int head_;
  bool active_;
  bool both_;  // otherwise the second head is the first again, and is not written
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

// The bound on threads is there to bound registers: to 64, 80 or 96.
template <typename Table, typename Weight, int kRun, bool kStaged>
constexpr int direct_bound() {
  if (std::is_void_v<Weight>) return 1024;
  const bool lean = !kStaged && sizeof(Table) == 2;
  if (kRun == 1) return lean ? 1024 : 768;
  return lean ? 768 : 640;
}

template <typename T, typename Table, typename Weight, int kRun, bool kStaged, bool kAligned = true>
__global__ void __launch_bounds__(direct_bound<Table, Weight, kRun, kStaged>())
    direct_kernel(const __grid_constant__ DirectPlan plan) {
  using Thread = DirectThread<T, Table, Weight, kRun, kStaged, kAligned>;
  const int which = int{blockIdx.x >= plan.second_block} + int{blockIdx.x >= plan.third_block};
  const DirectStream& stream = plan.streams[which];
  const auto [task, index] =
      stream.items.divide(((blockIdx.x - stream.first_block) * stream.threads) + threadIdx.x);
  const auto [step, head] = stream.groups.divide(task);
  const uint32_t token = (blockIdx.y * plan.slab) + step;
  const bool active = step < plan.slab && token < plan.total;

  if constexpr (kStaged) {
    const Layout& layout = plan.layouts[which];
    const bool seated = active && threadIdx.x < stream.threads;
    Thread thread(plan, stream, seated ? token : 0, head, index, seated);
    const auto [row, seat] = layout.row_threads.divide(threadIdx.x);
    // Across heads, a head's columns follow those of the heads before it.
    const int heads_before = kRun == 1 ? stream.items.divide(seat).quotient : 0;
    StagedSums<kRun> sums(layout, row, seat,
                          thread.spans(heads_before * stream.chunks * kChunk<T>));
    thread.wait();
    thread.run(sums);
  } else {
    // All lanes of a head leave together, so the shuffles of those that stay are whole.
    if (!active) return;
    Thread thread(plan, stream, token, head, index, true);
    DirectSums<kRun> sums;
    thread.wait();
    thread.run(sums);
  }
}

}  // namespace rk::cuda
