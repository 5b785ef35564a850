#include <ropekit/table.h>

#include <cmath>
#include <span>

#include "core/axes.h"
#include "core/error.h"
#include "core/overlap.h"
#include "core/tensor.h"
#include "cpu/kernels/table.h"
#include "cpu/runtime/parallel.h"
#include "dispatch/backend.h"

namespace rk {
namespace {

void check_table(const Tensor& table, int64_t pairs) {
  table.require_compute_type();
  require(table.device().device_type == kDLCPU, table.name(),
          " must be in host memory, got a GPU tensor");
  require(table.rank() == 2 && table.size(1) == pairs, table.name(), " must be [rows, ", pairs,
          "], got ", table.shape());
  require(table.size(0) <= RK_TABLE_MAX_ROWS, "rows must be at most ", int{RK_TABLE_MAX_ROWS},
          ", got ", table.size(0));
  require(table.count() == 0 || ((pairs == 1 || table.stride(1) == 1) &&
                                 (table.size(0) == 1 || table.stride(0) >= pairs)),
          table.name(), " must have contiguous rows that follow each other, got strides ",
          table.stride(0), " and ", table.stride(1));
}

void fill_table(const float* frequencies, int64_t pairs, double attention_factor, const Tensor& cos,
                const Tensor& sin, const rk_context& context) {
  require(frequencies != nullptr && pairs > 0 && pairs <= RK_TABLE_MAX_PAIRS, "there must be 1 to ",
          int{RK_TABLE_MAX_PAIRS}, " frequencies, got ", frequencies != nullptr ? pairs : 0);
  require(std::isfinite(static_cast<float>(attention_factor)),
          "attention_factor must be finite, got ", attention_factor);
  check_table(cos, pairs);
  check_table(sin.require_like(cos), pairs);
  const int64_t rows = cos.size(0);
  reject_overlap(sin, cos);
  for (const float frequency : std::span(frequencies, pairs)) {
    require(std::abs(frequency * static_cast<double>(rows)) <= cpu::kMaxAngle,
            "rows x frequency must be finite and at most ", cpu::kMaxAngle, ", got ", rows, " x ",
            frequency);
  }
  if (rows == 0) return;

  const cpu::TableRows table{.frequencies = frequencies,
                             .pairs = pairs,
                             .scale = static_cast<float>(attention_factor),
                             .dtype = cos.dtype(),
                             .halves = {cos.data(), sin.data()},
                             .row_strides = {cos.stride(0), sin.stride(0)}};
  const auto kernel = RK_DISPATCH(fill_rows);
  constexpr int64_t kCostInBytes = 32;  // one angle takes as long as copying this much
  cpu::parallel_ranges(context, rows, pairs * kCostInBytes,
                       [&](int64_t begin, int64_t end) { kernel(table, begin, end); });
}

}  // namespace
}  // namespace rk

rk_status rk_fill_table(const float* frequencies, int64_t pairs, double attention_factor,
                        const DLTensor* cos, const DLTensor* sin, const rk_context* context) {
  return rk::guarded("table", [&] {
    rk::fill_table(frequencies, pairs, attention_factor, {"cos", cos}, {"sin", sin},
                   rk::context_or_default(context));
  });
}

rk_status rk_axis_map(const int64_t* sections, int32_t axes, int32_t interleaved, uint8_t* axis_map,
                      int64_t size) {
  using rk::require;
  return rk::guarded("axis_map", [&] {
    require(axes >= 1 && axes <= rk::kMaxAxes, "there must be 1 to ", rk::kMaxAxes,
            " sections, got ", axes);
    require(sections != nullptr && (axis_map != nullptr || size == 0),
            "sections or axis_map is null");
    const std::span list(sections, axes);
    int64_t total = 0;
    for (const int64_t section : list) {
      require(section >= 0 && section <= rk::kMaxMappedPairs - total,
              "sections must not be negative, and must sum to at most ", rk::kMaxMappedPairs,
              ", got ", rk::Shape{list});
      total += section;
    }
    require(size == total, "size must be the sum of the sections, ", total, ", got ", size);
    for (int64_t column = 0; column < size; ++column) {
      axis_map[column] = static_cast<uint8_t>(rk::axis_of_column(column, list, interleaved != 0));
    }
  });
}
