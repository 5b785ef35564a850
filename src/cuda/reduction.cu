// Sums the rows of partial weight gradients, in an order that their number alone fixes.
#include "cuda/chunk.cuh"
#include "cuda/kernels.h"

namespace rk::cuda {
namespace {

constexpr int kLanes = Reduction::kThreads / Reduction::kColumns;

__global__ void __launch_bounds__(Reduction::kThreads)
    sum_partials(const __grid_constant__ Reduction reduction) {
  const Reduction::Matrix& matrix = reduction.matrices[blockIdx.y];
  const int column = (blockIdx.x * Reduction::kColumns) + (threadIdx.x % Reduction::kColumns);
  const int rows = column < matrix.columns ? matrix.rows : 0;

  wait_for_previous_kernel();
  float total = 0;
#pragma unroll 8
  for (int row = threadIdx.x / Reduction::kColumns; row < rows; row += kLanes) {
    total += matrix.partials[(int64_t{row} * matrix.columns) + column];
  }
  shared_floats()[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= Reduction::kColumns || column >= matrix.columns) return;
  for (int lane = 1; lane < kLanes; ++lane) {
    total += shared_floats()[(lane * Reduction::kColumns) + threadIdx.x];
  }

  const View& result = matrix.result;
  const int64_t offset =
      (column / matrix.width * result.head) + (column % matrix.width * result.channel);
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
