"""Types and shapes after ONNX Runtime's own operators, which its quantisers and optimisers add.

The onnx package does not know them, and ONNX Runtime does not offer its inference.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ropekit.onnx._dims import Dim, Dims, Fact, broadcast, quotient

CONTRIB = "com.microsoft"

# The outputs that are like the first input.
_LIKE_INPUT = {
    **dict.fromkeys(["QuickGelu", "Gelu", "FastGelu", "BiasGelu", "BiasAdd", "BiasSoftmax"], (0,)),
    **dict.fromkeys(["RotaryEmbedding", "MRotaryEmbedding", "GatedRMSNorm", "MoE", "QMoE"], (0,)),
    **dict.fromkeys(["QLinearSigmoid", "QLinearSoftmax", "QLinearLeakyRelu"], (0,)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], (0, 3)),
}


def infer(node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact] | None:
    """A fact for each output, with None for an unknown size. None if the operator has no rule."""
    if node.domain != CONTRIB and (node.domain or node.op_type != "SimplifiedLayerNormalization"):
        return None
    attributes = {name: given.value for name, given in node.attributes.items()}
    try:
        known = _outputs(node.op_type, inputs, attributes)
    except (AttributeError, LookupError, TypeError, ZeroDivisionError):
        known = {}  # an input's rank is unknown, or ONNX Runtime will say what is wrong
    return [known.get(index, Fact()) for index in range(len(node.outputs))]


def _outputs(op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> dict[int, Fact]:
    x = inputs[0]
    dtype, dims = x.dtype, x.dims
    match op_type:
        case _ if op_type in _LIKE_INPUT:
            return dict.fromkeys(_LIKE_INPUT[op_type], Fact(dtype, dims))
        case "SimplifiedLayerNormalization" | "DequantizeLinear":
            dtype = inputs[1].dtype
        case "QuantizeLinear":
            dtype = inputs[2].dtype
        case "QLinearAdd" | "QLinearMul":
            dims = broadcast(dims, inputs[3].dims)
        case "MatMulNBits" | "MatMulBnb4" if attributes.get("transB", 1):
            dims = (*dims[:-1], attributes["N"])
        case "DynamicQuantizeMatMul" | "GemmFastGelu":
            dims = _product(dims, inputs[1].dims)
        case "MatMulIntegerToFloat":
            dtype, dims = inputs[2].dtype, _product(dims, inputs[1].dims)
        case "FusedMatMul" | "TransposeMatMul" | "FusedGemm":
            dims = _product(*(_transposed(inputs[i].dims, "AB"[i], attributes) for i in (0, 1)))
        case "GatherBlockQuantized":
            dtype, dims = inputs[2].dtype, _gathered(x, inputs[1].dims, attributes)
        case "GroupQueryAttention" | "SparseAttention":
            heads = attributes["num_heads"]
            packed = 0 if inputs[1] else 2 * attributes["kv_num_heads"]  # k and v behind q
            dims = (*dims[:2], quotient(dims[2] * heads, heads + packed))
        case "MultiHeadAttention" if len(dims) == len(inputs[2].dims) == 3:
            dims = (*dims[:2], inputs[2].dims[2])
        case "MultiHeadAttention" if len(dims) == 3 and len(inputs[2].dims) == 4:
            dims = (*dims[:2], inputs[2].dims[1] * inputs[2].dims[3])
        case "Attention":
            dims = (*dims[:2], attributes.get("qkv_hidden_sizes", [inputs[1].dims[1] // 3])[-1])
        case _:
            return {}
    return {0: Fact(dtype, dims)}


def _product(a: Dims, b: Dims) -> Dims | None:
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1]) if min(len(a), len(b)) >= 2 else None


def _transposed(dims: Dims, side: str, attributes: dict[str, Any]) -> Dims:
    if attributes.get(f"transBatch{side}"):
        dims = (*dims[1:-1], dims[0], dims[-1])
    return (*dims[:-2], dims[-1], dims[-2]) if attributes.get(f"trans{side}") else dims


def _gathered(table: Any, indices: Dims, attributes: dict[str, Any]) -> Dims:
    dims: list[Dim] = list(table.dims)
    if table.dtype == ir.DataType.UINT8:  # narrower values are packed along the last axis
        dims[-1] *= 8 // attributes.get("bits", 4)
    axis = attributes.get("gather_axis", 0) % len(dims)
    return (*dims[:axis], *indices, *dims[axis + 1 :])
