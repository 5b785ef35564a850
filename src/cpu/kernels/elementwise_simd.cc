#include <hwy/highway.h>

#include <algorithm>

#include "cpu/kernels/elementwise.h"
#include "cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

// All ones in each lane whose element passes. The lanes may be narrower than the elements.
template <typename Lane, typename Word>
HWY_INLINE auto test_vector(const Word* in, BitTest<Word> test) {
  const hn::ScalableTag<Lane> tag;
  if constexpr (sizeof(Lane) == sizeof(Word)) {
    // Moving the range to the bottom of the signed integers takes one comparison on any machine.
    const auto constant = [&](Word value)
                              HWY_ATTR { return hn::Set(tag, static_cast<Lane>(value)); };
    constexpr Word kSign = hwy::SignMask<Word>();
    const auto bits = hn::LoadU(tag, reinterpret_cast<const Lane*>(in)) & constant(test.mask);
    return hn::VecFromMask(tag,
                           bits + constant(kSign - test.low) < constant(kSign + test.span + 1));
  } else {
    using Wide = hwy::MakeWide<Lane>;
    const auto low = test_vector<Wide>(in, test);
    const auto high = test_vector<Wide>(in + (hn::MaxLanes(tag) / 2), test);
    if constexpr (sizeof(Wide) == 8) {
      return hn::ConcatEven(tag, hn::BitCast(tag, high), hn::BitCast(tag, low));
    } else {
      return hn::OrderedDemote2To(tag, low, high);
    }
  }
}

template <typename Word>
void test_words(const Run& run, const BitTest<Word> test, uint8_t* HWY_RESTRICT out) {
  const auto* HWY_RESTRICT in = static_cast<const Word*>(run.data);
  const int64_t count = run.count;
  const int64_t stride = run.stride;
  constexpr hn::ScalableTag<int8_t> kBytes;
  constexpr int64_t kStep = hn::MaxLanes(kBytes);
  if (stride != 1 || count < kStep) {
    for (int64_t i = 0; i < count; ++i) out[i] = test(in[i * stride]);
    return;
  }
  const auto step = [&](int64_t i) RK_INLINE_LAMBDA {
    if (sizeof(Word) >= 4) prefetch<Word, kStep>(in, i + kAhead<Word>);
    const auto flags = test_vector<int8_t>(in + i, test) & hn::Set(kBytes, 1);
    hn::StoreU(flags, kBytes, reinterpret_cast<int8_t*>(out + i));
  };
  for (int64_t i = 0; i < count - kStep; i += kStep) step(i);
  step(count - kStep);
}

template <typename Word>
void fill_integers(const Progression& progression, int64_t begin, int64_t end, void* out) {
  const auto delta = static_cast<Word>(progression.integer_delta);
  auto value = static_cast<Word>(progression.integer_start + (begin * progression.integer_delta));
  for (int64_t i = begin; i < end; ++i, value += delta) static_cast<Word*>(out)[i] = value;
}

void fill_doubles(const Progression& progression, int64_t begin, int64_t end, double* out) {
  const hn::ScalableTag<double> tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const auto start = hn::Set(tag, progression.start);
  const auto delta = hn::Set(tag, progression.delta);
  auto index = hn::Iota(tag, static_cast<double>(begin));
  for (; begin + lanes <= end; begin += lanes, index += hn::Set(tag, static_cast<double>(lanes))) {
    hn::StoreU(start + (index * delta), tag, out + begin);
  }
  hn::StoreN(start + (index * delta), tag, out + begin, end - begin);
}

// The block of indices from `first` on, each rounded to fp32, in T's order.
template <typename T>
HWY_INLINE Block indices(int64_t first) {
  if (HWY_UNLIKELY(first > INT32_MAX - kBlock)) {
    float values[kBlock];
    for (int64_t j = 0; j < kBlock; ++j) values[j] = static_cast<float>(first + j);
    return reorder<float, T>(load(values));
  }
  const hn::ScalableTag<int32_t> tag;
  const auto lane = hn::Iota(tag, 0);
  const auto low = hn::Set(tag, static_cast<int32_t>(first)) + (kIsBF16<T> ? lane + lane : lane);
  const auto high = low + hn::Set(tag, kIsBF16<T> ? 1 : kLanes);
  return {hn::ConvertTo(kF32, low), hn::ConvertTo(kF32, high)};
}

template <typename T>
void fill_floats(const Progression& progression, int64_t begin, int64_t end, T* out) {
  const Block start = splat(progression.single_start);
  const Block delta = splat(progression.single_delta);
  const StridedPtr<T> ptr{out + begin};
  for_blocks<false>(end - begin, true, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
    store(start + (indices<T>(begin + i) * delta), ptr, i, extent);
  });
}

}  // namespace

void test_run(const Run& run, const BitTest<uint64_t>& test, uint8_t* out) {
  with_bits(run.bytes,
            [&]<typename Word>(Word) HWY_ATTR { test_words(run, test.narrowed<Word>(), out); });
}

void fill_part(const Progression& progression, int64_t begin, int64_t end, void* out) {
  if (progression.dtype == DType::kFloat64) {
    fill_doubles(progression, begin, end, static_cast<double*>(out));
  } else if (is_compute_type(progression.dtype)) {
    with_type(progression.dtype, [&]<typename T>(T) HWY_ATTR {
      fill_floats(progression, begin, end, static_cast<T*>(out));
    });
  } else {
    with_bits(size_of(progression.dtype),
              [&]<typename Word>(Word) { fill_integers<Word>(progression, begin, end, out); });
  }
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
