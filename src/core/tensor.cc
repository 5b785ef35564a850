#include "core/tensor.h"

#include <algorithm>
#include <functional>
#include <ostream>

#include "core/error.h"

namespace rk {
namespace {

// Beyond any address space, and small enough that sums of byte offsets cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 52;

DLDevice normalised(const char* name, DLDevice device) {
  // Read as an integer: a caller's value need not be one of the enumerators.
  const auto type = *reinterpret_cast<const int32_t*>(&device.device_type);
  if (type == kDLCPU || type == kDLCUDAHost) return {kDLCPU, 0};
  require(type == kDLCUDA || type == kDLCUDAManaged, name,
          " must be on the CPU or a CUDA device, got DLPack device type ", type);
  require(device.device_id >= 0, name, " has a negative device index, ", device.device_id);
  return {kDLCUDA, device.device_id};
}

}  // namespace

// With a predicate of its own, since the call of memcmp would outlast the comparison.
bool operator==(Shape a, Shape b) { return std::ranges::equal(a.sizes, b.sizes, std::equal_to()); }

std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '[';
  for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i > 0 ? ", " : "") << shape.sizes[i];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, DLDevice device) {
  return device.device_type == kDLCPU ? out << "cpu" : out << "cuda:" << device.device_id;
}

Tensor::Tensor(const char* name, const DLTensor* tensor) : name_(name), tensor_(tensor) {
  require(tensor != nullptr, name, " is required");
  require(rank() >= 0 && rank() <= kMaxRank, name, " must have at most ", kMaxRank, " axes, got ",
          rank());
  require(rank() == 0 || tensor->shape != nullptr, name, " has no shape");
  device_ = normalised(name, tensor->device);
  dtype_ = to_dtype(tensor->dtype);

  // Axes of size 0 are left out of the product, so that an empty tensor's other sizes are bounded.
  bool empty = false;
  int64_t count = 1;
  for (const int64_t extent : shape().sizes) {
    if (extent <= 0) [[unlikely]] {
      require(extent == 0, name, " has a negative size in its shape ", shape());
      empty = true;
    } else if (__builtin_mul_overflow(count, extent, &count)) {
      count = INT64_MAX;
    }
  }
  require(count <= kMaxElements, name, " has more than 2^52 elements: its shape is ", shape());
  count_ = empty ? 0 : count;
  if (empty) return;

  for (int axis = 0; tensor->strides != nullptr && axis < rank(); ++axis) {
    int64_t reach = 0;
    require(!__builtin_mul_overflow(stride(axis), size(axis) - 1, &reach) &&
                reach >= -kMaxElements && reach <= kMaxElements,
            name, " spans more than 2^52 elements: axis ", axis, " has stride ", stride(axis));
  }
  require(tensor->data != nullptr, name, " has no data");
  require(tensor->byte_offset <= kMaxElements, name, " has a byte offset above 2^52");
  require((reinterpret_cast<uintptr_t>(data()) & (size_of(dtype_) - 1)) == 0, name,
          " must be aligned to its element size, ", size_of(dtype_), " bytes");
}

const Tensor& Tensor::require_compute_type() const {
  if (!is_compute_type(dtype_)) {
    fail(RK_INVALID_TYPE, name_, " must be float32, float16 or bfloat16, got ", tensor_->dtype);
  }
  return *this;
}

const Tensor& Tensor::require_index_type() const {
  if (dtype_ != DType::kInt32 && dtype_ != DType::kInt64) {
    fail(RK_INVALID_TYPE, name_, " must be int32 or int64, got ", tensor_->dtype);
  }
  return *this;
}

const Tensor& Tensor::require_contiguous() const {
  for (int axis = 0; axis < rank() && count_ > 0; ++axis) {
    require(size(axis) == 1 || stride(axis) == dense_stride(axis), name_,
            " must be contiguous, got a stride of ", stride(axis), " on axis ", axis);
  }
  return *this;
}

const Tensor& Tensor::require_dtype(DType expected) const {
  if (dtype_ != expected) {
    fail(RK_INVALID_TYPE, name_, " must be ", expected, ", got ", tensor_->dtype);
  }
  return *this;
}

const Tensor& Tensor::require_device_of(const Tensor& other) const {
  require(device_.device_type == other.device_.device_type &&
              device_.device_id == other.device_.device_id,
          name_, " must be on ", other.name_, "'s device, ", other.device_, ", got ", device_);
  return *this;
}

const Tensor& Tensor::require_shape_of(const Tensor& other) const {
  require(shape() == other.shape(), name_, " must have ", other.name_, "'s shape, ", other.shape(),
          ", got ", shape());
  return *this;
}

const Tensor& Tensor::require_like(const Tensor& other) const {
  return require_dtype(other.dtype_).require_device_of(other).require_shape_of(other);
}

int32_t narrow_extent(int64_t extent, const char* what) {
  require(extent <= INT32_MAX, what, " must be below 2^31, got ", extent);
  return static_cast<int32_t>(extent);
}

}  // namespace rk
