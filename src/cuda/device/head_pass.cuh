// One thread's part in the pass on q, k and v, from wherever its heads come.
#pragma once

#include "cuda/device/load.cuh"
#include "cuda/device/smem_reduce.cuh"
#include "cuda/device/store.cuh"

namespace rk::cuda {

template <typename C>
class HeadPass {
  using T = typename C::T;
  using Heads = typename HeadMap<C>::Heads;

 public:
  // Only computes addresses.
  RK_DEVICE HeadPass(const QkvParams& params, const HeadMap<C>& map)
      : params_(params),
        operand_(params.operands[map.operand]),
        map_(map),
        settings_(C::settings(operand_.settings)),
        table_(map, settings_, params.table),
        writer_(map, settings_, operand_) {}

  RK_DEVICE const Settings& settings() const { return settings_; }

  // Starts to load the weights, and then, once `ids` has the token's, its table row.
  RK_DEVICE void load(const TokenLoader<C>& ids) {
    weights_.load(map_, settings_, operand_.weight);
    b_ = ids.b;
    s_ = ids.s;
    const TokenIndex token = ids.resolve(params_, map_.leads());
    if (map_.is_rotated()) table_.load(params_, settings_, b_, token);
    writer_.move_to(settings_, b_, s_, token);
    action_ = token.action;
    written_ = map_.active && is_written(token, settings_);
  }

  // Normalises, rotates and stores.
  RK_DEVICE void finish(Heads x, HeadReduce<C, 1>& reduce) const {
    if (settings_.has(kNormAfterRotation) && written_) rotate(x);
    if constexpr (C::takes(kNorm)) {
      if (settings_.has(kNorm)) normalise(x, reduce);
    }
    // In place, a result may land on what another thread reads.
    if (settings_.has(kMovesChannels)) reduce.sync_head();
    if (!written_) return;
    if (settings_.has(kWidened)) store_widened(x);
    if (!settings_.has(kNormAfterRotation)) rotate(x);
    writer_.store(map_, settings_, operand_, x);
  }

 private:
  RK_DEVICE void rotate(Heads& x) const {
    if (!map_.is_rotated()) return;
    const auto rope = table_.rope(params_, settings_, action_);
#pragma unroll
    for (int f = 0; f < C::kFragments; ++f) x[f] = rope(x[f]);
  }

  RK_DEVICE void normalise(Heads& x, HeadReduce<C, 1>& reduce) const {
#pragma unroll
    for (int f = 0; f < C::kFragments; ++f) reduce.put(0, f, unpack<T>(x[f]) * unpack<T>(x[f]));
    reduce.finish();
    if (!map_.active) return;
#pragma unroll
    for (int f = 0; f < C::kFragments; ++f) {
      const auto rms = tabulate<C::kPack>([&](int p) { return reduce.rms((f * C::kPack) + p); });
      x[f] = pack<T>(normalised<T>(settings_, unpack<T>(x[f]), x[f], rms) *
                     weights_.values(settings_, f));
    }
  }

  RK_DEVICE void store_widened(const Heads& x) const {
    const Tensor32& widened = params_.widened;
    char* first = step(map_.first(widened, C::kVec * sizeof(float)), b_, s_, widened.strides);
#pragma unroll
    for (int f = 0; f < C::kFragments; ++f)
      map_.store(first, widened.strides.head, f, pack<float>(unpack<T>(x[f])));
  }

  const QkvParams& params_;
  const QkvOperand& operand_;
  const HeadMap<C>& map_;
  const Settings settings_;
  int b_;
  int s_;
  HeadWeights<C> weights_;
  TableLoader<C> table_;
  HeadWriter<C> writer_;
  Action action_;
  bool written_ = false;
};

}  // namespace rk::cuda
