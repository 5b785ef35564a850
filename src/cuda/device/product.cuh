// The main loop of a projection: a block's rows of the weight times up to 16 normalised tokens.
//
// Each warp has a pipeline of its own, as ProjectParams describes it, and meets the others only
// when a group of rows is done. So an output is the pairwise sum of eight warps' sums, each over
// every eighth line of the hidden axis, whatever the tokens, the rows or the grid.
#pragma once

#include "cuda/device/load.cuh"
#include "cuda/device/product_pipeline.cuh"

namespace rk::cuda {

// The options and the weight's storage that C is compiled for hold for the norm of x too.
template <typename C, bool kClusters>
class Product {
  using T = typename C::T;
  using P = ProjectParams;
  using Pipeline = ProductPipeline<C>;
  static constexpr int kTiles = P::kGroupRows / P::kTileRows;
  using Totals = Array<Floats<4>, kTiles>;

 public:
  // In the end a thread has one token's outputs from row `column` of each half of a group. With a
  // gate, those are the gate's and the weight's of the same output.
  const int token = threadIdx.x / P::kHalfRows;
  const int column = threadIdx.x % P::kHalfRows;

  // Before the wait.
  RK_DEVICE Product(const ProjectParams& params, const BlockRows& rows)
      : params_(params),
        rows_(rows),
        settings_(settings_of(params)),
        pipeline_(params, rows, settings_),
        sums_(params, rows.rank) {
    const auto vecs_of = [&](char* ring, int line) {
      const Two<char*> vecs = Pipeline::vecs_of(ring, line, lane() % 4);
      return Two<char*>{keep_across_loop(vecs[0]), keep_across_loop(vecs[1])};
    };
    weight_vecs_ = vecs_of(pipeline_.ring(), lane() / 4);
    token_vecs_ =
        tabulate<2>([&](int half) { return vecs_of(pipeline_.token_ring(), own_token(half)); });
    const int size = element_size(C::weight_dtype(params.projection.norm.weight.dtype));
    norm_weights_ = keep_across_loop(pipeline_.token_ring() + (params.tokens * P::kLineBytes) +
                                     (lane() % 4 * kVecSize<T> * size));
  }

  RK_DEVICE uint32_t dependency() const { return pipeline_.dependency(); }

  // Starts the copies, and finds each token's rms. It asks for x before the weights, behind which x
  // would have to queue.
  RK_DEVICE void start() {
    const bool has_norm = settings_.has(kNorm);
#pragma unroll 1
    for (int batch = 0; batch < params_.sum_batches; ++batch) {
      if (has_norm) sums_.load(batch);
      if (batch + 1 == params_.sum_batches) pipeline_.fill();
      if (has_norm) sums_.add(batch);
    }
    if (!has_norm) return;
    sums_.finish();
#pragma unroll 1
    for (int half = params_.tokens > 8 ? 1 : 0; half >= 0; --half)
      rms_ = {sums_.rms(own_token(half), settings_), rms_[0]};
  }

  // For each group calls begin(rows before it in the block, rows), and then finish() with the same
  // and the thread's two sums, before their bias.
  template <typename Begin, typename Finish>
  RK_DEVICE void run(const Begin& begin, const Finish& finish) {
    int token_stage = 0;
    const int hidden = params_.projection.hidden;
#pragma unroll 1
    for (int done = 0; done < rows_.count; done += rows_.group) {
      const int count = min(rows_.group, rows_.count - done);
      const bool last_group = done + rows_.group >= rows_.count;
      begin(done, count);
      Totals totals = {};
#pragma unroll 1
      for (int start = 0;; start += Pipeline::kStepColumns) {
        if (last_group && start >= params_.release_column) ptx::launch_dependents();
        const int stage = pipeline_.wait();
        if (start + pipeline_.warp_column() < hidden)
          multiply(read_tokens(token_stage, done == 0), stage, totals);
        token_stage = pipeline_.next_token_stage(token_stage);
        __syncwarp();
        const bool last_step = start + Pipeline::kStepColumns >= hidden;
        if (last_step) {
          finish(done, count, sum_warps(stage, totals));
          if (last_group) return;
          __syncthreads();
        }
        pipeline_.refill();
        if (last_step) break;
      }
    }
  }

 private:
  RK_DEVICE static Settings settings_of(const ProjectParams& params) {
    Settings settings = C::settings(params.settings);
    settings.options =
        (settings.options & variant_list::kAnyWidthNorm) | (params.settings.options & kInexactMean);
    return settings;
  }

  RK_DEVICE static int lane() { return threadIdx.x % kWarp; }
  // A lane past the last token repeats it, and its results are dropped.
  RK_DEVICE int own_token(int half) const {
    return min((lane() / 4) + (8 * half), params_.tokens - 1);
  }

  RK_DEVICE static Fragment read(const Two<char*>& vecs, int bytes) {
    Fragment x;
#pragma unroll
    for (int i = 0; i < 2; ++i) load_part<kVecBytes>(x[i], 0, vecs[i] + bytes);
    return x;
  }

  RK_DEVICE Two<Fragment> read_tokens(int stage, bool first_group) const {
    Two<Fragment> x = {read(token_vecs_[0], stage), read(token_vecs_[1], stage)};
    if (!settings_.has(kNorm) || (params_.resident && !first_group)) return x;
    RawWeights<C, kVecSize<T>, kVecSize<T>> raw;
    const auto address_of = [&](int i, int, int size) {
      return norm_weights_ + stage + (4 * i * kVecSize<T> * size);
    };
    raw.load(settings_, params_.projection.norm.weight.dtype, address_of,
             [](int, int) { return true; });
    const FragmentValues<T> weights = raw.values(settings_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > 0 && params_.tokens <= 8) break;
      x[half] = keep_in_register(x[half]);  // or nvcc would start on the second half in any case
      x[half] =
          pack<T>(normalised<T>(settings_, unpack<T>(x[half]), x[half], Array<Rms, 1>{rms_[half]}) *
                  weights);
    }
    if (!params_.resident) return x;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((lane() / 4) + (i / 2 * 8) < params_.tokens)
        store_part<kVecBytes>(x[i / 2][i % 2], 0, token_vecs_[i / 2][i % 2] + stage);
    }
    return x;
  }

  // Tokens are the rows of the mma, and each tile of the weight its columns. The order of a dot
  // product's terms is free, so a lane's Vecs of x simply meet the same Vecs of the weight.
  RK_DEVICE void multiply(const Two<Fragment>& x, int stage, Totals& totals) const {
    // Rows past the group's last hold garbage, which stays in their own results.
    const auto has_tile = [&](int tile) {
      return tile == 0 || tile * P::kTileRows < params_.weight_lines;
    };
    if constexpr (sizeof(T) == 2) {
      // Multiplying by zeros takes less time than a branch around each tile.
      const auto w = tabulate<kTiles>([&](int tile) {
        return has_tile(tile) ? read(weight_vecs_, stage + (tile * P::kTileRows * P::kLineBytes))
                              : Fragment{};
      });
#pragma unroll
      for (int j = 0; j < 4 * kTiles; ++j) {
        const int tile = j % kTiles;
        const int k = j / kTiles * 2;
        const auto word = [&](const Fragment& of, int next) { return of[k / 4][(k % 4) + next]; };
        ptx::mma_m16n8k16<std::is_same_v<T, BFloat>>(
            totals[tile].elements, {word(x[0], 0), word(x[1], 0), word(x[0], 1), word(x[1], 1)},
            {word(w[tile], 0), word(w[tile], 1)});
      }
    } else {
      // Tensor cores would round fp32, so each lane computes the results that an mma would give it.
      // Short sums, added to each other first, keep the error small.
      const int quarter = lane() % 4;
      Totals line = {};
#pragma unroll 1
      for (int other = 0; other < 4; ++other) {
        const auto from_other = [&](float value) {
          return __shfl_sync(~0U, value, lane() - quarter + other);
        };
        const auto theirs =
            each(from_other, Two<FragmentValues<T>>{unpack<T>(x[0]), unpack<T>(x[1])});
#pragma unroll
        for (int j = 0; j < 2 * kTiles; ++j) {
          if (!has_tile(j / 2)) continue;
          const FragmentValues<T> w = unpack<T>(
              read(Pipeline::vecs_of(pipeline_.ring(),
                                     (j / 2 * P::kTileRows) + (2 * quarter) + (j % 2), other),
                   stage));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            Floats<2> sums = {};
#pragma unroll
            for (int k = 0; k < 8; ++k)
              sums[k / 4] = fmaf(theirs[half][k / 4][k % 4], w[k / 4][k % 4], sums[k / 4]);
            line[j / 2][(2 * half) + (j % 2)] += sums[0] + sums[1];
          }
        }
      }
      totals = totals + line;
    }
  }

  // Each warp leaves its totals in the stage that it has just read.
  RK_DEVICE Floats<2> sum_warps(int stage, const Totals& totals) const {
    char* own = pipeline_.ring() + stage +
                (((lane() / 4 * P::kTotalsPitch) + (lane() % 4 * 2)) * sizeof(float));
#pragma unroll
    for (int j = 0; j < 2 * kTiles; ++j) {
      const int floats = (j % 2 * 8 * P::kTotalsPitch) + (j / 2 * P::kTileRows);
      if ((lane() / 4) + (j % 2 * 8) < params_.tokens)
        store_part<8>(pack<float>(totals[j / 2]), j % 2, own + (floats * sizeof(float)));
    }
    __syncthreads();
    if (token >= params_.tokens) return {};
    const auto s = tabulate<P::kWarps>([&](int warp) {
      const float* theirs =
          reinterpret_cast<const float*>(ptx::smem() + stage + (warp * params_.stage_bytes)) +
          (token * P::kTotalsPitch) + column;
      return Floats<2>{theirs[0], theirs[P::kHalfRows]};
    });
    return ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
  }

  const ProjectParams& params_;
  const BlockRows& rows_;
  const Settings settings_;
  Pipeline pipeline_;
  TokenSums<T, (C::kVec > 1), kClusters> sums_;
  Two<Rms> rms_ = {};
  // What this lane reads of the first stage.
  Two<char*> weight_vecs_;
  Two<Two<char*>> token_vecs_;
  const char* norm_weights_;
};

}  // namespace rk::cuda
