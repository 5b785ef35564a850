// The pass on one operand that only normalises, with its residual or gate and further outputs.
#include "cuda/device/instantiate.cuh"
#include "cuda/device/row_map.cuh"

namespace rk::cuda {

template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    row_norm_kernel(const __grid_constant__ RowNormParams params) {
  using T = typename C::T;
  // Loading everything at once saves trips to L2, where registers allow it.
  constexpr bool kLoadsAtOnce = C::kFragments * kVecSize<T> <= 16;
  // A variant that takes an fp32 residual takes no other.
  constexpr bool kWide = C::takes(kWideResidual);
  constexpr int kSideSize = kWide ? sizeof(float) : sizeof(T);
  static_assert(kLoadsAtOnce || !kWide);
  if (!params.tokens.starts_early) wait_for_previous_kernel();
  const RowMap<C> map(params);
  if (map.row >= params.rows) return;
  const Settings settings = C::settings(params.settings);
  const bool has_side = settings.has(kResidual | kGate);
  const int weight_size = element_size(C::weight_dtype(params.weight.dtype));
  const auto [b, s] = params.tokens.per_batch_row.divide(map.token);
  const char* in = keep_in_register(map.first(params.in, b, s));
  const char* side_in = keep_in_register(map.first(params.side, b, s, kSideSize));
  const char* weight = keep_in_register(map.first(params.weight, b, s, weight_size));
  if (params.tokens.starts_early) {
    if (settings.has(kWeighted)) map.prefetch(weight, weight_size);
    wait_for_previous_kernel(true, depend_on(in) ^ depend_on(side_in));
  }

  auto x = tabulate<C::kFragments>(
      [&](int f) { return map.template load<!C::takes(kUnalignedInput)>(in, f); });
  Array<Fragment, C::kFragments> side = {};
  Array<FragmentValues<T>, C::kFragments> inputs;
  Array<RawWeights<C>, C::kFragments> weights;
#pragma unroll
  for (int f = 0; f < C::kFragments && kLoadsAtOnce; ++f) {
    if constexpr (kWide) {
      inputs[f] = map.load_floats(side_in, f);
    } else if (has_side) {
      side[f] = map.load(side_in, f);
    }
    weights[f] = map.load_weights(settings, params.weight, weight, f);
  }
  if (s + params.tokens.ahead < params.tokens.per_batch_row.value) {
    map.prefetch(step(in, params.tokens.ahead, params.in.strides.token));
    if (has_side)
      map.prefetch(step(side_in, params.tokens.ahead, params.side.strides.token), kSideSize);
  }

  RowReduce<C, 1> reduce(params, map, settings);
#pragma unroll
  for (int f = 0; f < C::kFragments; ++f) {
    if (!kLoadsAtOnce && has_side) side[f] = map.load(side_in, f);
    inputs[f] = kWide ? unpack<T>(x[f]) + inputs[f] : norm_input<T>(settings, x[f], side[f], [&] {
      return map.load(map.first(params.bias, b, s), f);
    });
    reduce.put(0, f, inputs[f] * inputs[f]);
  }
#pragma unroll
  for (int f = 0; f < C::kFragments && settings.has(kSum); ++f) {
    char* sum = map.first(params.sum, b, s, kSideSize);
    if constexpr (kWide) {
      map.store(sum, f, pack<float>(inputs[f]));
    } else {
      map.store(sum, f, x[f]);
    }
  }
  reduce.finish();
  const Rms rms = reduce.rms();
  if (settings.has(kInverseRms) && map.column == 0)
    *reinterpret_cast<float*>(map.first(params.inverse_rms, b, s)) = rms.inverse;

#pragma unroll
  for (int f = 0; f < C::kFragments; ++f) {
    if (!map.has(f)) break;
    if (!kLoadsAtOnce) weights[f] = map.load_weights(settings, params.weight, weight, f);
    // Unpacking again takes fewer registers than keeping the floats of every fragment.
    if (C::kFragments > 1 && !C::takes(kUnroundedInput)) {
      x[f] = keep_in_register(x[f]);
      inputs[f] = unpack<T>(x[f]);
    }
    const FragmentValues<T> unit = normalised<T>(settings, inputs[f], x[f], Array<Rms, 1>{rms});
    const FragmentValues<T> y = gated<T>(settings, unit * weights[f].values(settings), side[f]);
    with_type(settings.has(kConvertedOutput) ? params.out.dtype : kDType<T>, [&](auto element) {
      using Out = decltype(element);
      const auto result = pack<Out>(y);
      map.store(map.first(params.out, b, s, sizeof(Out)), f, result);
      if (!settings.has(kWidened)) return;
      map.store(map.first(params.widened, b, s, sizeof(float)), f,
                pack<float>(unpack<Out, kVecSize<T>>(result)));
    });
  }
}

RK_INSTANTIATE(kRowNorm, row_norm_kernel);

}  // namespace rk::cuda
