#pragma once

#include <ropekit/ops.h>

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "onnxruntime/api.h"

namespace rk::ort {

// A node's attributes, as kernel creation or shape inference offers them.
class Attributes {
 public:
  Attributes(const OrtApi& api, const OrtKernelInfo* info) : api_(api), info_(info) {}
  Attributes(const OrtApi& api, const OrtShapeInferContext* shapes) : api_(api), shapes_(shapes) {}

  // Whichever numeric type the node gave it. A list of integers is kept in `storage`.
  std::optional<rk_attribute> find(const char* name,
                                   std::deque<std::vector<int64_t>>& storage) const;

  int64_t integer(const char* name, int64_t absent) const;
  bool flag(const char* name) const;
  float real(const char* name, float absent) const;
  std::string text(const char* name, const char* absent) const;

 private:
  // Each reads nothing if the attribute is absent or has another type.
  bool read(const char* name, int64_t& value) const;
  bool read(const char* name, float& value) const;
  bool read(const char* name, std::vector<int64_t>& value) const;
  bool read(const char* name, std::string& value) const;
  bool read_in_inference(const char* name, OrtOpAttrType type, void* data, size_t& bytes) const;
  void require_absent(const char* name, const char* expected) const;

  const OrtApi& api_;
  const OrtKernelInfo* info_ = nullptr;
  const OrtShapeInferContext* shapes_ = nullptr;
};

}  // namespace rk::ort
