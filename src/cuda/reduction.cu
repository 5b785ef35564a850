// Sums the rows of partial weight gradients, in an order that the matrices' sizes fix.
#include "cuda/backward.h"
#include "cuda/chunk.cuh"
#include "cuda/kernels.h"
#include "cuda/pinned.cuh"

namespace rk::cuda {
namespace {

__global__ void __launch_bounds__(Reduction::kThreads)
    sum_partials(const __grid_constant__ Reduction reduction) {
  const Reduction::Matrix& matrix = reduction.matrices[blockIdx.y];
  const int shift = reduction.column_shift;
  const int lanes = Reduction::kThreads >> shift;
  const int lane = threadIdx.x >> shift;
  const int column = (blockIdx.x << shift) + threadIdx.x - (lane << shift);
  const int rows = column < matrix.columns ? matrix.rows : 0;
  const View& result = matrix.result;
  const auto [head, channel] = matrix.width.divide(column);
  const int64_t offset = (head * result.head) + (channel * result.channel);
  const float* partials = matrix.partials + column;

  wait_with(offset, partials, rows, result.data, static_cast<uint32_t>(result.dtype));
  float total = 0;
#pragma unroll 8
  for (int row = lane; row < rows; row += lanes) total += partials[int64_t{row} * matrix.columns];
  shared_floats()[threadIdx.x] = total;
  __syncthreads();
  if (lane > 0 || column >= matrix.columns) return;
#pragma unroll 16
  for (int other = 1; other < min(lanes, rows); ++other) total += shared_floats()[(other << shift) + threadIdx.x];

  if (result.dtype == DType::kFloat32) {
    static_cast<float*>(result.data)[offset] = total;
  } else if (result.dtype == DType::kBFloat16) {
    static_cast<BFloat*>(result.data)[offset] = __float2bfloat16_rn(total);
  } else {
    static_cast<Half*>(result.data)[offset] = __float2half_rn(total);
  }
}

}  // namespace

const void* reduction_kernel() { return reinterpret_cast<const void*>(sum_partials); }

}  // namespace rk::cuda
