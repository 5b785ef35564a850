"""When ropekit should take what it can run. benchmarks/onnx/operators.py measures the choices."""

import math

import onnx_ir as ir

from ropekit.onnx._dims import Fact
from ropekit.onnx._graph import readers

ATTENTION_ABSORBS = (
    "on CUDA, ONNX Runtime folds it into GroupQueryAttention; optimize for the CPU alone to take it"
)
NOT_FASTER = "at small sizes ONNX Runtime's own kernel is as fast; claim='all' takes it"

_NORMS = ("rms_normalization", "simplified_layer_normalization")
_SKIP_NORM = "skip_simplified_layer_normalization"


def is_faster(name: str, x: Fact, device: str | None) -> bool:
    """Whether a single node wins, if its input has dynamic sizes then from two tokens on."""
    fixed = [size for size in x.dims or () if isinstance(size, int)]
    values = math.prod(fixed) * (1 if len(fixed) == len(x.dims or ()) else 2)
    # On CUDA they all win. Range is left since models use it for short runs of indices.
    return name != "range" and (device == "cuda" or values >= _cpu_threshold(name, x.dtype))


def _cpu_threshold(name: str, dtype: ir.DataType | None) -> int:
    """The values that repay a call, which costs half a microsecond more than a built-in one."""
    if name == _SKIP_NORM or (name in _NORMS and dtype == ir.DataType.FLOAT16):
        return 1024
    return 1 << 20


def attention_absorbs(value: ir.Value, device: str | None) -> bool:
    """Whether a norm alone, or a rotation alone, that ends in `value` is ONNX Runtime's to fuse."""
    return device != "cpu" and any(n.op_type == "GroupQueryAttention" for n in readers(value))
