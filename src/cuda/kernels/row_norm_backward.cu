// The gradient of a row norm. Threads are mapped as in row_norm.cu, but loop over tokens, and add
// up their share of the weight's gradient in registers.
//
// Rows arrive in shared memory by asynchronous copies, the next while this one is read: once for
// its sums and again for its result. So memory stays busy even with one block on an SM.
#include "cuda/device/instantiate.cuh"
#include "cuda/device/norm_grad.cuh"
#include "cuda/device/row_map.cuh"

namespace rk::cuda {

template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    row_norm_backward_kernel(const __grid_constant__ RowNormBackwardParams backward) {
  using T = typename C::T;
  enum { kX, kUpstream, kSide };
  // What stays in registers from a row's sums to its result, rather than being worked out again.
  constexpr int kElements = C::kFragments * 2 * kVecSize<T>;
  constexpr bool kKeepsSigmoids = kElements <= 16 || C::kMaxThreads < 512;
  constexpr bool kKeepsValues = kElements <= 16 && C::kMaxThreads <= 512 && !C::takes(kGate);
  const RowNormParams& params = backward.forward;
  const TokenRange& tokens = params.tokens;
  RowMap<C> map(params);
  map.column = keep_across_loop(map.column);
  const bool active = map.row < params.rows;
  const Settings settings = C::settings(params.settings);
  const bool has_side = settings.has(kResidual | kGate);
  RowReduce<C, 2> reduce(params, map, settings);
  const auto first = [&](const Tensor32& tensor) {
    return keep_in_register(map.first(tensor, 0, 0));
  };
  const Array<const char*, 3> inputs = {first(params.in), first(backward.upstream),
                                        first(params.side)};
  char* const dx_first = first(params.out);

  const int row_bytes = RowMap<C>::offset(C::kFragments) * sizeof(T);  // with its padding
  const int stage_bytes = (has_side ? 3 : 2) * row_bytes;
  char* stage =
      keep_across_loop(ptx::smem() + backward.stages_start +
                       (map.team * backward.stages * stage_bytes) + (map.column * sizeof(T)));
  int to_next_stage = (backward.stages - 1) * stage_bytes;
  const auto start_copy = [&](char* to, uint32_t token) {
    const auto copy = [&](int which, const Tensor32& tensor) {
      const char* from = keep_in_register(step(inputs[which], token, tensor.strides.token));
      map.for_each_vec([&](int columns, bool present) {
        const int bytes = columns * sizeof(T);
        ptx::cp_async_or_zero(to + (which * row_bytes) + bytes, from + bytes, present);
      });
    };
    if (token < tokens.total) {
      copy(kX, params.in);
      copy(kUpstream, backward.upstream);
      if (has_side) copy(kSide, params.side);
    }
    ptx::cp_async_commit();
  };

  wait_for_previous_kernel();
  uint32_t token = active ? map.token : tokens.total;
  start_copy(stage, token);
  const char* weight = map.first(params.weight, 0, 0, element_size(params.weight.dtype));
  const auto w = tabulate<C::kFragments>(
      [&](int f) { return map.load_weights(settings, params.weight, weight, f).values(settings); });
  Array<FragmentValues<T>, C::kFragments> dw = {};

#pragma unroll 1
  for (uint32_t done = 0; done < tokens.total; done += tokens.tile) {
    ptx::cp_async_wait<0>();
    __syncwarp();
    if (backward.stages == 2) start_copy(stage + to_next_stage, token + tokens.tile);
    const auto load = [&](int which, int f) {
      return map.load_padded(stage + (which * row_bytes), f);
    };
    Array<FragmentValues<T>, C::kFragments> sigma;
    const auto read = [&](int f, bool again) {
      const Fragment z = C::takes(kGate) ? load(kSide, f) : Fragment{};
      if (C::takes(kGate) && !(again && kKeepsSigmoids)) sigma[f] = sigmoids(unpack<T>(z));
      return NormGrad<T>(settings, load(kX, f), load(kUpstream, f), z, sigma[f]);
    };
    const auto grads = tabulate<C::kFragments>([&](int f) {
      const NormGrad<T> grad = read(f, false);
      reduce.put(0, f, grad.squares());
      reduce.put(1, f, grad.products(w[f]));
      return grad;
    });
    reduce.finish();
    __syncwarp();  // also stops the compiler from keeping the first reading in registers

    if (token < tokens.total) {
      const RowSlope slope = slope_of(reduce.rms().inverse, reduce.second(), settings);
      char* const dx_row = keep_in_register(step(dx_first, token, params.out.strides.token));
#pragma unroll
      for (int f = 0; f < C::kFragments; ++f) {
        auto [dx, dz] = (kKeepsValues ? grads[f] : read(f, true)).apply(slope, w[f], dw[f]);
        if (settings.has(kResidual)) dx = dx + unpack<T>(load(kSide, f));
        map.store(dx_row, f, pack<T>(dx));
        if (settings.has(kGate))
          map.store(map.first(backward.gate_gradient, 0, token), f, pack<T>(dz));
      }
    }
    __syncwarp();
    token = min(token + tokens.tile, tokens.total);
    if (backward.stages == 1) start_copy(stage, token);
    stage += to_next_stage;
    to_next_stage = -to_next_stage;
  }

  store_partials(backward.partials, params.width, map.row, active, map.team, map.teams, blockIdx.x,
                 [&](char* row) {
#pragma unroll
                   for (int f = 0; f < C::kFragments; ++f)
                     map.store(step(row, map.column, sizeof(float)), f, pack<float>(dw[f]));
                 });
}

RK_INSTANTIATE(kRowNormBackward, row_norm_backward_kernel);

}  // namespace rk::cuda
