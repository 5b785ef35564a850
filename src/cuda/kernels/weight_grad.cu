// Sums the rows of partial weight gradients, in an order that the matrices' sizes fix.
#include "cuda/device/pdl.cuh"
#include "cuda/device/vec.cuh"
#include "cuda/dispatch/variants.h"

namespace rk::cuda {
namespace {

template <int kColumns>
__global__ void __launch_bounds__(WeightGradParams::kThreads)
    sum_partials(const __grid_constant__ WeightGradParams params) {
  const WeightGradParams::Matrix& matrix = params.matrices[blockIdx.y];
  constexpr int kBatch = 9;  // two of them take the rows of a wave of the widest blocks
  constexpr int kLanes = WeightGradParams::kThreads / kColumns;
  const int columns = matrix.partials.columns;
  const int lane = threadIdx.x / kColumns;
  const int column = (blockIdx.x * kColumns) + (threadIdx.x % kColumns);
  const int rows = column < columns ? matrix.partials.rows : 0;
  const View& result = matrix.result;
  const auto [head, channel] = matrix.width.divide(column);
  char* address =
      static_cast<char*>(result.data) +
      (((head * result.head) + (channel * result.channel)) * element_size(result.dtype));
  const float* partials = matrix.partials.data + column;
  auto* totals = reinterpret_cast<float*>(ptx::smem());

  wait_for_previous_kernel();
  float total = 0;
  // A batch's loads are all under way before the first is added.
  for (int first = lane; first < rows; first += kBatch * kLanes) {
    Floats<kBatch> batch = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + (i * kLanes);
      if (row < rows) batch[i] = partials[int64_t{row} * columns];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) total += batch[i];
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (lane > 0 || column >= columns) return;
#pragma unroll
  for (int other = 1; other < kLanes; ++other) total += totals[(other * kColumns) + threadIdx.x];

  with_type(result.dtype, [&](auto element) {
    store_part<sizeof element>(pack<decltype(element)>(Floats<2>{total}), 0, address);
  });
}

}  // namespace

const void* weight_grad_kernel(bool wide) {
  return reinterpret_cast<const void*>(wide ? sum_partials<WeightGradParams::kWideColumns>
                                            : sum_partials<WeightGradParams::kColumns>);
}

}  // namespace rk::cuda
