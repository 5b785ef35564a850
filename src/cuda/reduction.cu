// Sums the rows of partial weight gradients, in an order that the matrices' sizes fix.
#include "cuda/backward.h"
#include "cuda/chunk.cuh"
#include "cuda/kernels.h"
#include "cuda/pinned.cuh"

namespace rk::cuda {
namespace {

template <int kColumns>
__global__ void __launch_bounds__(Reduction::kThreads)
    sum_partials(const __grid_constant__ Reduction reduction) {
  const Reduction::Matrix& matrix = reduction.matrices[blockIdx.y];
  constexpr int kBatch = 9;  // two of them take the rows of a wave of the widest blocks
  constexpr int kLanes = Reduction::kThreads / kColumns;
  const int lane = threadIdx.x / kColumns;
  const int column = (blockIdx.x * kColumns) + (threadIdx.x % kColumns);
  const int rows = column < matrix.columns ? matrix.rows : 0;
  const View& result = matrix.result;
  const auto [head, channel] = matrix.width.divide(column);
  const int64_t offset = (head * result.head) + (channel * result.channel);
  const float* partials = matrix.partials + column;

  wait_with(offset, partials, rows, result.data, static_cast<uint32_t>(result.dtype));
  float total = 0;
  // A batch's loads are all under way before the first is added.
  for (int first = lane; first < rows; first += kBatch * kLanes) {
    Floats<kBatch> batch = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + (i * kLanes);
      if (row < rows) batch[i] = partials[int64_t{row} * matrix.columns];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) total += batch[i];
  }
  shared_floats()[threadIdx.x] = total;
  __syncthreads();
  if (lane > 0 || column >= matrix.columns) return;
#pragma unroll
  for (int other = 1; other < kLanes; ++other)
    total += shared_floats()[(other * kColumns) + threadIdx.x];

  if (result.dtype == DType::kFloat32) {
    static_cast<float*>(result.data)[offset] = total;
  } else if (result.dtype == DType::kBFloat16) {
    static_cast<BFloat*>(result.data)[offset] = __float2bfloat16_rn(total);
  } else {
    static_cast<Half*>(result.data)[offset] = __float2half_rn(total);
  }
}

}  // namespace

const void* reduction_kernel(bool wide) {
  return reinterpret_cast<const void*>(wide ? sum_partials<Reduction::kWideColumns>
                                            : sum_partials<Reduction::kColumns>);
}

}  // namespace rk::cuda
