// The pass on q, k and v. A thread takes one fragment of one or several heads.
//
// Every load is issued before the first use of any, and the longest chain, from position to table
// row, comes first.
#include "cuda/device/head_pass.cuh"
#include "cuda/device/instantiate.cuh"

namespace rk::cuda {

template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    qkv_kernel(const __grid_constant__ QkvParams params) {
  // An attention kernel may read the cache before its own wait, so an append releases nothing
  // early.
  wait_for_previous_kernel(params.tokens.releases);
  const TokenRange& tokens = params.tokens;
  const HeadMap<C> map(params);
  TokenLoader<C> ids(params, map.active ? map.token : 0);
  ids.load(params.index);
  // All lanes of a head leave together, so the shuffles of those that stay are whole.
  if (C::kReduce == Reduce::kShuffle && !map.active) return;
  const Tensor32& input = params.operands[map.operand].in;
  const char* in = keep_in_register(step(map.first(input), ids.b, ids.s, input.strides));
  const auto x = map.load(in, input.strides.head);
  if (ids.s + tokens.ahead < tokens.per_batch_row.value) {
    map.prefetch(step(in, tokens.ahead, input.strides.token), input.strides.head,
                 map.prefetch_share());
    if (map.leads()) ids.prefetch(params.index, tokens.ahead);
  }
  HeadPass<C> pass(params, map);
  HeadReduce<C, 1> reduce(params, map, pass.settings());
  pass.load(ids);
  pass.finish(x, reduce);
}

RK_INSTANTIATE(kQkv, qkv_kernel);

}  // namespace rk::cuda
