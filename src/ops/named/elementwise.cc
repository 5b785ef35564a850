#include "ops/named/elementwise.h"

#include <array>
#include <cstring>

#include "core/strides.h"

namespace rk::ops {
namespace {

Elements elements_of(const Tensor& tensor) {
  std::array<Axis, RK_OP_MAX_RANK> axes;
  for (int i = 0; i < tensor.rank(); ++i) axes[i] = {tensor.size(-1 - i), {tensor.stride(-1 - i)}};
  return rk::elements_of(tensor.data(), tensor.dtype(), std::span(axes).first(tensor.rank()));
}

void* dense_data(const Tensor& out) { return out.require_contiguous().data(); }

}  // namespace

void test_bits(const Tensor& in, BitTest<uint64_t> test, const Tensor& out, const Call& call) {
  if (out.count() == 0) return;
  call.require_apart(out);
  const Device device = call.device();
  device.backend.test_bits(elements_of(in), test, static_cast<uint8_t*>(dense_data(out)),
                           device.index, device.context);
}

void copy(const Tensor& in, const Tensor& out, const Call& call) {
  if (out.count() == 0) return;
  call.require_apart(out);
  const Device device = call.device();
  device.backend.copy(elements_of(in), dense_data(out), device.index, device.context);
}

void fill(const Progression& progression, const Tensor& out, const Call& call) {
  if (out.count() == 0) return;
  const Device device = call.device();
  device.backend.fill(progression, dense_data(out), device.index, device.context);
}

void read_scalar(const Input& input, void* value, const Call& call) {
  const auto bytes = static_cast<size_t>(size_of(input->dtype()));
  if (const void* host = input.host_value()) {
    std::memcpy(value, host, bytes);
    return;
  }
  const Device device = call.device();
  if (device.backend.is_capturing(device.index, device.context)) {
    fail(RK_UNSUPPORTED, "the output's shape depends on ", input->name(),
         ", which is on the GPU and cannot be read during CUDA graph capture; compute the range "
         "before capturing");
  }
  device.backend.read_back(value, input->data(), bytes, device.index, device.context);
}

}  // namespace rk::ops
