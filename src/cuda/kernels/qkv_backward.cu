// The gradient of a norm and the rotation after it. Threads are mapped as in qkv.cu, but loop over
// tokens, and add up their share of the weight's gradient in registers. While a thread works on one
// token, the next one's position, table row and heads are on their way.
#include "cuda/device/instantiate.cuh"
#include "cuda/device/load.cuh"
#include "cuda/device/norm_grad.cuh"
#include "cuda/device/smem_reduce.cuh"

namespace rk::cuda {

template <typename C>
RK_DEVICE void store_head_partials(const HeadMap<C>& map, const Partials& partials,
                                   const FragmentValues<typename C::T>& dw) {
  const HeadLayout& layout = map.layout;
  const auto store = [&](char* row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto of_all_heads = [&](int channel) {
        float sum = dw[i][channel];
#pragma unroll
        for (int p = 1; p < C::kPack; ++p) sum += dw[i][(p * C::kVec) + channel];
        return sum;
      };
      constexpr int kBytes = C::kVec * sizeof(float);
      store_part<kBytes>(pack<float>(tabulate<C::kVec>(of_all_heads)), 0,
                         step(row, map.vectors[i], kBytes));
    }
  };
  store_partials(partials, layout.vectors * C::kVec,
                 (map.token * layout.groups.value) + (map.head / C::kHeads), map.active,
                 layout.fragments.divide(threadIdx.x).quotient,
                 layout.fragments.divide(layout.threads).quotient, blockIdx.x - layout.first_block,
                 store);
}

template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    qkv_backward_kernel(const __grid_constant__ QkvBackwardParams backward) {
  using T = typename C::T;
  static_assert(C::kHeads == 1 || !C::takes(kWeightPerHead), "a thread has one row of dw");
  const QkvParams& params = backward.forward;
  const TokenRange& tokens = params.tokens;
  HeadMap<C> map(params);
  map.index = keep_across_loop(map.index);
  map.vectors = {keep_across_loop(map.vectors[0]), keep_across_loop(map.vectors[1])};
  if (C::kHeads > 1) map.heads = keep_across_loop(map.heads);
  const bool leads = keep_across_loop(map.leads());
  const QkvOperand& operand = params.operands[map.operand];
  const Tensor32& upstream = backward.upstream[map.operand];
  const Settings settings = C::settings(operand.settings);
  const char* x_first = keep_in_register(map.first(operand.in));
  const char* g_first = keep_in_register(map.first(upstream));
  char* dx_first = keep_in_register(map.first(operand.out));
  TableLoader<C> table(map, settings, params.table);
  HeadReduce<C, 2> reduce(params, map, settings);
  reduce.prepare_loop();
  const auto share = map.prefetch_share();

  // The next token. Past the last, a thread reads token 0 and writes nothing.
  uint32_t token = map.active ? map.token : tokens.total;
  wait_for_previous_kernel();
  TokenLoader<C> ids(params, token < tokens.total ? token : 0);
  ids.load(params.index);
  Action action;
  const auto load_table = [&] {
    const TokenIndex index = ids.resolve(params, leads && token < tokens.total);
    action = index.action;
    if (map.is_rotated()) table.load(params, settings, ids.b, index);
  };
  const auto next = [&](auto* first, const Tensor32& tensor) {
    return step(first, ids.b, ids.s, tensor.strides);
  };
  auto x = map.load(next(x_first, operand.in), operand.in.strides.head);
  auto g = map.load(next(g_first, upstream), upstream.strides.head);
  HeadWeights<C> weights;
  weights.load(map, settings, operand.weight);
  load_table();
  const FragmentValues<T> w = weights.values(settings, 0);
  FragmentValues<T> dw = {};

#pragma unroll 1
  for (uint32_t done = 0; done < tokens.total; done += tokens.tile) {
    const bool live = token < tokens.total;
    char* dx = next(dx_first, operand.out);
    token = min(token + tokens.tile, tokens.total);
    ids = TokenLoader<C>(params, token < tokens.total ? token : 0);
    ids.load(params.index);
    map.prefetch(next(x_first, operand.in), operand.in.strides.head, share);
    map.prefetch(next(g_first, upstream), upstream.strides.head, share);
    if (map.is_rotated()) {
      const auto rope = table.rope(params, settings, action);
#pragma unroll
      for (int f = 0; f < C::kFragments; ++f) g[f] = rope(g[f]);
    }
#pragma unroll
    for (int f = 0; f < C::kFragments; ++f) {
      const NormGrad<T> grad(settings, x[f], g[f]);
      reduce.put(0, f, grad.squares());
      reduce.put(1, f, grad.products(w));
    }
    load_table();
    reduce.finish();
    if (!live) continue;

#pragma unroll
    for (int f = 0; f < C::kFragments; ++f) {
      // Unpacking again takes fewer registers than keeping the floats across a barrier.
      if (C::kReduce == Reduce::kSmem) g[f] = keep_in_register(g[f]);
      if (C::kFragments > 1) x[f] = keep_in_register(x[f]);
      const NormGrad<T> grad(settings, x[f], g[f]);
      x[f] = map.load(next(x_first, operand.in), operand.in.strides.head, f);
      g[f] = map.load(next(g_first, upstream), upstream.strides.head, f);
      const auto slopes = tabulate<C::kPack>([&](int p) {
        const int h = (f * C::kPack) + p;
        return slope_of(reduce.rms(h).inverse, reduce.second(h), settings);
      });
      const auto counts = [&](int p) { return map.has_head((f * C::kPack) + p); };
      map.store(dx, operand.out.strides.head, f, pack<T>(grad.apply(slopes, w, dw, counts).dx));
    }
  }
  store_head_partials(map, backward.partials[map.operand], dw);
}

RK_INSTANTIATE(kQkvBackward, qkv_backward_kernel);

}  // namespace rk::cuda
