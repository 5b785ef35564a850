"""When ropekit should take what it can run. benchmarks/onnx_operators.py measures the choices."""

import onnx_ir as ir

from ropekit.onnx._graph import readers

ATTENTION_ABSORBS = (
    "on CUDA, ONNX Runtime folds it into GroupQueryAttention; optimize for the CPU alone to take it"
)
NOT_FASTER = "ONNX Runtime's own kernel is as fast; claim='all' takes it"

# Single nodes that ropekit runs faster than ONNX Runtime does, on each device.
_ROTARY_AND_NORMS = {
    "rotary_embedding",
    "contrib_rotary_embedding",
    "rms_normalization",
    "simplified_layer_normalization",
    "skip_simplified_layer_normalization",
}
_FASTER = {"cpu": _ROTARY_AND_NORMS, "cuda": _ROTARY_AND_NORMS}


def is_faster(name: str, device: str | None) -> bool:
    return all(name in names for kind, names in _FASTER.items() if device in (kind, None))


def attention_absorbs(value: ir.Value, device: str | None) -> bool:
    """Whether a norm alone, or a rotation alone, that ends in `value` is ONNX Runtime's to fuse."""
    return device != "cpu" and any(n.op_type == "GroupQueryAttention" for n in readers(value))
