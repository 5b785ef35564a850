// Two ways for a thread of backward_kernel to move through its rows. live(), x(), g(), prefetch()
// and read_table() are about the next row. advance() makes that the current one, which the rest is
// about. `further` counts channels from the thread's first item, in a wide row.
#pragma once

#include "cuda/backward.h"
#include "cuda/cursor.cuh"
#include "cuda/digest.cuh"
#include "cuda/norm.cuh"
#include "cuda/sum.cuh"
#include "cuda/table.cuh"

namespace rk::cuda {

// Where a thread works. A slot takes every `slots`-th task, which is a row of the norm.
struct Seat {
  int operand;
  uint32_t slot;
  int heads_before;  // in its row
  int index;         // of its item
  bool taken;
};

// For any options, strides and alignment.
template <typename T, bool kTurns, bool kWide>
class AnyRows {
 public:
  static constexpr bool kRotates = kTurns;
  static constexpr bool kAligned = false;

  RK_DEVICE AnyRows(const BackwardPlan& backward, const Seat& seat)
      : backward_(backward),
        plan_(backward.plan),
        operand_(plan_.pass.operands[seat.operand]),
        layout_(plan_.layouts[seat.operand]),
        gradient_(backward.gradients[seat.operand]),
        seat_(seat),
        number_(seat.slot),
        next_(plan_, layout_, 0, number_, seat.taken) {
    if constexpr (kRotates) {
      item_ = item_at<T, false>(plan_.pass.rotation, operand_, layout_, seat.index);
    } else {
      item_.in = item_.out = kWide ? segment_spans<T>(seat.index, operand_.width)
                                   : plain_spans<T>(layout_, seat.index, operand_.width);
    }
  }

  RK_DEVICE const Spans& spans() const { return item_.out; }
  RK_DEVICE bool live() const { return next_.live; }
  RK_DEVICE void start() {}

  RK_DEVICE Two<Values<T>> weights(int further = 0) const {
    const Norm& norm = operand_.norm;
    const int64_t row =
        (layout_.groups.divide(seat_.slot).remainder + seat_.heads_before) * norm.weight.head;
    return WeightsRead<T>(norm.weight, row, moved(spans(), further, further),
                          weight_format(norm, layout_))
        .read_values(layout_.settings);
  }

  RK_DEVICE Two<Chunk> x(int further) const {
    return cursor(operand_.in, next_, spans(), further).load();
  }
  RK_DEVICE Two<Chunk> g(int further) const {
    return cursor(gradient_.upstream, next_, item_.in, further).load();
  }

  RK_DEVICE void advance() {
    task_ = next_;
    number_ = min(number_ + gradient_.slots, gradient_.tasks);
    next_ = {plan_, layout_, 0, number_, seat_.taken};
  }

  RK_DEVICE void prefetch(int further) const {
    if (!next_.live) return;
    cursor(operand_.in, next_, spans(), further).prefetch();
    cursor(gradient_.upstream, next_, item_.in, further).prefetch();
  }

  RK_DEVICE Two<Chunk> rotated(const Two<Chunk>& g) const {
    const Rotation& rotation = plan_.pass.rotation;
    TokenRead<> token(plan_, task_);
    token.read(plan_.lookup);
    TableRead<T, false, Tables::kAny> table(rotation, task_, item_, table_format(plan_));
    const Place place = token.place(
        plan_, task_, task_.live && (seat_.index | seat_.heads_before | task_.head) == 0);
    table.read(plan_, place, item_);
    return table.rotor(rotation, layout_.settings, place.action, item_)(layout_.settings, g);
  }

  RK_DEVICE void read_table() {}
  RK_DEVICE Two<Chunk> sum(int further) const {
    return cursor(backward_.upstream_sum, task_, spans(), further).load();
  }
  RK_DEVICE void store(int further, const Two<Chunk>& dx) const {
    cursor(operand_.out, task_, spans(), further).store(dx);
  }

 private:
  RK_DEVICE Cursor<T, false> cursor(const View& view, const Task& task, const Spans& spans,
                                    int further) const {
    return {view, task.offset(view, seat_.heads_before), moved(spans, further, further)};
  }

  const BackwardPlan& backward_;
  const Plan& plan_;
  const Operand& operand_;
  const Layout& layout_;
  const GradientLayout& gradient_;
  const Seat& seat_;
  Item item_;
  uint32_t number_;
  Task next_;
  Task task_;
};

// For digested operands, whose channels stay in place. A thread keeps to one head, and reads each
// token's position and table entries during the token before. Table is void if nothing rotates.
template <typename T, typename Table, bool kWide = false, bool kAxes = false>
class DirectRows {
 public:
  static constexpr bool kRotates = !std::is_void_v<Table>;
  static constexpr bool kAligned = true;

  RK_DEVICE DirectRows(const BackwardPlan& backward, const Seat& seat)
      : backward_(backward),
        plan_(backward.plan),
        operand_(backward.operands[seat.operand]),
        gradient_(backward.gradients[seat.operand]),
        weight_dtype_(plan_.pass.operands[seat.operand].norm.weight.dtype),
        index_(kWide ? seat.index : kept(seat.index)) {
    const auto [token, group] = operand_.groups.divide(seat.slot);
    const int head = group + seat.heads_before;
    spans_ = kWide ? segment_spans<T>(index_, operand_.chunks * kChunk<T>)
                   : spans_of<T>(direct_chunks(operand_, index_));
    // A wide row's addresses are the same for the whole block, and so need no thread's registers.
    const int chunk = kWide ? 0 : spans_[0].first / kChunk<T>;
    const auto start = [&](void* data, const Steps& steps) {
      char* address = stepped(static_cast<char*>(data), (head * steps.head) + chunk, kChunkBytes);
      return kWide ? address : pinned(address);
    };
    x_ = start(const_cast<char*>(operand_.in), operand_.in_steps);
    g_ = start(gradient_.upstream.data, gradient_.upstream_steps);
    out_ = start(operand_.out, operand_.out_steps);
    sum_ = start(backward.upstream_sum.data, backward.sum_steps);
    weight_ = stepped(operand_.weight, (head * operand_.weight_step) + chunk,
                      kChunk<T> * Format{weight_dtype_}.size());
    if (!kWide) gap_ = kept(spans_[1].first - spans_[0].first);
    if (kRotates) leads_ = kept(head | index_) == 0;
    token_ = seat.taken ? token : plan_.total;
    locate();
  }

  RK_DEVICE const Spans& spans() const { return spans_; }
  RK_DEVICE bool live() const { return token_ < plan_.total; }

  RK_DEVICE void start() {
    read_position();
    read_table();
  }

  RK_DEVICE Two<Values<T>> weights() const {
    const Format format = {weight_dtype_, true, true};
    const Settings& settings = operand_.settings;
    if (!settings.has(Option::kWeighted)) return {filled<kChunk<T>>(1), filled<kChunk<T>>(1)};
    const auto chunk = [&](int i) {
      return read_factors<T>(weight_ + (channel(i) * format.size()), 1, spans_[i].count, format)
          .values(weight_dtype_);
    };
    return with_offset(settings, Two<Values<T>>{chunk(0), chunk(1)});
  }

  // Only if there is a weight of T.
  RK_DEVICE Two<Values<T>> weights(int further) const {
    return with_offset(operand_.settings, unpack_both<T>(load(weight_, further)));
  }

  RK_DEVICE Two<Chunk> x(int further) const { return load(at(x_, operand_.in_steps), further); }
  RK_DEVICE Two<Chunk> g(int further) const {
    return load(at(g_, gradient_.upstream_steps), further);
  }

  RK_DEVICE void advance() {
    out_steps_ = step_to(operand_.out_steps, b_, s_);
    sum_steps_ = step_to(backward_.sum_steps, b_, s_);
    token_ = min(token_ + gradient_.token_slots, plan_.total);
    locate();
    read_position();
  }

  RK_DEVICE void prefetch(int further) const {
    if (!live()) return;
    const auto ask = [&](const char* row) {
      for_chunks(further, [&](int, int bytes) { prefetch_at(row + bytes); });
    };
    ask(at(x_, operand_.in_steps));
    ask(at(g_, gradient_.upstream_steps));
    if (!kRotates && backward_.upstream_sum) ask(at(sum_, backward_.sum_steps));
  }

  RK_DEVICE Two<Chunk> rotated(const Two<Chunk>& g) const {
    if (index_ >= operand_.rotated_items) return g;
    const Rotor<T, Tables::kAny> rotor(operand_.settings, action_,
                                       {angles_[0].values(kDType<Table>)},
                                       {angles_[1].values(kDType<Table>)});
    return rotor(operand_.settings, g);
  }

  RK_DEVICE void read_table() {
    if constexpr (kRotates) {
      const DirectTokens& tokens = backward_.tokens;
      const Place place = token_read_.place(plan_, b_, s_, token_, leads_ && live());
      action_ = place.action;
      if (index_ >= operand_.rotated_items || action_ != Action::kRotate) return;
      angles_ = read_angles<T, Table, kAxes>(
          tokens, plan_.pass.positions, step_to(tokens.table_steps, b_, 0, index_), index_, place);
    }
  }

  RK_DEVICE Two<Chunk> sum(int further) const {
    return load(stepped(sum_, sum_steps_, kChunkBytes), further);
  }

  RK_DEVICE void store(int further, const Two<Chunk>& dx) const {
    char* row = stepped(out_, out_steps_, kChunkBytes);
    for_chunks(further, [&](int i, int bytes) { store_nth<kChunkBytes>(dx[i], 0, row + bytes); });
  }

 private:
  // An idle thread takes token 0.
  RK_DEVICE void locate() {
    const auto [b, s] = plan_.tokens.divide(live() ? token_ : 0);
    b_ = b;
    s_ = s;
  }

  RK_DEVICE void read_position() {
    if (!kRotates) return;
    Lookup lookup = plan_.lookup;
    lookup.slot_words = 0;
    token_read_ = token_read_at<kAxes>(backward_.tokens, lookup, b_, s_);
    token_read_.read(lookup);
  }

  RK_DEVICE const char* at(const char* start, const Steps& steps) const {
    return stepped(start, step_to(steps, b_, s_), kChunkBytes);
  }
  RK_DEVICE int channel(int i) const { return kWide ? spans_[i].first : i * gap_; }
  RK_DEVICE bool has(int further, int i) const { return !kWide || spans_[i].count > further; }

  template <typename Visit>
  RK_DEVICE void for_chunks(int further, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (has(further, i)) visit(i, (further + channel(i)) * int{sizeof(T)});
    }
  }

  RK_DEVICE Two<Chunk> load(const char* row, int further) const {
    Two<Chunk> chunks = {};
    for_chunks(further,
               [&](int i, int bytes) { load_nth<kChunkBytes>(chunks[i], 0, row + bytes); });
    return chunks;
  }

  const BackwardPlan& backward_;
  const Plan& plan_;
  const DirectOperand& operand_;
  const GradientLayout& gradient_;
  DType weight_dtype_;
  int index_;
  Spans spans_;
  int gap_;  // channels from the first chunk to the second
  bool leads_;
  const char* x_;
  const char* g_;
  const char* sum_;
  const char* weight_;
  char* out_;

  // The next token.
  uint32_t token_;
  uint32_t b_;
  uint32_t s_;
  TokenRead<kAxes> token_read_;

  // The current one, until the next one's table is read.
  int32_t out_steps_;
  int32_t sum_steps_;
  Action action_;
  Two<Factors<kChunk<T>>> angles_;
};

}  // namespace rk::cuda
