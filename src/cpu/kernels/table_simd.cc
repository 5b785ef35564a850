// Sine and cosine from float64 additions and multiplications alone. So a table has the same bits on
// every machine, which the C library does not promise, and they are almost always the nearest.
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numbers>

#include "cpu/kernels/table.h"
#include "cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace rk::cpu::RK_ISA {
namespace {

// pi / 2 in three parts. The first two have 26 bits or fewer, so a count of quarter turns
// multiplies them exactly.
constexpr double kQuarterHigh = 0x1.921fb5p0;
constexpr double kQuarterMiddle = 0x1.110b46p-26;
constexpr double kQuarterLow = 0x1.1a62633145c07p-54;
// Adding this rounds to an integer, and leaves that in the lowest bits.
constexpr double kRounder = 0x1.8p52;

// Taylor's coefficients of x^first, x^(first + 2), ..., with alternating signs.
constexpr std::array<double, 9> series(int first) {
  std::array<double, 9> terms{1};
  for (int i = 1, power = first + 2; i < std::ssize(terms); ++i, power += 2) {
    terms[i] = -terms[i - 1] / (power * (power - 1));
  }
  return terms;
}

template <int kFirst>
HWY_INLINE double sum_series(double square) {
  constexpr auto kTerms = series(kFirst);
  double sum = kTerms.back();
#pragma GCC unroll 8
  for (int i = 7; i >= 0; --i) sum = (sum * square) + kTerms[i];
  return sum;
}

// Written without branches, for the compiler to vectorise.
HWY_INLINE void cos_sin(float position, const float* HWY_RESTRICT frequencies, int64_t count,
                        float* HWY_RESTRICT cos, float* HWY_RESTRICT sin) {
  for (int64_t j = 0; j < count; ++j) {
    const double angle = position * frequencies[j];
    const double shifted = (angle * (2 * std::numbers::inv_pi)) + kRounder;
    const double quarters = shifted - kRounder;
    const double rest =
        angle - (quarters * kQuarterHigh) - (quarters * kQuarterMiddle) - (quarters * kQuarterLow);
    const auto c = std::bit_cast<uint32_t>(static_cast<float>(sum_series<0>(rest * rest)));
    const auto s = std::bit_cast<uint32_t>(static_cast<float>(rest * sum_series<1>(rest * rest)));
    const auto turn = static_cast<uint32_t>(std::bit_cast<uint64_t>(shifted));
    const uint32_t swap = (c ^ s) & (0 - (turn & 1));
    cos[j] = std::bit_cast<float>(c ^ swap ^ (((turn + 1) & 2) << 30));
    sin[j] = std::bit_cast<float>(s ^ swap ^ ((turn & 2) << 30));
  }
}

template <typename T>
void fill_rows_of(const TableRows& table, int64_t begin, int64_t end) {
  constexpr int64_t kChunk = 256;
  float values[2][kChunk] = {};
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t first = 0; first < table.pairs; first += kChunk) {
      const int64_t count = std::min(kChunk, table.pairs - first);
      cos_sin(static_cast<float>(row), table.frequencies + first, count, values[0], values[1]);
      for (const int which : {0, 1}) {
        T* data = static_cast<T*>(table.halves[which]);
        const StridedPtr<T> ptr{data + (row * table.row_strides[which]) + first};
        for_blocks<false>(count, true, [&](int64_t i, auto extent) RK_INLINE_LAMBDA {
          store(reorder<float, T>(load(values[which] + i) * splat(table.scale)), ptr, i, extent);
        });
      }
    }
  }
}

}  // namespace

void fill_rows(const TableRows& table, int64_t begin, int64_t end) {
  with_type(table.dtype, [&]<typename T>(T) HWY_ATTR { fill_rows_of<T>(table, begin, end); });
}

}  // namespace rk::cpu::RK_ISA
HWY_AFTER_NAMESPACE();
