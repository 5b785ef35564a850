// The fallback for any pass and any gradient: every option, stride and width, in 64-bit offsets and
// one channel to an access. A block takes one row at a time, and reads it twice: for the sum, and
// again, from the cache, for the result. It takes several times as long as a copy.
//
// It shares the other kernels' arithmetic by holding fragments whose vectors have one element.
#include "cuda/device/instantiate.cuh"
#include "cuda/device/norm_grad.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/device/rope.cuh"
#include "cuda/device/store.cuh"

namespace rk::cuda {

// N sums over `count` columns; the whole block calls, and gets them. terms(column) returns N
// floats.
template <int N, typename Terms>
RK_DEVICE Floats<N> sum_row(int count, const Terms& terms) {
  const auto fold_warp = [](const Two<Floats<N>>& partials) {
    Two<Floats<N>> halves = partials;
    for (int lanes = kWarp / 2; lanes > 0; lanes /= 2)
      halves = each([&](float sum) { return sum + from_lane(sum, lanes); }, halves);
    return halves[0] + halves[1];
  };
  const int lane = threadIdx.x % kWarp;
  const int length = count > kNarrowWidth ? kSegment : count;
  const int segments = count > kNarrowWidth ? ((count - 1) / kSegment) + 1 : 1;
  auto* partials = reinterpret_cast<Floats<N>*>(ptx::smem());
  __syncthreads();  // the last row's partials may still be read
  for (int j = threadIdx.x / kWarp; j < min(segments, kPartials); j += blockDim.x / kWarp) {
    Floats<N> partial = {};
    for (int segment = j; segment < segments; segment += kPartials) {
      // The lane's two partials take turns. Which ends up first does not matter.
      Two<Floats<N>> own = {};
      const int end = min((segment + 1) * length, count);
#pragma unroll 1
      for (int first = segment * length; first < end; first += kWarp)
        own = {own[1], first + lane < end ? own[0] + terms(first + lane) : own[0]};
      partial = partial + fold_warp(own);
    }
    if (lane == 0) partials[j] = partial;
  }
  __syncthreads();
  return fold_warp(tabulate<2>([&](int half) {
    const int j = lane + (half * kWarp);
    return j < segments ? partials[j] : Floats<N>{};
  }));
}

// One row of one operand. Heads count from the row's first.
template <typename T>
class GenericRow {
 public:
  const Pass& pass;
  const Operand& operand;
  const GenericOperand& shape;
  const Settings settings;

  RK_DEVICE GenericRow(const GenericParams& params, int64_t index)
      : pass(params.pass),
        operand(pass.operands[blockIdx.y]),
        shape(params.operands[blockIdx.y]),
        settings(shape.settings),
        b_(index / shape.layout.groups.value / pass.tokens),
        s_(index / shape.layout.groups.value % pass.tokens),
        head_(index % shape.layout.groups.value),
        token_(locate(pass, b_, s_)) {
    if (token_.action == Action::kPoison && (threadIdx.x | head_) == 0)
      report(params.error, token_.fault, (b_ * pass.tokens) + s_);
  }

  RK_DEVICE static int64_t count(const GenericParams& params) {
    return params.pass.batch * params.pass.tokens * params.operands[blockIdx.y].layout.groups.value;
  }

  RK_DEVICE bool is_written() const { return cuda::is_written(token_, settings); }
  RK_DEVICE int columns() const { return shape.row_heads * operand.width; }
  RK_DEVICE bool is_rotated(int index) const { return index < shape.layout.rotated_fragments; }
  RK_DEVICE Two<int> reads(int index) const {
    return vectors_of(shape.layout, index, settings.has(kReadInterleaved));
  }
  RK_DEVICE Two<int> writes(int index) const {
    return vectors_of(shape.layout, index, settings.has(kWriteInterleaved));
  }

  // Calls visit(live, head, index) for every fragment, and as often for every thread. Whole heads
  // are visited at once if channels move.
  template <typename Visit>
  RK_DEVICE void for_each_fragment(const Visit& visit) const {
    const FastDivmod& fragments = shape.layout.fragments;
    const uint32_t total = shape.row_heads * fragments.value;
    const uint32_t at_once =
        blockDim.x - (settings.has(kMovesChannels) ? fragments.divide(blockDim.x).remainder : 0);
#pragma unroll 1
    for (uint32_t first = 0; first < total; first += at_once) {
      const bool live = threadIdx.x < at_once && first + threadIdx.x < total;
      const auto [head, index] = fragments.divide(live ? first + threadIdx.x : 0);
      visit(live, head, index);
    }
  }

  // Zeros if the tensor is absent.
  RK_DEVICE Fragment load(const View& view, int head, const Two<int>& channels) const {
    Fragment x = {};
#pragma unroll
    for (int i = 0; i < 2 && view; ++i)
      load_part<sizeof(T)>(x[i], 0, address(view, offset(view, head), channels[i], sizeof(T)));
    return x;
  }

  RK_DEVICE FragmentValues<T> load_floats(const View& view, int head,
                                          const Two<int>& channels) const {
    return tabulate<2>(
        [&](int i) { return Values<T>{value_at(view, offset(view, head), channels[i])}; });
  }

  // The channel that the rotation writes at `channel`, in both vectors.
  RK_DEVICE Fragment load_rotated(const View& view, int head, int channel) const {
    const int pairs = shape.layout.rotated_fragments;
    const int within = channel - operand.offset;
    if (within < 0 || within >= 2 * pairs) return load(view, head, {channel, channel});
    const bool interleaved = settings.has(kWriteInterleaved);
    const int pair = interleaved ? within / 2 : within % pairs;
    const Fragment x = rotated(load(view, head, reads(pair)), pair);
    const Vec own = (interleaved ? within % 2 != 0 : within >= pairs) ? x[1] : x[0];
    return {own, own};
  }

  RK_DEVICE Fragment rotated(const Fragment& x, int pair) const {
    const Rotation& rotation = pass.rotation;
    const int axis = settings.has(kMultiAxis) ? pass.positions.axis_of(pair) : 0;
    const auto entries = [&](const View& table) {
      return tabulate<2>([&](int side) {
        if (token_.action != Action::kRotate) return Values<T>{};
        return Values<T>{value_at(table, table.offset(token_.table_batch, token_.rows[axis]),
                                  pair + (rotation.full_width ? side * rotation.pairs : 0))};
      });
    };
    return Rope<T, 1, 2>(settings, rotation, token_.action, entries(rotation.cos),
                         entries(rotation.sin))(x);
  }

  RK_DEVICE FragmentValues<T> weights(int head, const Two<int>& channels) const {
    const View& weight = operand.norm.weight;
    return with_unit_offset(settings, weight ? load_floats(weight, head, channels)
                                             : FragmentValues<T>{Values<T>{1}, Values<T>{1}});
  }

  // Stores what a fragment became, in elements of any size.
  template <int kWords>
  RK_DEVICE void store(const View& view, int head, const Two<int>& channels,
                       const Two<Words<kWords>>& words, bool cached = false) const {
    constexpr int kSize = kWords * 4 / kVecSize<T>;
    const int64_t row =
        cached ? view.offset(token_.block, token_.slot, head_ + head) : offset(view, head);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      store_part<kSize>(words[i], 0, address(view, row, channels[i], kSize));
  }

  RK_DEVICE float& float_at(const View& view, int head) const {
    return static_cast<float*>(view.data)[offset(view, head)];
  }

 private:
  RK_DEVICE int64_t offset(const View& view, int head) const {
    return view.offset(b_, s_, head_ + head);
  }

  RK_DEVICE static char* address(const View& view, int64_t row, int channel, int size) {
    return static_cast<char*>(view.data) + ((row + (channel * view.channel)) * size);
  }

  RK_DEVICE static float value_at(const View& view, int64_t row, int channel) {
    return with_type(view.dtype, [&](auto element) {
      Words<1> bits;
      load_part<sizeof element>(bits, 0, address(view, row, channel, sizeof element));
      return unpack<decltype(element), 1>(bits)[0];
    });
  }

  int64_t b_;
  int64_t s_;
  int head_;
  Token token_;
};

template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    generic_kernel(const __grid_constant__ GenericParams params) {
  using T = typename C::T;
  const Extras& extras = params.pass.extras;
  wait_for_previous_kernel(params.releases);
  for (int64_t index = blockIdx.x; index < GenericRow<T>::count(params); index += gridDim.x) {
    const GenericRow<T> row(params, index);
    if (!row.is_written()) continue;
    const Settings& settings = row.settings;
    const Operand& operand = row.operand;
    const View& side_view = settings.has(kGate) ? extras.gate : extras.residual;
    const bool norm_last = settings.has(kNormAfterRotation);
    const auto input = [&](Fragment& x, int head, const Two<int>& channels) {
      if (settings.has(kWideResidual))
        return unpack<T>(x) + row.load_floats(side_view, head, channels);
      return norm_input<T>(settings, x, row.load(side_view, head, channels),
                           [&] { return row.load(extras.bias, head, channels); });
    };

    Rms rms = {};
    if (settings.has(kNorm)) {
      const auto square = [&](int column) {
        const auto [head, channel] = row.shape.width.divide(column);
        Fragment x = norm_last ? row.load_rotated(operand.in, head, channel)
                               : row.load(operand.in, head, {channel, channel});
        const float value = input(x, head, {channel, channel})[0][0];
        return Floats<1>{value * value};
      };
      rms = rms_of(sum_row<1>(row.columns(), square)[0], settings);
      if (extras.inverse_rms && threadIdx.x == 0) row.float_at(extras.inverse_rms, 0) = rms.inverse;
    }

    row.for_each_fragment([&](bool live, int head, int fragment) {
      Fragment x = live ? row.load(operand.in, head, row.reads(fragment)) : Fragment{};
      // In place, a result may land on what another thread reads.
      if (settings.has(kMovesChannels)) __syncthreads();
      if (!live) return;
      if (norm_last && row.is_rotated(fragment)) x = row.rotated(x, fragment);
      if (settings.has(kNorm)) {
        const Two<int> channels = norm_last ? row.writes(fragment) : row.reads(fragment);
        const FragmentValues<T> values = input(x, head, channels);
        const FragmentValues<T> y = gated<T>(
            settings,
            normalised<T>(settings, values, x, Array<Rms, 1>{rms}) * row.weights(head, channels),
            row.load(extras.gate, head, channels));
        if (extras.sum && settings.has(kWideResidual)) {
          row.store(extras.sum, head, channels, pack<float>(values));
        } else if (extras.sum) {
          row.store(extras.sum, head, channels, x);
        }
        with_type(settings.has(kConvertedOutput) ? operand.out.dtype : kDType<T>,
                  [&](auto element) {
                    const auto result = pack<decltype(element)>(y);
                    if (settings.has(kConvertedOutput))
                      row.store(operand.out, head, channels, result);
                    if (!extras.widened) return;
                    row.store(extras.widened, head, channels,
                              pack<float>(unpack<decltype(element), kVecSize<T>>(result)));
                  });
        if (settings.has(kConvertedOutput)) return;
        x = pack<T>(y);
      }
      if (!norm_last && row.is_rotated(fragment)) x = row.rotated(x, fragment);
      const auto store = [&](const auto& words) {
        row.store(operand.out, head, row.writes(fragment), words, operand.to_cache);
      };
      const DType dtype = operand.out.dtype;
      if (!settings.has(kQuantise)) return store(x);
      if constexpr (sizeof(T) == 4) {
        if (has_16_bits<T>(dtype)) return store(halved(x, dtype));
      }
      store(quantised<T>(x, operand.scale ? row.float_at(operand.scale, head) : operand.fixed_scale,
                         dtype));
    });
  }
}

// A block keeps to one head, and adds up its share of the weight's gradient in the workspace.
template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    generic_backward_kernel(const __grid_constant__ GenericBackwardParams backward) {
  using T = typename C::T;
  const GenericParams& params = backward.forward;
  const View& upstream = backward.upstream[blockIdx.y];
  const int64_t slots = backward.token_tile * params.operands[blockIdx.y].layout.groups.value;
  wait_for_previous_kernel();
  if (blockIdx.x >= slots) return;
  for (int64_t index = blockIdx.x; index < GenericRow<T>::count(params); index += slots) {
    const GenericRow<T> row(params, index);
    const Settings& settings = row.settings;
    const auto grad_at = [&](int head, const Two<int>& channels, const Fragment& g) {
      const Fragment z = row.load(params.pass.extras.gate, head, channels);
      return NormGrad<T>(settings, row.load(row.operand.in, head, channels), g, z,
                         settings.has(kGate) ? sigmoids(unpack<T>(z)) : FragmentValues<T>{});
    };
    const Floats<2> sums = sum_row<2>(row.columns(), [&](int column) {
      const auto [head, channel] = row.shape.width.divide(column);
      const Two<int> channels = {channel, channel};
      const NormGrad<T> grad = grad_at(head, channels, row.load_rotated(upstream, head, channel));
      return Floats<2>{grad.squares()[0][0], grad.products(row.weights(head, channels))[0][0]};
    });
    const RowSlope slope = slope_of(rms_of(sums[0], settings).inverse, sums[1], settings);

    row.for_each_fragment([&](bool live, int head, int fragment) {
      if (!live) return;
      Fragment g = row.load(upstream, head, row.reads(fragment));
      if (row.is_rotated(fragment)) g = row.rotated(g, fragment);
      const Two<int> channels = row.writes(fragment);
      float* const partials = backward.partials[blockIdx.y].data;
      const int64_t first = (int64_t{blockIdx.x} * row.columns()) + (head * row.operand.width);
      FragmentValues<T> dw = {};
      for (int i = 0; i < 2 && partials != nullptr && index != blockIdx.x; ++i)
        dw[i][0] = partials[first + channels[i]];
      auto [dx, dz] = grad_at(head, channels, g).apply(slope, row.weights(head, channels), dw);
      if (backward.upstream_sum)
        dx = dx + unpack<T>(row.load(backward.upstream_sum, head, channels));
      row.store(row.operand.out, head, channels, pack<T>(dx));
      if (backward.gate_gradient) row.store(backward.gate_gradient, head, channels, pack<T>(dz));
      for (int i = 0; i < 2 && partials != nullptr; ++i) partials[first + channels[i]] = dw[i][0];
    });
  }
}

RK_INSTANTIATE(kGeneric, generic_kernel);
RK_INSTANTIATE(kGenericBackward, generic_backward_kernel);

}  // namespace rk::cuda
