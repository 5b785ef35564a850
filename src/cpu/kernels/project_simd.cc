#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "core/activate.h"
#include "cpu/kernels/project.h"
#include "cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

constexpr int kGroupTokens = 4;
constexpr int64_t kPanelRows = 128;
// A panel is read as this many bands of rows side by side. A core's own prefetcher serves a few
// long streams at 24 GB/s, where one stream gets 16 and four neighbouring short rows get 12 (AMD
// EPYC).
constexpr int kBands = 4;
// Three or more tokens that outgrow the first-level cache hold up the weights' loads. Then each of
// their segments meets this many rows of every band before the next, which saves a fifth (Zen 5).
constexpr int64_t kDepth = 8;
constexpr int64_t kCachedTokenFloats = 8 * kKi;
// How many blocks of partials fit the registers beside their operands.
constexpr int kTileBlocks = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 4;

using Totals = float[kGroupTokens][kProductPartials];  // of one row
using Sums = float[kGroupTokens][kPanelRows];          // of one panel

// Some tokens, and how many rows of a weight they meet.
struct Panel {
  const float* tokens;
  int64_t token_stride;
  int token_count;
  int64_t hidden;
  int64_t rows;
};

// A panel's rows of one weight, each with adjacent channels.
template <typename T>
struct Rows {
  T* first = nullptr;
  int64_t stride = 0;
};

// Those of a transposed weight are copied, a column at a time, since that is how they lie.
template <typename T>
Rows<T> rows_of(const View& weight, Interval rows, int64_t hidden, Scratch& scratch) {
  if (!weight) return {};
  T* first = static_cast<T*>(weight.data) + (rows.begin * weight.head);
  if (weight.channel == 1) return {first, weight.head};
  // An odd number of cache lines spreads a column over all cache sets.
  const int64_t stride = ((hidden * sizeof(T) / kCacheLine + 1) | 1) * kCacheLine / sizeof(T);
  const int64_t count = rows.end - rows.begin;
  T* copy = scratch.take<T>(count * stride);
  for (int64_t i = 0; i < hidden; ++i) {
    T* column = first + (i * weight.channel);
    prefetch<T, kPanelRows>(column, 4 * weight.channel);
    copy_strided<T>({column, weight.head}, {copy + i, stride}, count);
  }
  return {copy, stride};
}

// A fused operation gives the bits of SSE2's two only where the product is exact.
template <typename T>
HWY_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  if constexpr (kIsFloat<T>) return (a * b) + sum;
  if constexpr (HWY_NATIVE_FMA || !kIsBF16<T>) return hn::MulAdd(a, b, sum);
  // A product of bf16 values may lie outside fp32's range.
  constexpr hn::ScalableTag<double> kF64;
  constexpr hn::Half<hn::ScalableTag<float>> kHalf;
  const auto lower = hn::MulAdd(hn::PromoteLowerTo(kF64, a), hn::PromoteLowerTo(kF64, b),
                                hn::PromoteLowerTo(kF64, sum));
  const auto upper = hn::MulAdd(hn::PromoteUpperTo(kF64, a), hn::PromoteUpperTo(kF64, b),
                                hn::PromoteUpperTo(kF64, sum));
  return hn::Combine(kF32, hn::DemoteTo(kHalf, upper), hn::DemoteTo(kHalf, lower));
}

// The main loop: adds one segment of kRows rows times kTokens tokens to their totals. With narrow
// vectors it takes several sweeps, each for one block of the partials. Each sweep fetches its
// share of what comes next, `ahead` elements on.
template <typename T, int kTokens, size_t kRows>
HWY_INLINE void add_segment(const std::array<T*, kRows>& rows, int64_t columns, const float* tokens,
                            int64_t token_stride, int64_t ahead, Totals* totals) {
  constexpr int64_t kSweeps = kProductPartials / kBlock;
  for (int64_t sweep = 0; sweep < kSweeps; ++sweep) {
    Block partials[kRows][kTokens];
#pragma GCC unroll 8
    for (size_t j = 0; j < kRows * kTokens; ++j) partials[j / kTokens][j % kTokens] = splat(0);
    int64_t fetched = ahead + (sweep * columns / kSweeps);
    const auto step = [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
      Block weights[kRows];
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
        prefetch<T>(rows[r], fetched);
        weights[r] = in_registers<T>(load(StridedPtr<T>{rows[r]}, i, extent));
      }
      fetched += kBlock;
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        const Block x = in_registers<float>(load(tokens + (t * token_stride) + i));
#pragma GCC unroll 8
        for (size_t r = 0; r < kRows; ++r) {
          Block& partial = partials[r][t];
          partial = {multiply_add<T>(weights[r].first, x.first, partial.first),
                     multiply_add<T>(weights[r].second, x.second, partial.second)};
        }
      }
    };
    int64_t i = sweep * kBlock;
    for (; i + kBlock <= columns; i += kProductPartials) step(i, Whole{});
    if (HWY_UNLIKELY(i < columns)) step(i, Tail{columns - i});
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        float* total = totals[r][t] + (sweep * kBlock);
        store(load(total) + reorder<T, float>(partials[r][t]), total);
      }
    }
  }
}

template <typename Tag>
HWY_INLINE float fold(Tag tag, hn::Vec<Tag> v) {
  if constexpr (hn::MaxLanes(tag) == 1) {
    return hn::GetLane(v);
  } else {
    constexpr hn::Half<Tag> kHalf;
    return fold(kHalf, hn::LowerHalf(kHalf, v) + hn::UpperHalf(kHalf, v));
  }
}

HWY_INLINE float fold(float* totals) {
  for (int64_t distance = kProductPartials / 2; distance >= kLanes; distance /= 2) {
    for (float* at = totals; at < totals + distance; at += kLanes) {
      hn::Store(hn::Load(kF32, at) + hn::Load(kF32, at + distance), kF32, at);
    }
  }
  return fold(kF32, hn::Load(kF32, totals));
}

template <typename T, int kTokens>
HWY_NOINLINE void multiply(const Panel& panel, Rows<T> weight, Sums& sums) {
  constexpr int kRows = std::min(kBands, kTileBlocks / kTokens);
  static_assert(kBands % kRows == 0);
  const int64_t band_rows = (panel.rows + kBands - 1) / kBands;

  const int64_t depth = kTokens > 2 && kTokens * panel.hidden > kCachedTokenFloats ? kDepth : 1;

  for (int64_t first = 0; first < band_rows; first += depth) {
    const int64_t steps = std::min(depth, band_rows - first);
    // A band that reaches past the last row repeats it.
    const auto row_of = [&](int band, int64_t step) {
      return std::min((band * band_rows) + first + step, panel.rows - 1);
    };
    HWY_ALIGN Totals totals[kDepth][kBands];
    for (int64_t step = 0; step < steps; ++step)
      for (Totals& row : totals[step]) std::memset(row, 0, kTokens * sizeof(row[0]));
    for (int64_t column = 0; column < panel.hidden; column += kProductSegment) {
      const int64_t columns = std::min(kProductSegment, panel.hidden - column);
      // From the last step's rows to the first one's next segment, or to the rows that follow.
      const int64_t to_next = column + columns < panel.hidden
                                  ? columns - ((steps - 1) * weight.stride)
                                  : weight.stride - column;
      for (int64_t step = 0; step < steps; ++step) {
        const int64_t ahead = depth == 1 ? kAhead<T> : step + 1 < steps ? weight.stride : to_next;
        for (int band = 0; band < kBands; band += kRows) {
          std::array<T*, kRows> rows;
          for (int r = 0; r < kRows; ++r)
            rows[r] = weight.first + (row_of(band + r, step) * weight.stride) + column;
          add_segment<T, kTokens>(rows, columns, panel.tokens + column, panel.token_stride, ahead,
                                  totals[step] + band);
        }
      }
    }
    for (int64_t step = 0; step < steps; ++step) {
      for (int band = 0; band < kBands; ++band) {
        for (int t = 0; t < kTokens; ++t) sums[t][row_of(band, step)] = fold(totals[step][band][t]);
      }
    }
  }
}

template <typename T>
void multiply(const Panel& panel, Rows<T> weight, Sums& sums) {
  constexpr std::array kByCount = {multiply<T, 1>, multiply<T, 2>, multiply<T, 3>, multiply<T, 4>};
  static_assert(kByCount.size() == kGroupTokens);
  kByCount[panel.token_count - 1](panel, weight, sums);
}

template <typename T>
HWY_INLINE StridedPtr<T> token_ptr(const Projection& projection, const View& view, int64_t token) {
  const int64_t offset = view.offset(token / projection.tokens, token % projection.tokens);
  return {static_cast<T*>(view.data) + offset, view.channel};
}

template <typename T>
HWY_INLINE Block with_bias(const float* sums, const Linear& linear, int64_t row, Part part) {
  Block p = convert<float, T>(load(sums));
  const View& bias = linear.bias;
  if (bias) p = p + load(StridedPtr<T>{static_cast<T*>(bias.data), bias.channel}, row, part);
  return round_to<T>(p);
}

HWY_INLINE Block activated(Activation activation, Block z) {
  HWY_ALIGN float lanes[kBlock];
  store(z, lanes);
  for (float& lane : lanes) lane = activate(activation, lane);
  return load(lanes);
}

// The linear's outputs start at channel `first_output` of `out`.
template <typename T>
void project_panel(const Projection& projection, const Widened& widened, const Linear& linear,
                   Interval rows, int64_t first_output) {
  const Linear& gate = projection.gate;
  Scratch scratch;
  const Rows<T> weight = rows_of<T>(linear.weight, rows, projection.hidden, scratch);
  const Rows<T> gate_weight = rows_of<T>(gate.weight, rows, projection.hidden, scratch);
  const int64_t tokens = projection.batch * projection.tokens;
  for (int64_t token = 0; token < tokens; token += kGroupTokens) {
    const Panel panel = {
        .tokens = widened.data + (token * widened.stride),
        .token_stride = widened.stride,
        .token_count = static_cast<int>(std::min<int64_t>(kGroupTokens, tokens - token)),
        .hidden = projection.hidden,
        .rows = rows.end - rows.begin};
    HWY_ALIGN Sums sums = {};
    HWY_ALIGN Sums gate_sums = {};
    multiply<T>(panel, weight, sums);
    if (gate.weight) multiply<T>(panel, gate_weight, gate_sums);

    for (int t = 0; t < panel.token_count; ++t) {
      for (int64_t i = 0; i < panel.rows; i += kBlock) {
        const Part part{std::min(kBlock, panel.rows - i)};
        const int64_t row = rows.begin + i;
        Block y = with_bias<T>(sums[t] + i, linear, row, part);
        if (gate.weight) {
          const Block z = with_bias<T>(gate_sums[t] + i, gate, row, part);
          y = round_to<T>(round_to<T>(activated(projection.activation, z)) * y);
        }
        if (projection.residual) {
          y = load(token_ptr<T>(projection, projection.residual, token + t), row, part) + y;
        }
        store(y, token_ptr<T>(projection, projection.out, token + t), first_output + row, part);
      }
    }
  }
}

}  // namespace

void widen_tokens(const Projection& projection, const View& h, const Widened& widened) {
  with_type(h.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t token = 0; token < projection.batch * projection.tokens; ++token) {
      const StridedPtr<T> from = token_ptr<T>(projection, h, token);
      float* to = widened.data + (token * widened.stride);
      for_blocks<false>(projection.hidden, is_dense(h), [&](int64_t i, auto extent) HWY_ATTR {
        store(load(from, i, extent), to + i);
      });
    }
  });
}

void project_rows(const Projection& projection, const Widened& widened, Interval rows) {
  with_type(projection.dtype(), [&]<typename T>(T) HWY_ATTR {
    int64_t first_output = 0;
    for (const Linear& linear : std::span(projection.linears, projection.linear_count)) {
      const int64_t end = std::min<int64_t>(rows.end - first_output, linear.outputs);
      for (int64_t i = std::max<int64_t>(rows.begin - first_output, 0); i < end; i += kPanelRows) {
        const Interval panel = {i, std::min(i + kPanelRows, end)};
        project_panel<T>(projection, widened, linear, panel, first_output);
      }
      first_output += linear.outputs;
    }
  });
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
