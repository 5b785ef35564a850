#include "onnxruntime/attributes.h"

namespace rk::ort {

bool Attributes::read_in_inference(const char* name, OrtOpAttrType type, void* data,
                                   size_t& bytes) const {
  const OrtOpAttr* attribute = nullptr;
  OrtOpAttrType actual{};
  if (!succeeded(api_, api_.ShapeInferContext_GetAttribute(shapes_, name, &attribute)))
    return false;
  check(api_, api_.OpAttr_GetType(attribute, &actual));
  if (actual != type) return false;
  // Without room for the value, this fails and reports its size.
  succeeded(api_, api_.ReadOpAttr(attribute, type, data, bytes, &bytes));
  return true;
}

bool Attributes::read(const char* name, int64_t& value) const {
  size_t bytes = sizeof value;
  return info_ != nullptr ? succeeded(api_, api_.KernelInfoGetAttribute_int64(info_, name, &value))
                          : read_in_inference(name, ORT_OP_ATTR_INT, &value, bytes);
}

bool Attributes::read(const char* name, float& value) const {
  size_t bytes = sizeof value;
  return info_ != nullptr ? succeeded(api_, api_.KernelInfoGetAttribute_float(info_, name, &value))
                          : read_in_inference(name, ORT_OP_ATTR_FLOAT, &value, bytes);
}

bool Attributes::read(const char* name, std::vector<int64_t>& value) const {
  size_t size = 0;
  if (info_ == nullptr) {
    if (!read_in_inference(name, ORT_OP_ATTR_INTS, nullptr, size)) return false;
    value.resize(size / sizeof(int64_t));
    return read_in_inference(name, ORT_OP_ATTR_INTS, value.data(), size);
  }
  const auto get = api_.KernelInfoGetAttributeArray_int64;
  if (!succeeded(api_, get(info_, name, nullptr, &size)) || size == 0) return false;
  value.resize(size);
  check(api_, get(info_, name, value.data(), &size));
  return true;
}

bool Attributes::read(const char* name, std::string& value) const {
  size_t size = 0;
  if (info_ == nullptr) {
    if (!read_in_inference(name, ORT_OP_ATTR_STRING, nullptr, size)) return false;
    value.resize(size);
    return read_in_inference(name, ORT_OP_ATTR_STRING, value.data(), size);
  }
  if (!succeeded(api_, api_.KernelInfoGetAttribute_string(info_, name, nullptr, &size)))
    return false;
  value.resize(size);
  check(api_, api_.KernelInfoGetAttribute_string(info_, name, value.data(), &size));
  value.pop_back();  // the terminator
  return true;
}

std::optional<rk_attribute> Attributes::find(const char* name,
                                             std::deque<std::vector<int64_t>>& storage) const {
  if (int64_t i = 0; read(name, i)) return {{.name = name, .type = RK_ATTRIBUTE_INT, .i = i}};
  if (float f = 0; read(name, f)) return {{.name = name, .type = RK_ATTRIBUTE_FLOAT, .f = f}};
  if (std::vector<int64_t> list; read(name, list)) {
    const auto& kept = storage.emplace_back(std::move(list));
    return {{.name = name,
             .type = RK_ATTRIBUTE_INTS,
             .count = static_cast<int32_t>(kept.size()),
             .ints = kept.data()}};
  }
  std::string text;
  require(!read(name, text), "attribute ", name, " must be numeric, got '", text, "'");
  return std::nullopt;
}

void Attributes::require_absent(const char* name, const char* expected) const {
  std::deque<std::vector<int64_t>> storage;
  require(!find(name, storage), "attribute ", name, " must be ", expected, ", got another type");
}

int64_t Attributes::integer(const char* name, int64_t absent) const {
  if (int64_t value = 0; read(name, value)) return value;
  require_absent(name, "an integer");
  return absent;
}

bool Attributes::flag(const char* name) const {
  const int64_t value = integer(name, 0);
  require(value == 0 || value == 1, "attribute ", name, " must be 0 or 1, got ", value);
  return value == 1;
}

float Attributes::real(const char* name, float absent) const {
  if (float value = 0; read(name, value)) return value;
  require_absent(name, "a float");
  return absent;
}

std::string Attributes::text(const char* name, const char* absent) const {
  if (std::string value; read(name, value)) return value;
  require_absent(name, "a string");
  return absent;
}

}  // namespace rk::ort
