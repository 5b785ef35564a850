#include "onnxruntime/api.h"

#include <utility>

namespace rk::ort {
namespace {

constexpr std::pair<ElementType, DLDataType> kTypes[] = {
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, {kDLFloat, 32, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, {kDLFloat, 16, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, {kDLBfloat, 16, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, {kDLInt, 64, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, {kDLInt, 32, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, {kDLInt, 16, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, {kDLBool, 8, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, {kDLFloat, 64, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN, {kDLFloat8_e4m3fn, 8, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ, {kDLFloat8_e4m3fnuz, 8, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2, {kDLFloat8_e5m2, 8, 1}},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ, {kDLFloat8_e5m2fnuz, 8, 1}},
};

}  // namespace

DLDataType to_dlpack(ElementType type) {
  for (const auto& [onnx, dlpack] : kTypes) {
    if (onnx == type) return dlpack;
  }
  fail(RK_INVALID_TYPE, "no ropekit operator takes tensors of ONNX element type ", type);
}

ElementType to_onnx(DLDataType type) {
  for (const auto& [onnx, dlpack] : kTypes) {
    if (dlpack.code == type.code && dlpack.bits == type.bits) return onnx;
  }
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

}  // namespace rk::ort
