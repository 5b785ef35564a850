#include "onnxruntime/past.h"

#include <cstring>

#include "onnxruntime/view.h"

namespace rk::ort {
namespace {

constexpr int64_t kSerialBytes = int64_t{128} * 1024;

int64_t heads(const DLTensor& t) { return t.shape[0] * t.shape[1]; }
int64_t head_bytes(const DLTensor& t) { return t.shape[2] * t.shape[3] * t.dtype.bits / 8; }
int64_t bytes(const DLTensor& t) { return heads(t) * head_bytes(t); }
uintptr_t address(const DLTensor& t) { return reinterpret_cast<uintptr_t>(t.data); }
bool is_empty(const Growth& growth) { return growth.past == nullptr || bytes(*growth.past) == 0; }

// memcpy need not read the lines that it overwrites, which makes it a tenth faster than a pass.
void copy_on_cpu(Growth growth, const rk_context& context) {
  if (is_empty(growth)) return;
  const auto copy_head = [](void* closure, int64_t head) {
    const auto [past, present] = *static_cast<const Growth*>(closure);
    std::memcpy(static_cast<char*>(present->data) + (head * head_bytes(*present)),
                static_cast<const char*>(past->data) + (head * head_bytes(*past)),
                head_bytes(*past));
  };
  const int64_t count = heads(*growth.past);
  if (bytes(*growth.past) > kSerialBytes) {
    context.parallel_for(context.pool, count, copy_head, &growth);
  } else {
    for (int64_t head = 0; head < count; ++head) copy_head(&growth, head);
  }
}

// Each head is a batch row, so that the pass walks memory in order.
rk_operand operand_of(const Growth& growth, View (&views)[2]) {
  const int64_t width = growth.past->shape[3];
  const auto shape = {heads(*growth.past), growth.past->shape[2], int64_t{1}, width};
  const auto view = [&](View& target, const DLTensor& tensor) {
    return target.set(tensor, shape, {tensor.shape[2] * width, width, width, 1});
  };
  return {view(views[0], *growth.past), view(views[1], *growth.present)};
}

void copy_on_gpu(const Growth& first, const Growth& second, const rk_context& context) {
  if (is_empty(first)) return;
  View views[2][2];
  rk_rope_args args{.q = operand_of(first, views[0]), .rotation = {.pairing = RK_PAIRING_NONE}};
  if (!is_empty(second)) args.k = operand_of(second, views[1]);
  check(rk_rope(&args, &context));
}

}  // namespace

Growth checked_growth(const char* name, const DLTensor& past, const DLTensor& present) {
  const Shape s = shape_of(past);
  const Shape p = shape_of(present);
  require(s.size() == 4 && s[0] == p[0] && s[1] == p[1] && s[3] == p[3], "the past of ", name,
          " must be [", p[0], ", ", p[1], ", any, ", p[3], "], got ", Sizes{s});
  require(to_onnx(past.dtype) == to_onnx(present.dtype), "the past of ", name,
          " must have q's element type, got another");
  require(bytes(past) == 0 || address(past) + bytes(past) <= address(present) ||
              address(present) + bytes(present) <= address(past),
          "the past of ", name, " must not share memory with its present, but they overlap");
  return {&past, &present};
}

Growth checked_static(const char* name, const DLTensor& past, const DLTensor& present,
                      std::array<int64_t, 3> sizes) {
  const Shape s = shape_of(past);
  require(s.size() == 4 && sizes == std::array{s[0], s[1], s[3]}, "the past of ", name,
          " must be [", sizes[0], ", ", sizes[1], ", any, ", sizes[2], "], got ", Sizes{s});
  const bool in_place = past.data == present.data && to_onnx(past.dtype) == to_onnx(present.dtype);
  return in_place ? Growth{} : checked_growth(name, past, present);
}

void copy_past(const Growth& keys, const Growth& values, const Run& run) {
  const rk_context& context = *run.context();
  if (!run.on_gpu()) {
    copy_on_cpu(keys, context);
    copy_on_cpu(values, context);
  } else if (!is_empty(keys) && !is_empty(values) &&
             std::ranges::equal(shape_of(*keys.past), shape_of(*values.past))) {
    copy_on_gpu(keys, values, context);
  } else {
    copy_on_gpu(keys, {}, context);
    copy_on_gpu(values, {}, context);
  }
}

}  // namespace rk::ort
