#include "scene.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace ropekit::testing {
namespace {

constexpr double kMaxBytes = 1 << 21;
constexpr double kAddressSpace = 0x1p65;

int64_t item_size(DLDataType dtype) { return std::max(dtype.bits / 8 * dtype.lanes, 1); }

double element_count(const Sizes& shape) {
  double count = 1;
  for (const int64_t size : shape) count *= static_cast<double>(std::max<int64_t>(size, 0));
  return count;
}

void run_backwards(void*, int64_t count, void (*task)(void*, int64_t), void* closure) {
  while (count-- > 0) task(closure, count);
}

}  // namespace

Scene::Scene(std::span<const uint8_t> bytes) : bytes_(bytes), fault_rate_(pick({0, 2, 4, 12})) {}

bool Scene::fault() {
  const bool result = byte() > 255 - fault_rate_;
  has_fault_ = has_fault_ || result;
  return result;
}

int64_t Scene::extreme() {
  using Wide = std::numeric_limits<int64_t>;
  using Narrow = std::numeric_limits<int32_t>;
  return pick<int64_t>({0, 1, -1, -2, 3, 255, 1025, Narrow::max(), Narrow::min(), int64_t{1} << 31,
                        int64_t{1} << 32, (int64_t{1} << 32) + 2, int64_t{1} << 62, Wide::max(),
                        Wide::max() - 1, Wide::min()});
}

int64_t Scene::integer(int64_t value) {
  if (!fault()) return value;
  return maybe() ? extreme() : value + pick({-2, -1, 1, 2});
}

float Scene::real(float value) {
  return fault() ? pick({0.0F, -1.0F, NAN, INFINITY, -INFINITY, 1e-45F, 3e38F}) : value;
}

// Dense or padded, with the axes in order or with two of them swapped.
Sizes Scene::lay_out(const Sizes& shape) {
  const auto rank = std::ssize(shape);
  Sizes order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  const int64_t style = between(0, 7);
  if (style >= 6 && rank > 1) std::swap(order[between(0, rank - 1)], order[between(0, rank - 1)]);
  Sizes strides(rank);
  uint64_t stride = 1;
  for (const int64_t axis : order) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(std::max<int64_t>(shape[axis], 1));
    if (style == 5 || style == 6) stride += between(0, 8);
  }
  if (style == 4 && rank > 0 && element_count(shape) < kMaxBytes) {
    int64_t& reversed = strides[between(0, rank - 1)];
    reversed = static_cast<int64_t>(-static_cast<uint64_t>(reversed));
  }
  return strides;
}

// A library cannot tell that a pointer has less memory behind it than its shape says, unless that
// is more than any address space. So tensors between the two sizes become broadcasts.
void Scene::back(Entry& entry, bool share) {
  const auto item = static_cast<double>(item_size(entry.tensor.dtype));
  double below = 0;
  double bytes = element_count(entry.shape) == 0 ? 0 : item;
  for (size_t axis = 0; bytes > 0 && axis < entry.shape.size(); ++axis) {
    const double reach = static_cast<double>(entry.shape[axis] - 1) *
                         static_cast<double>(entry.strides[axis]) * item;
    bytes += std::abs(reach);
    below -= std::min(reach, 0.0);
  }
  if (bytes > kMaxBytes) {
    if (bytes < kAddressSpace) std::ranges::fill(entry.strides, 0);
    entry.addressable = bytes < kAddressSpace;
    bytes = item;
    below = 0;
  }

  auto start = static_cast<size_t>(below);
  const auto size = static_cast<size_t>(bytes);
  Buffer* other =
      share && !buffers_.empty() ? &buffers_[between(0, std::ssize(buffers_) - 1)] : nullptr;
  if (other != nullptr && other->bytes.size() >= size) {
    entry.buffer = other;
    start += std::min<size_t>(between(0, 16), other->bytes.size() - size);
  } else {
    entry.buffer = &buffers_.emplace_back(Buffer{std::vector<uint8_t>(size)});
    uint32_t state = byte();
    for (uint8_t& value : entry.buffer->bytes) {
      state = (state * 1664525) + 1013904223;
      value = state >> 24;
    }
  }
  entry.tensor.data = entry.buffer->bytes.data();
  entry.tensor.byte_offset = start;
}

Scene::Entry& Scene::make(DLDataType dtype, Sizes shape, bool faults) {
  enum Fault { kNone, kSize, kSizes, kMoreAxes, kFewerAxes, kType, kStride, kShare };
  const auto fault = faults && this->fault() ? static_cast<Fault>(between(kSize, kShare)) : kNone;
  const auto any = [&](Sizes& values) -> int64_t& {
    return values[between(0, std::ssize(values) - 1)];
  };
  if (fault == kMoreAxes) shape.insert(shape.begin(), pick({1, 1, 2, 40}), between(1, 2));
  if (!shape.empty()) {
    if (fault == kSize) any(shape) += pick({-1, 1});
    if (fault == kSizes) any(shape) = extreme();
    if (fault == kSizes && maybe()) any(shape) = extreme();
    if (fault == kFewerAxes) shape.erase(shape.begin());
  }
  if (fault == kType) {
    dtype = {pick<uint8_t>({kDLInt, kDLUInt, kDLFloat, kDLBfloat, kDLBool, kDLFloat8_e4m3fn, 200}),
             pick<uint8_t>({8, 16, 32, 64, 0, 4}), pick<uint16_t>({1, 1, 1, 0, 4})};
  }
  Entry& entry = entries_.emplace_back();
  entry.shape = std::move(shape);
  entry.strides = lay_out(entry.shape);
  if (fault == kStride && !entry.shape.empty()) any(entry.strides) = extreme();
  entry.tensor = {.device = kCpu,
                  .ndim = static_cast<int32_t>(entry.shape.size()),
                  .dtype = dtype,
                  .shape = entry.shape.data(),
                  .strides = entry.strides.data()};
  back(entry, fault == kShare);
  return entry;
}

const DLTensor* Scene::finish(Entry& entry) {
  if (!fault()) return &entry.tensor;
  DLTensor& tensor = entry.tensor;
  switch (between(0, 4)) {
    case 0:
      return nullptr;
    case 1:
      tensor.data = nullptr;
      break;
    case 2:
      tensor.shape = nullptr;
      break;
    case 3:
      tensor.ndim = pick({-1, std::numeric_limits<int32_t>::min()});
      break;
    default:  // Host memory must not reach a real GPU.
      tensor.device = {rk_built_with_cuda() != 0 || maybe() ? kDLMetal : kDLCUDA, 0};
  }
  return &tensor;
}

const DLTensor* Scene::input(DLDataType dtype, Sizes shape) {
  return finish(make(dtype, std::move(shape), true));
}

const DLTensor* Scene::output(DLDataType dtype, Sizes shape) {
  Entry& entry = make(dtype, std::move(shape), true);
  entry.buffer->writable = true;
  return finish(entry);
}

const DLTensor* Scene::output_or(const DLTensor* input, DLDataType dtype, Sizes shape) {
  if (maybe()) return output(dtype, std::move(shape));
  for (const Entry& entry : entries_) {
    if (&entry.tensor == input) entry.buffer->writable = true;
  }
  return input;
}

const DLTensor* Scene::allocate(DLDataType dtype, Sizes shape) {
  if (element_count(shape) > kMaxBytes / 128) return nullptr;
  Entry& entry = entries_.emplace_back();
  entry.shape = std::move(shape);
  const auto size = static_cast<size_t>(element_count(entry.shape)) * item_size(dtype);
  Buffer& buffer =
      buffers_.emplace_back(Buffer{std::vector<uint8_t>(size), std::vector<uint8_t>(size), true});
  entry.tensor = {buffer.bytes.data(), kCpu, static_cast<int32_t>(entry.shape.size()), dtype,
                  entry.shape.data()};
  return &entry.tensor;
}

void Scene::store(const Entry& entry, int64_t index, int64_t value) {
  const DLTensor& tensor = entry.tensor;
  int64_t offset = 0;
  for (size_t axis = entry.shape.size(); axis-- > 0; index /= entry.shape[axis]) {
    offset += index % entry.shape[axis] * entry.strides[axis];
  }
  const int64_t item = item_size(tensor.dtype);
  char* target = static_cast<char*>(tensor.data) + tensor.byte_offset + (offset * item);
  const auto single = static_cast<float>(value);
  const auto twice = static_cast<double>(value);
  const void* source = &value;
  if (tensor.dtype.code == kDLFloat && item == 4) source = &single;
  if (tensor.dtype.code == kDLFloat && item == 8) source = &twice;
  std::memcpy(target, source, std::min<int64_t>(item, 8));
}

const DLTensor* Scene::indices(Sizes shape, int64_t limit, int64_t first, int64_t step) {
  Entry& entry = make(pick({kInt32, kInt64}), std::move(shape), true);
  const auto count =
      entry.addressable ? static_cast<int64_t>(std::min(element_count(entry.shape), 4096.0)) : 0;
  for (int64_t i = 0; i < count; ++i)
    store(entry, i, (first + (i * step)) % std::max<int64_t>(limit, 1));
  if (count > 0 && (fault() || fault())) {
    store(entry, between(0, count - 1), maybe() ? limit : extreme());
  }
  return finish(entry);
}

const DLTensor* Scene::filled(DLDataType dtype, Sizes shape, int64_t value) {
  Entry& entry = make(dtype, std::move(shape), true);
  const double count = entry.addressable ? std::min(element_count(entry.shape), 4096.0) : 0;
  for (int64_t i = 0; i < static_cast<int64_t>(count); ++i) store(entry, i, integer(value));
  return finish(entry);
}

rk_context Scene::context() {
  return {.parallel_for = run_backwards, .threads = static_cast<int32_t>(integer(between(0, 4)))};
}

void Scene::freeze() {
  for (Buffer& buffer : buffers_) buffer.before = buffer.bytes;
}

std::string Scene::verdict(rk_status status) const {
  const std::string message = status == RK_OK ? "" : rk_last_error();
  if (status == RK_INTERNAL_ERROR) return "an internal error: " + message;
  if (status != RK_OK && message.empty()) return "a failure with no message";
  if (status != RK_OK && !has_fault_) return "a valid call was refused: " + message;
  for (const Buffer& buffer : buffers_) {
    if (buffer.bytes == buffer.before) continue;
    if (!buffer.writable) return "an input was changed";
    if (status != RK_OK) return "a refused call wrote something: " + message;
  }
  return "";
}

}  // namespace ropekit::testing
