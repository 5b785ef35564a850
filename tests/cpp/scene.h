// Turns a string of bytes into the tensors of one C API call: mostly right, with a few things
// wrong. Each tensor has exactly the memory it describes, so that a sanitizer sees any stray
// access.
#pragma once

#include <ropekit/ropekit.hpp>

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

namespace ropekit::testing {

using Sizes = std::vector<int64_t>;

class Scene {
 public:
  explicit Scene(std::span<const uint8_t> bytes);

  // ---- Valid choices ----
  int64_t between(int64_t low, int64_t high) { return low + (byte() % (high - low + 1)); }
  bool maybe() { return between(0, 1) == 1; }
  template <typename T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }
  DLDataType float_type() { return pick({kFloat32, kFloat16, kBFloat16}); }

  // ---- What was asked for, or now and then something wrong ----
  bool fault();
  int64_t integer(int64_t value);
  int32_t option(int64_t count) { return static_cast<int32_t>(integer(between(0, count - 1))); }
  float real(float value);
  const DLTensor* input(DLDataType dtype, Sizes shape);
  const DLTensor* output(DLDataType dtype, Sizes shape);
  // `input` itself, or a new tensor.
  const DLTensor* output_or(const DLTensor* input, DLDataType dtype, Sizes shape);
  // Element i holds first + i * step, modulo `limit`.
  const DLTensor* indices(Sizes shape, int64_t limit, int64_t first, int64_t step = 1);
  const DLTensor* filled(DLDataType dtype, Sizes shape, int64_t value);
  const DLTensor* scalar(DLDataType dtype, int64_t value) {
    return filled(dtype, Sizes(between(0, 1), 1), value);
  }
  // Never wrong. Null if it is too large.
  const DLTensor* allocate(DLDataType dtype, Sizes shape);

  rk_context context();

  // Remembers every tensor's contents, just before the call.
  void freeze();
  // What the call did that it must not, or "".
  std::string verdict(rk_status status) const;
  bool has_fault() const { return has_fault_; }

 private:
  struct Buffer {
    std::vector<uint8_t> bytes;
    std::vector<uint8_t> before;
    bool writable = false;
  };
  struct Entry {
    DLTensor tensor{};
    Sizes shape;
    Sizes strides;
    Buffer* buffer = nullptr;
    bool addressable = true;
  };

  uint8_t byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }
  int64_t extreme();
  Entry& make(DLDataType dtype, Sizes shape, bool faults);
  Sizes lay_out(const Sizes& shape);
  void back(Entry& entry, bool share);
  const DLTensor* finish(Entry& entry);
  static void store(const Entry& entry, int64_t index, int64_t value);

  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
  int fault_rate_;  // in 256
  bool has_fault_ = false;
  std::deque<Buffer> buffers_;
  std::deque<Entry> entries_;
};

}  // namespace ropekit::testing
