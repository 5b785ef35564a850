// The kernel for cuda/pieces.h's plans.
#pragma once

#include "cuda/direct_seat.cuh"
#include "cuda/kernels.h"
#include "cuda/output.cuh"
#include "cuda/rotate.cuh"
#include "cuda/stage.cuh"

namespace rk::cuda {

// One item, of kPiece channels twice, of as many heads as fill kRun pairs of chunks. Weights and
// table entries are the same for all of them, and may have any dtype. Only a kernel without norms
// takes several axes.
template <typename T, int kPiece, int kRun, bool kNorms>
class PieceThread {
 public:
  static constexpr int kPieces = kChunk<T> / kPiece;
  static constexpr int kHeads = kRun * kPieces;

  RK_DEVICE PieceThread(const DirectPlan& plan, const DirectSeat& seat)
      : plan_(plan),
        operand_(plan.operands[seat.operand]),
        seat_(seat),
        settings_(known<false, true>(pinned(operand_.settings))),
        where_(plan.tokens.divide(seat.token)),
        head_(seat.group * kHeads),
        heads_(operand_.heads - head_),
        pieces_(direct_chunks(operand_, seat.index, kPiece == 1 && interleaved())),
        gap_((pieces_[1] - pieces_[0]) * kBytes),
        token_read_(token_read_at<!kNorms>(tokens(), plan.lookup, b(), s())),
        in_(pinned(stepped(operand_.in, step_to(operand_.in_steps, b(), s(), head_) + pieces_[0],
                           kBytes))) {}

  RK_DEVICE void wait() const { wait_with(settings_, token_read_.digest(plan_.lookup), in_, gap_); }

  RK_DEVICE void run() {
    token_read_.read(plan_.lookup);
    load();
    const bool has_norm = kNorms && settings_.has(Option::kNorm);
    Two<Entries> weights;
    if (kNorms && settings_.has(Option::kWeighted)) weights = read_weights();
    if (s() + plan_.ahead < plan_.tokens.value) look_ahead();
    if (has_norm && seat_.active) put_squares();
    const Place place = token_read_.place(plan_, b(), s(), seat_.token, seat_.leads());
    const bool rotated = seat_.index < operand_.rotated_items;
    Two<Entries> angles;
    if (rotated && place.action == Action::kRotate) angles = read_angles(place);
    const bool cached = settings_.has(Option::kToCache);
    const int32_t out = pinned(
        step_to(operand_.out_steps, cached ? place.block : b(), cached ? place.slot : s(), head_));

    if (has_norm) normalise(weights);
    if (!seat_.active || !place.writes(settings_)) return;
    if (rotated) {
      const DType dtype = plan_.pass.rotation.cos.dtype;
      const Rotor<T, Tables::kAny, kPieces> rotor(
          settings_, place.action, {repeated(angles[0], dtype)}, {repeated(angles[1], dtype)});
#pragma unroll
      for (int c = 0; c < kRun; ++c) x_[c] = rotor(settings_, x_[c]);
    }
    write(out);
  }

 private:
  using Entries = Factors<kChunk<T>>;
  static constexpr int kBytes = kPiece * sizeof(T);

  RK_DEVICE const DirectTokens& tokens() const { return plan_.direct_tokens; }
  RK_DEVICE uint32_t b() const { return where_.quotient; }
  RK_DEVICE uint32_t s() const { return where_.remainder; }
  RK_DEVICE bool interleaved() const { return settings_.has(Option::kReadInterleaved); }

  RK_DEVICE static Values<T> repeated(const Entries& entries, DType dtype) {
    const Floats<kPiece> piece = entries.template values<kPiece>(dtype);
    Values<T> values;
#pragma unroll
    for (int k = 0; k < kChunk<T>; ++k) values[k] = piece[k % kPiece];
    return values;
  }

  RK_DEVICE void load() {
    const Two<const char*> first = {in_, pinned(in_ + gap_)};
    x_ = {};
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      // A head past the last is the last again.
      const int32_t steps = min(h, heads_ - 1) * operand_.in_steps.head;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_nth<kBytes>(x_[h / kPieces][i], h % kPieces, stepped(first[i], steps, kBytes));
    }
  }

  // The threads whose pieces share a sector each ask for that of another head.
  RK_DEVICE void look_ahead() const {
    const uint32_t head = static_cast<uint32_t>(seat_.index) % kHeads;
    const char* later = stepped(in_, step_to(operand_.in_steps, 0, plan_.ahead, head), kBytes);
    if (static_cast<int>(head) < heads_) {
      prefetch_at(later);
      prefetch_at(later + gap_);
    }
    if (seat_.leads()) prefetch_ids(token_read_, plan_);
  }

  RK_DEVICE Two<Entries> read_weights() const {
    return read_both<T, 1, kPiece>(weight_dtype(), [&](int i, int, int size) {
      return stepped(operand_.weight, pieces_[i], kPiece * size);
    });
  }

  RK_DEVICE Two<Entries> read_angles(const Place& place) const {
    constexpr int kHalf = (kPiece + 1) / 2;
    const Positions& positions = plan_.pass.positions;
    const DType dtype = plan_.pass.rotation.cos.dtype;
    const auto entry = [&](int i, uint32_t row, int pair, int size) {
      return stepped(i == 0 ? tokens().cos : tokens().sin,
                     step_to(tokens().table_steps, b(), row) + pair, size);
    };
    const bool apart = kPiece > 1 && interleaved();
    if (!apart && (kNorms || positions.axes == 1)) {
      return read_both<T, 1, kPiece>(dtype, [&](int i, int, int size) {
        return entry(i, place.rows[0], seat_.index * kPiece, size);
      });
    }
    return read_both<T, kPiece, 1>(dtype, [&](int i, int k, int size) {
      const int pair =
          apart ? ((seat_.index + (k / kHalf * operand_.rotated_items)) * kHalf) + (k % kHalf)
                : (seat_.index * kPiece) + k;
      return entry(i, kNorms ? place.rows[0] : place.row_of(positions, pair), pair, size);
    });
  }

  RK_DEVICE DType weight_dtype() const {
    return plan_.pass.operands[seat_.operand].norm.weight.dtype;
  }

  RK_DEVICE const Stage& stage() const { return plan_.stagings[seat_.operand].stage; }
  RK_DEVICE int first_row() const { return operand_.items.divide(threadIdx.x).quotient * kHeads; }

  RK_DEVICE void put_squares() const {
    const int pitch = stage().terms.pitch;
    float* first = shared_floats() + (first_row() * pitch);
    const Two<float*> columns = {pinned_shared(first + (pieces_[0] * kPiece)),
                                 pinned_shared(first + (pieces_[1] * kPiece))};
#pragma unroll
    for (int h = 0; h < 2 * kHeads; ++h) {
      const Values<T> x = unpack<T>(x_[h / 2 / kPieces][h % 2]);
      put_terms<kPiece>(columns[h % 2] + (h / 2 * pitch), x * x, h / 2 % kPieces * kPiece);
    }
  }

  // The lanes that sum a head also take its root, since far more threads need it.
  RK_DEVICE void normalise(const Two<Entries>& weights) {
    const int row = first_row();
    auto* roots = reinterpret_cast<Rms*>(pinned_shared(shared_floats() + stage().totals));
    const StageSummer summer(stage());
    __syncthreads();
    summer.sum([&](int summed, float sum) { roots[summed] = rms_of(sum, settings_); });
    __syncthreads();
    if (!seat_.active) return;

    Two<Values<T>> w = {filled<kChunk<T>>(1), filled<kChunk<T>>(1)};
    if (settings_.has(Option::kWeighted))
      w = with_offset(settings_, Two<Values<T>>{repeated(weights[0], weight_dtype()),
                                                repeated(weights[1], weight_dtype())});
#pragma unroll
    for (int c = 0; c < kRun; ++c) {
      Array<Rms, kPieces> rms;
#pragma unroll
      for (int p = 0; p < kPieces; ++p) rms[p] = roots[row + (c * kPieces) + p];
      x_[c] = pack_both<T>(normalised<T>(settings_, unpack_both<T>(x_[c]), x_[c], rms) * w);
    }
  }

  // Where the first head's pieces go, if each has kStored bytes.
  template <int kStored>
  RK_DEVICE Two<char*> outputs(int32_t steps) const {
    return {pinned(stepped(operand_.out, steps + pieces_[0], kStored)),
            pinned(stepped(operand_.out, steps + pieces_[1], kStored))};
  }

  template <int kWords>
  RK_DEVICE void store(const Two<char*>& first, int h, const Two<Words<kWords>>& words) const {
    constexpr int kStored = kWords * 4 / kPieces;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      char* at = pinned(stepped(first[i], h * operand_.out_steps.head, kStored));
      if (h == 0 || h < heads_) store_nth<kStored>(words[i], h % kPieces, at);
    }
  }

  RK_DEVICE void write(int32_t steps) const {
    if (!settings_.has(Option::kQuantise)) {
      const Two<char*> first = outputs<kBytes>(steps);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) store(first, h, x_[h / kPieces]);
      return;
    }
    Two<Words<kChunk<T> / 4>> words;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h >= heads_) break;
      if (h % kPieces == 0 || operand_.scale_step != 0)
        words = quantised<T>(x_[h / kPieces], operand_.scale[(head_ + h) * operand_.scale_step]);
      store(outputs<kPiece>(steps), h, words);
    }
  }

  const DirectPlan& plan_;
  const DirectOperand& operand_;
  const DirectSeat& seat_;
  Settings settings_;
  Divisor::Result where_;
  int head_;
  int heads_;  // from the first on; there may be more than the thread takes
  Two<int> pieces_;
  int gap_;  // bytes from the first piece to the second
  TokenRead<!kNorms> token_read_;
  const char* in_;
  Array<Two<Chunk>, kRun> x_;
};

// The bound on threads is there to bound registers: to 80 or 64.
template <typename T, int kPiece, int kRun, bool kNorms>
__global__ void __launch_bounds__(kNorms ? 768 : 1024)
    piece_kernel(const __grid_constant__ DirectPlan plan) {
  const DirectSeat seat(plan, true);
  PieceThread<T, kPiece, kRun, kNorms> thread(plan, seat);
  thread.wait();
  thread.run();
}

}  // namespace rk::cuda
