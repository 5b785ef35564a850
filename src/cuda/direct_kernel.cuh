// The pass for cuda/direct.h's plans. Every address is ready before the wait, every load is issued
// before the first use of any, and the longest chain, from position to table, comes first.
#pragma once

#include "cuda/direct_seat.cuh"
#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/sum.cuh"

namespace rk::cuda {

// One item of kRun heads. Weight is void if no operand has a norm. A kStaged kernel takes norms of
// any layout, and the fp32 output.
template <typename T, typename Table, typename Weight, int kRun, bool kStaged, Mode kMode>
class DirectThread {
  static constexpr bool kExtra = kMode == Mode::kExtra;
  static constexpr bool kShortest = kRun == 1 && !kStaged && !kExtra;
  static constexpr bool kShifted = kMode == Mode::kShifted;
  static constexpr int kInBytes = kShifted ? sizeof(T) : kChunkBytes;  // of a step
  static constexpr bool kAcross = kMode == Mode::kAcross;
  static constexpr Tables kTables = kMode == Mode::kFullWidth ? Tables::kFullWidth : Tables::kAny;
  using Angles = Array<Two<Factors<kChunk<T>>>, kSidesOf<kTables>>;

 public:
  RK_DEVICE DirectThread(const DirectPlan& plan, const DirectOperand& operand, uint32_t token,
                         int head, int index, bool active)
      : plan_(plan),
        operand_(operand),
        settings_(known<kShortest, kStaged>(pinned(operand.settings))),
        token_(token),
        where_(plan.tokens.divide(token)),
        head_(head),
        active_(active),
        both_(kRun > 1 && head + operand.groups.value < operand.heads),
        leads_(active && (index | head) == 0),
        rotated_(index < operand.rotated_items),
        index_(index),
        chunks_(direct_chunks(operand, index)),
        out_chunks_(direct_chunks(operand, index,
                                  only(Option::kWriteInterleaved, Option::kReadInterleaved))),
        gap_(pinned((chunks_[1] - chunks_[0]) * kChunkBytes)),
        token_read_(token_read_at<kExtra>(plan.direct_tokens, plan.lookup, b(), s())),
        in_(pinned(stepped(
            operand.in,
            step_to(operand.in_steps, b(), s(), head) + (chunks_[0] * (kChunkBytes / kInBytes)),
            kInBytes))),
        in_step_(both_ ? operand.in_steps.head * operand.groups.value : 0),
        weight_(pinned(
            stepped(operand.weight, (head * operand.weight_step) + chunks_[0], kWeightBytes))),
        table_(pinned(step_to(plan.direct_tokens.table_steps, b(), 0, index))),
        out_steps_{pinned(operand.out_steps.batch), pinned(operand.out_steps.token), 0},
        out_(pinned(
            stepped(operand.out, (head * operand.out_steps.head) + out_chunks_[0], out_bytes()))) {}

  RK_DEVICE Spans spans(int first_column) const {
    return moved(spans_of<T>(chunks_), first_column, 0);
  }

  // Two heads with a norm are for large passes, where registers count for more than latency.
  RK_DEVICE void wait() const {
    if (kNorms && kRun > 1) return wait_for_previous_kernel();
    wait_with(settings_, token_read_.digest(plan_.lookup), in_, gap_, kNorms ? weight_ : nullptr,
              table_, tokens().cos, tokens().table_gap, out_, out_steps_.batch, out_steps_.token);
  }

  template <typename Sums>
  RK_DEVICE void run(Sums& sums) {
    token_read_.read(plan_.lookup);
    Heads x;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const char* at = stepped(in_, i * in_step_, kInBytes);
      x[i] = {load(at), load(at + gap_)};
    }
    const bool has_norm = kNorms && settings_.has(Option::kNorm);
    Weights weights;
    if constexpr (kNorms) weights = read_weights();
    if ((kRun > 1 || kStaged) && s() + plan_.ahead < plan_.tokens.value) look_ahead();
    const Place place = token_read_.place(plan_, b(), s(), token_, leads_);
    Angles angles;
#pragma unroll
    for (int side = 0; side < kSidesOf<kTables>; ++side) {
      if (!rotated_ || place.action != Action::kRotate) break;
      const int32_t shift =
          side > 0 && plan_.pass.rotation.full_width ? 2 * operand_.rotated_items : 0;
      angles[side] = read_angles<T, Table, kExtra>(tokens(), plan_.pass.positions, table_ + shift,
                                                   index_, place);
    }
    const bool cached = settings_.has(Option::kToCache);
    out_ = stepped(out_, step_to(out_steps_, cached ? place.block : b(), cached ? place.slot : s()),
                   out_bytes());

    const bool norm_last = kExtra && !kStaged && kNorms && settings_.has(Option::kNormLast);
    if (norm_last) rotate(x, angles, place.action);
    if (has_norm) normalise(x, weights, sums);  // while the table arrives
    if (kExtra && !kStaged) __syncwarp();  // in place, a result may land on what another lane reads
    if (!active_ || !place.writes(settings_)) return;
    if (kStaged && settings_.has(Option::kWidened)) {
      widen(x[0], head_);
      if (both_) widen(x[kRun - 1], head_ + operand_.groups.value);
    }
    if (!norm_last) rotate(x, angles, place.action);
    write(x[0], 0);
    if (both_) write(x[kRun - 1], operand_.groups.value);
  }

 private:
  using Heads = Array<Two<Chunk>, kRun>;
  using Weights = Array<Two<Factors<kChunk<T>>>, kAcross ? kRun : 1>;
  static constexpr bool kNorms = !std::is_void_v<Weight>;
  static constexpr int kWeightBytes = kChunk<T> * sizeof(std::conditional_t<kNorms, Weight, T>);

  RK_DEVICE static Chunk load(const char* at) {
    return kShifted ? load_shifted<T>(at) : load_at<T, true>(at, 1, kChunk<T>);
  }

  template <int kWords>
  RK_DEVICE void store(int32_t steps, const Two<Words<kWords>>& words) const {
    constexpr int kBytes = kWords * 4;
    char* at = stepped(out_, steps, kBytes);
    if (rotated_ && only(Option::kReadInterleaved, Option::kWriteInterleaved)) {
      // The item's pairs are two runs of half a chunk, as they are in the table.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_nth<kBytes / 2>(words[i / 2], i % 2,
                              at + (((i * operand_.rotated_items) - index_) * (kBytes / 2)));
      }
      return;
    }
    store_nth<kBytes>(words[0], 0, at);
    store_nth<kBytes>(
        words[1], 0,
        at + (kExtra ? (out_chunks_[1] - out_chunks_[0]) * kBytes : gap_ / (kChunkBytes / kBytes)));
  }

  RK_DEVICE bool only(Option interleaved, Option other_side) const {
    return kExtra && !kStaged && settings_.has(interleaved) && !settings_.has(other_side);
  }

  RK_DEVICE const DirectTokens& tokens() const { return plan_.direct_tokens; }
  RK_DEVICE int further_heads() const { return both_ ? operand_.groups.value : 0; }
  RK_DEVICE uint32_t b() const { return where_.quotient; }
  RK_DEVICE uint32_t s() const { return where_.remainder; }
  RK_DEVICE int out_bytes() const {
    return settings_.has(Option::kQuantise) ? kChunkBytes / sizeof(T) : kChunkBytes;
  }

  RK_DEVICE void look_ahead() const {
    const int32_t ahead = step_to(operand_.in_steps, 0, plan_.ahead);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      prefetch_at(stepped(in_, ahead + (i * in_step_), kInBytes));
      prefetch_at(stepped(in_, ahead + (i * in_step_), kInBytes) + gap_);
    }
    if (leads_) prefetch_ids(token_read_, plan_);
  }

  RK_DEVICE Weights read_weights() const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < (kAcross ? 2 * kRun : 2); ++i) {
      Factors<kChunk<T>>& factors = weights[i / 2][i % 2];
      const int32_t steps =
          (i / 2 * further_heads() * operand_.weight_step) + (i % 2 * (gap_ / kChunkBytes));
      factors.template set_ones<Weight>();
      if (settings_.has(Option::kWeighted))
        factors.read_chunk(stepped(weight_, steps, kWeightBytes), kDType<Weight>);
    }
    return weights;
  }

  RK_DEVICE void rotate(Heads& x, const Angles& angles, Action action) const {
    if (!rotated_) return;
    const auto values = [&](int i) {
      typename Rotor<T, kTables>::Sides sides;
#pragma unroll
      for (int side = 0; side < kSidesOf<kTables>; ++side) {
        sides[side] = angles[side][i].values(kDType<Table>);
        if (kExtra) sides[side] = scaled<T>(plan_.pass.rotation, sides[side]);
      }
      return sides;
    };
    const Rotor<T, kTables> rotor(settings_, action, values(0), values(1));
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = rotor(settings_, x[i]);
  }

  template <typename Sums>
  RK_DEVICE void normalise(Heads& x, const Weights& weights, Sums& sums) const {
    const auto put = [&](int i) {
      const Two<Values<T>> values = unpack_both<T>(x[i]);
      const int further = kAcross ? i * further_heads() * operand_.chunks * kChunk<T> : 0;
      sums.template put<true>(kAcross ? 0 : i, values * values, active_, further);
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
      const Two<Values<T>> y = normalised<T>(settings_, unpack_both<T>(x[i]), x[i],
                                             {rms_of(sums.total(kAcross ? 0 : i), settings_)});
      const Two<Factors<kChunk<T>>>& own = weights[kAcross ? i : 0];
      const Two<Values<T>> w = {own[0].values(kDType<Weight>), own[1].values(kDType<Weight>)};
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

  RK_DEVICE void write(const Two<Chunk>& x, int further) const {
    const int32_t steps = further * operand_.out_steps.head;
    if (settings_.has(Option::kQuantise)) {
      store(steps, quantised<T>(x, operand_.scale[(head_ + further) * operand_.scale_step]));
    } else {
      store(steps, x);
    }
  }

  const DirectPlan& plan_;
  const DirectOperand& operand_;
  Settings settings_;
  uint32_t token_;
  Divisor::Result where_;
  int head_;
  bool active_;
  bool both_;  // otherwise the second head is the first again, and is not written
  bool leads_;
  bool rotated_;
  int index_;
  Two<int> chunks_;
  Two<int> out_chunks_;
  int gap_;  // bytes from the first chunk to the second
  TokenRead<kExtra> token_read_;
  const char* in_;
  int32_t in_step_;
  const char* weight_;
  int32_t table_;
  Steps out_steps_;
  char* out_;
};

// The bound on threads is there to bound registers: to 64, 80 or 96.
template <typename Table, typename Weight, int kRun, bool kStaged, Mode kMode>
constexpr int direct_bound() {
  if (std::is_void_v<Weight>) return kMode == Mode::kFullWidth ? 768 : 1024;
  const bool lean = !kStaged && kMode == Mode::kPlain && sizeof(Table) == 2;
  if (kRun == 1) return lean ? 1024 : 768;
  return lean ? 768 : 640;
}

template <typename T, typename Table, typename Weight, int kRun, bool kStaged,
          Mode kMode = Mode::kPlain>
__global__ void __launch_bounds__(direct_bound<Table, Weight, kRun, kStaged, kMode>())
    direct_kernel(const __grid_constant__ DirectPlan plan) {
  using Thread = DirectThread<T, Table, Weight, kRun, kStaged, kMode>;
  const DirectSeat seat(plan, kStaged);
  const DirectOperand& operand = plan.operands[seat.operand];

  if constexpr (kStaged) {
    const DirectPlan::Staging& staging = plan.stagings[seat.operand];
    Thread thread(plan, operand, seat.token, seat.group, seat.index, seat.active);
    const auto [row, in_row] = staging.row_threads.divide(threadIdx.x);
    // Across heads, a head's columns follow those of the heads before it.
    constexpr bool kOneRow = kRun == 1 || kMode == Mode::kAcross;
    const int heads_before = kOneRow ? operand.items.divide(in_row).quotient : 0;
    StagedSums<kOneRow ? 1 : kRun, sizeof(T) == 2 && kMode != Mode::kAcross> sums(
        staging.stage, row, thread.spans(heads_before * operand.chunks * kChunk<T>));
    thread.wait();
    thread.run(sums);
  } else {
    // All lanes of a head leave together, so the shuffles of those that stay are whole.
    if (!seat.active) return;
    Thread thread(plan, operand, seat.token, seat.group, seat.index, true);
    DirectSums<kRun> sums;
    thread.wait();
    thread.run(sums);
  }
}

}  // namespace rk::cuda
