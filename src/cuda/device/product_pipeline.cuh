// How a projection's weights and tokens reach shared memory: each warp keeps a ring of stages full
// by asynchronous copies. ProjectParams says what a stage holds.
#pragma once

#include "cuda/device/token_sums.cuh"

namespace rk::cuda {

// The rows of the weight that this block takes. A group of them has two halves: the gate's and the
// weight's of the same rows, or with no gate one after the other.
struct BlockRows {
  const ProjectParams& params;
  int linear;
  bool gated;
  int span;
  int rank;     // among the span's blocks
  int in_span;  // the first row
  int first;    // the same, in the weight
  int count;
  int group;

  RK_DEVICE BlockRows(const ProjectParams& of, bool may_gate)
      : params(of),
        linear(int{blockIdx.x >= params.splits[1].first_block} +
               int{blockIdx.x >= params.splits[2].first_block}),
        gated(may_gate && params.projection.gate.weight) {
    const RowSplit& split = params.splits[linear];
    const auto [quotient, remainder] = split.span_blocks.divide(blockIdx.x - split.first_block);
    span = quotient;
    rank = remainder;
    in_span = rank * split.block_rows;
    first = (span * split.span_rows) + in_span;
    count = min(split.block_rows, split.span_rows - in_span);
    group = split.group_rows;
  }

  RK_DEVICE const Linear& linear_of(int half) const {
    return gated && half == 0 ? params.projection.gate : params.projection.linears[linear];
  }
  // From a group's first row to that of a half.
  RK_DEVICE int half_start(int half) const { return gated ? 0 : half * ProjectParams::kHalfRows; }
};

// Eight lanes copy each line, so a warp copies four lines at once. Unless C has the widest
// accesses, any strides will do, and the copies are not asynchronous.
template <typename C>
class ProductPipeline {
  using T = typename C::T;
  using P = ProjectParams;
  static constexpr bool kAligned = C::kVec > 1;
  static constexpr int kPrefetchBytes = 64;  // that one prefetch brings in
  static constexpr int kLineColumns = P::kLineBytes / sizeof(T);
  using Stride = std::conditional_t<kAligned, int32_t, int64_t>;

 public:
  static constexpr int kStepColumns = P::kWarps * kLineColumns;

  // Asks L2 for the first weights, which is all that is safe before the wait.
  RK_DEVICE ProductPipeline(const ProjectParams& params, const BlockRows& rows,
                            const Settings& settings)
      : params_(params),
        rows_(rows),
        weighted_(settings.has(kWeighted)),
        warp_(__shfl_sync(~0U, threadIdx.x / kWarp, 0)),
        rows_left_(rows.count) {
    own_ = keep_across_loop(ring() + offset_of(line(), threadIdx.x % 8));
    own_token_ = keep_across_loop(token_ring() + offset_of(line(), threadIdx.x % 8));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const View& weight = rows.linear_of(half).weight;
      strides_[half] = weight.head * int{sizeof(T)};
      const char* first = static_cast<const char*>(weight.data) +
                          (int64_t{rows.first + rows.half_start(half)} * strides_[half]);
      weights_[half] = keep_in_register(first + (int64_t{line()} * strides_[half]));
      if (!kAligned) continue;
      const int row = threadIdx.x / 16;
      if (rows.half_start(half) + row < min(rows.group, rows.count))
        prefetch(step(first, row, strides_[half]), threadIdx.x % 16, 16, params.prefetch_row_bytes);
    }
    tokens_ = tabulate<kMaxProjectedTokens / 4>(
        [&](int i) { return keep_in_register(params.x_rows[(4 * i) + line()]); });
    if (kAligned && weighted_ && blockIdx.x == 0)
      prefetch(norm_weights(), threadIdx.x, blockDim.x,
               params.projection.hidden * norm_weight_size());
  }

  RK_DEVICE uint32_t dependency() const {
    return depend_on(weights_[0]) ^ depend_on(weights_[1]) ^ depend_on(tokens_[0]);
  }

  // Where a warp's columns start in each step.
  RK_DEVICE int warp_column() const { return warp_ * kLineColumns; }

  RK_DEVICE void fill() {
#pragma unroll 1
    do refill();
    while (stage_ != 0);
  }

  // Starts to copy the next step into the current stage, and moves on to the stage after it.
  RK_DEVICE void refill() {
    if (rows_left_ > 0) {
      if (start_ + warp_column() < params_.projection.hidden) copy_step();
      start_ += kStepColumns;
      if (start_ >= params_.projection.hidden) {
        start_ = 0;
        rows_left_ -= rows_.group;
        weights_ = tabulate<2>(
            [&](int half) { return weights_[half] + (int64_t{rows_.group} * strides_[half]); });
      }
    }
    ptx::cp_async_commit();
    stage_ += P::kWarps * params_.stage_bytes;
    if (stage_ == params_.stages * P::kWarps * params_.stage_bytes) stage_ = 0;
    token_stage_ = next_token_stage(token_stage_);
  }

  RK_DEVICE int next_token_stage(int stage) const {
    stage += P::kWarps * params_.token_stage_bytes;
    return stage == params_.token_stages * P::kWarps * params_.token_stage_bytes ? 0 : stage;
  }

  // Waits until the current stage is full, and returns its distance from the first.
  RK_DEVICE int wait() const {
    static_assert(P::kMostStages == 4);
    ptx::cp_async_wait<3>();
    if (params_.stages <= 3) ptx::cp_async_wait<2>();
    if (params_.stages <= 2) ptx::cp_async_wait<1>();
    if (params_.stages <= 1) ptx::cp_async_wait<0>();
    __syncwarp();
    return stage_;
  }

  // The warp's first stage. Those of the other warps lie `stage_bytes` apart.
  RK_DEVICE char* ring() const { return ptx::smem() + (warp_ * params_.stage_bytes); }

  RK_DEVICE char* token_ring() const {
    return ptx::smem() + params_.tokens_start + (warp_ * params_.token_stage_bytes);
  }

  // Where one of four lanes has its two Vecs of a line of the first stage.
  RK_DEVICE static Two<char*> vecs_of(char* ring, int line, int quarter) {
    return {ring + offset_of(line, quarter), ring + offset_of(line, quarter + 4)};
  }

 private:
  RK_DEVICE static int line() { return threadIdx.x % kWarp / 8; }
  // Of a line's v-th Vec. Odd lines swap their halves, which ends bank conflicts.
  RK_DEVICE static int offset_of(int line, int v) {
    return (line * P::kLineBytes) + ((v ^ ((line & 1) * 4)) * kVecBytes);
  }

  RK_DEVICE const char* norm_weights() const {
    return static_cast<const char*>(params_.projection.norm.weight.data);
  }
  RK_DEVICE int norm_weight_size() const {
    return element_size(C::weight_dtype(params_.projection.norm.weight.dtype));
  }

  RK_DEVICE void prefetch(const char* first, int thread, int threads, int bytes) const {
#pragma unroll 1
    for (int i = thread * kPrefetchBytes; i < bytes; i += threads * kPrefetchBytes)
      ptx::prefetch_l2(first + i);
  }

  RK_DEVICE static const char* at(const char* row, const View& view, int column,
                                  int size = sizeof(T)) {
    return kAligned ? step(row, column, size) : row + (column * view.channel * size);
  }

  // One Vec of elements of kSize bytes from `column` on, and zeros past the hidden axis.
  template <int kSize = sizeof(T)>
  RK_DEVICE void copy(char* to, const char* from, const View& view, int column) const {
    const int hidden = params_.projection.hidden;
    if constexpr (kAligned) {
      ptx::cp_async_or_zero(to, from, column < hidden);
    } else {
      Vec vec = {};
      load_run<false, kSize, kVecBytes / kSize>(vec, 0, from, view.channel, 0, hidden - column);
      store_part<kVecBytes>(vec, 0, to);
    }
  }

  RK_DEVICE void copy_step() const {
    const int lane = threadIdx.x % kWarp;
    char* const own = keep_smem_address(own_ + stage_);
    const int start = start_ + warp_column();
    const int column = start + (lane % 8 * kVecSize<T>);
    const int rows = min(rows_.group, rows_left_) - line();
    const auto first = tabulate<2>([&](int half) {
      return keep_in_register(at(weights_[half], rows_.linear_of(half).weight, column));
    });
#pragma unroll
    for (int i = 0; i < P::kGroupRows; i += 4) {
      const int half = i / P::kHalfRows;
      const int row = i % P::kHalfRows;
      if (rows_.half_start(half) + row < rows)
        copy(own + (i * P::kLineBytes), first[half] + (int64_t{row} * strides_[half]),
             rows_.linear_of(half).weight, column);
    }
    if (params_.resident && rows_left_ != rows_.count) return;
    char* const own_token = keep_smem_address(own_token_ + token_stage_);
#pragma unroll
    for (int i = 0; i < kMaxProjectedTokens; i += 4) {
      if (line() + i < params_.tokens)
        copy(own_token + (i * P::kLineBytes), at(tokens_[i / 4], params_.projection.x, column),
             params_.projection.x, column);
    }
    const int columns = kVecBytes / norm_weight_size();
    if (!weighted_ || lane * columns >= kLineColumns) return;
    // These lines are read as they lie, so the second one swaps its halves back.
    char* to = ptx::smem_at<char>(ptx::smem_offset(own_token + (params_.tokens * P::kLineBytes)) ^
                                  (line() * 64));
    const View& weight = params_.projection.norm.weight;
    const int own_column = start + (lane * columns);
    const char* from = at(norm_weights(), weight, own_column, norm_weight_size());
    norm_weight_size() == 4 ? copy<4>(to, from, weight, own_column)
                            : copy<2>(to, from, weight, own_column);
  }

  const ProjectParams& params_;
  const BlockRows& rows_;
  const bool weighted_;
  const int warp_;  // from a shuffle, which tells the compiler that all lanes have the same
  // Where this lane copies to in the first lines of the first stages.
  char* own_;
  char* own_token_;
  Two<Stride> strides_;
  Array<const char*, kMaxProjectedTokens / 4> tokens_;  // the rows of x that this lane copies
  int stage_ = 0;                                       // in bytes
  int token_stage_ = 0;
  // The next step to copy.
  Two<const char*> weights_;  // this lane's first row in each half of the group
  int rows_left_;
  int start_ = 0;
};

}  // namespace rk::cuda
