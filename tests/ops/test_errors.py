"""Every refusal has its message, and a query gives the same one beforehand."""

import re

import numpy as np
import pytest

from ropekit import ops
from ropekit.ops import Spec
from testing.arrays import BF16, FP16, FP32


def f(*shape, dtype=FP16):
    return np.ones(shape, dtype)


def i(*shape):
    return np.zeros(shape, np.int64)


TABLES = {"cos_cache": f(16, 4), "sin_cache": f(16, 4)}
# A valid call of each operator, with its inputs in order.
VALID = {
    "rotary_embedding": {"x": f(2, 5, 3, 8), **TABLES, "position_ids": i(2, 3)},
    "contrib_rotary_embedding": {"x": f(2, 5, 3, 8), "position_ids": i(2, 3), **TABLES},
    "m_rotary_embedding": {
        "x": f(2, 5, 3, 8), "position_ids": i(3, 2, 3), **TABLES, "mrope_section": (2, 1, 1),
    },
    "rms_norm_rotary": {
        "x": f(2, 3, 5, 8), "scale": f(8, dtype=FP32), "position_ids": i(2, 3),
        "cosine": f(16, 4), "sine": f(16, 4), "rotary_embedding_dim": 8,
    },
    "branchwise_rms_norm": {"x": f(2, 3, 8), "scale": f(8)},
    "rms_normalization": {"x": f(2, 3, 8), "scale": f(8)},
    "simplified_layer_normalization": {"x": f(2, 3, 8), "scale": f(8)},
    "skip_simplified_layer_normalization": {
        "x": f(2, 3, 8), "skip": f(2, 3, 8), "gamma": f(8), "bias": f(8),
    },
    "rotary_stride": {
        "x": f(2, 3, 5, 12), "sin": f(16, 8), "cos": f(16, 8), "out": f(2, 3, 5, 12),
        "past_lengths": i(2), "rotary_dim": 8,
    },
    "range": {"start": f(dtype=FP32), "limit": f(dtype=FP32), "delta": f(dtype=FP32)},
    "is_inf": {"x": f(3)},
    "is_nan": {"x": f(3)},
}  # fmt: skip

F64 = np.float64
ERRORS = {
    "rotary_embedding": [
        ({"x": f(3, 8)}, "x must be [batch, heads, tokens, width] or"),
        ({"x": f(2, 3, 40)}, "num_heads is needed for x of rank 3, got shape [2, 3, 40]"),
        ({"x": f(2, 3, 40), "num_heads": 3}, "multiple of num_heads = 3, got 40"),
        ({"x": f(2, 5, 3, 7)}, "the rotated width (the whole head) must be even, got 7"),
        ({"x": f(2, 3, 5, 8)}, "position_ids must be [batch, tokens] = [2, 5], got [2, 3]"),
        ({"x": f(2, 5, 3, 8, dtype=F64)}, "x must be float32, float16 or bfloat16", TypeError),
        ({"interleaved": 2}, "interleaved must be 0 or 1, got 2"),
        ({"num_heads": -1}, "num_heads must not be negative, got -1"),
        ({"rotary_embedding_dim": -2}, "rotary_embedding_dim must not be negative, got -2"),
        ({"rotary_embedding_dim": 3}, "rotary_embedding_dim must be even, got 3"),
        ({"rotary_embedding_dim": 10}, "must be at most the head width 8, got 10"),
        ({"rotary_embedding_dim": 4}, "cos_cache must be [rows, R/2] = [16, 2], got [16, 4]"),
        ({"sin_cache": f(15, 4)}, "sin_cache must have the shape of cos_cache, [16, 4], got [15"),
        ({"cos_cache": f(2, 3, 4)}, "cos_cache must be [rows, R/2], got shape [2, 3, 4]"),
        ({"cos_cache": f(16, 4, dtype=FP32)}, "cos_cache must be float16, got float32", TypeError),
        ({"position_ids": None}, "[batch * tokens, R/2] = [6, 4], got [16, 4]"),
        ({"position_ids": None, "cos_cache": f(1, 3, 4)}, "= [2, 3, 4], got [1, 3, 4]"),
        ({"position_ids": i(1, 3)}, "= [2, 3], got [1, 3]"),
        ({"position_ids": i(3)}, "[batch * tokens] = [6], got [3]"),
        ({"position_ids": i()}, "= [2, 3], got []"),
        ({"position_ids": f(2, 3)}, "position_ids must be int32 or int64, got float16", TypeError),
    ],
    "contrib_rotary_embedding": [
        ({"position_ids": i(1, 1)}, "one base of shape [] or [1], or [batch, tokens] = [2, 3]"),
        ({"position_ids": i(3)}, "= [2, 3], got [3]"),
        ({"position_ids": i(2)}, "= [2, 3], got [2]"),
        ({"position_ids": i(1, 3)}, "= [2, 3], got [1, 3]"),
        ({"rotary_embedding_dim": 8}, "rotary_embedding_dim needs num_heads to be positive"),
        ({"rotary_embedding_dim": 4, "num_heads": 5}, "[rows, R/2] = [16, 2], got [16, 4]"),
        ({"x": f(2, 3, 20)}, "multiple of twice the tables' width = 8, got 20"),
        ({"cos_cache": f(2, 4)}, "each of the 3 tokens unless is_packed_batching is 1, got 2"),
        ({"use_fp32_arithmetic": 2}, "use_fp32_arithmetic must be 0 or 1, got 2"),
    ],
    "m_rotary_embedding": [
        ({"mrope_section": (2, 2)}, "three non-negative integers, got [2, 2]"),
        ({"mrope_section": (5, -1, 0)}, "three non-negative integers, got [5, -1, 0]"),
        ({"mrope_section": (2, 2, 2)}, "mrope_section must sum to R/2 = 4, got [2, 2, 2]"),
        ({"mrope_layout": 2}, "mrope_layout must be 0 or 1, got 2"),
        ({"position_ids": i(2, 3)}, "[3, batch, tokens] = [3, 2, 3], got [2, 3]"),
        ({"x": f(2, 3, 40)}, "num_heads is needed"),
        ({"rotary_embedding_dim": 8}, "needs num_heads"),
        ({"scale": np.inf}, "scale must be finite"),
        (
            {"x": f(2, 5, 3, 1026), "mrope_section": (513, 0, 0)},
            "the rotated width must be at most 1024, got 1026",
            NotImplementedError,
        ),
    ],
    "rms_norm_rotary": [
        ({"epsilon": -1}, "epsilon must not be negative, got -1"),
        ({"epsilon": np.nan}, "epsilon must be finite in float32, got nan"),
        ({"epsilon": 1e39}, "epsilon must be finite in float32"),
        ({"input_start": 1, "input_width": 8}, "within the last axis of x, of size 8"),
        ({"input_start": 2**63 - 1, "input_width": 8}, "within the last axis of x, of size 8"),
        ({"input_start": 1}, "input_start = 1 needs input_width"),
        ({"input_width": -1}, "input_width must not be negative"),
        ({"rotary_embedding_dim": 7}, "rotary_embedding_dim must be even, got 7"),
        ({"rotary_embedding_dim": 0}, "rotary_embedding_dim must be positive, got 0"),
        ({"input_width": 6}, "must be at most the head width 6, got 8"),
        ({"x": f(2, 3, 40)}, "x must be [batch, tokens, heads, stride], got shape [2, 3, 40]"),
        ({"scale": f(5, 8, dtype=FP32)}, "scale must be [width] = [8], got [5, 8]"),
        ({"scale": f(8)}, "scale must be float32, got float16", TypeError),
        ({"cosine": f(16, 8)}, "cosine must be [rows, R/2] = [16, 4], got [16, 8]"),
        ({"sine": f(16, 4, dtype=BF16)}, "sine must be float16, got bfloat16", TypeError),
        ({"position_ids": i(2)}, "one base, or the output's [batch, tokens] = [2, 3], got [2]"),
        ({"flatten_batch": 1}, "= [1, 6], got [2, 3]"),
        ({"flatten_batch": 2}, "flatten_batch must be 0 or 1, got 2"),
        ({"prefill_numerics": -1}, "prefill_numerics must be 0 or 1, got -1"),
        ({"use_fp32_arithmetic": 3}, "use_fp32_arithmetic must be 0 or 1, got 3"),
    ],
    "branchwise_rms_norm": [
        ({"x": f(8)}, "x must be [..., branches, width] when num_branches is 0, got shape [8]"),
        ({"num_branches": -1}, "num_branches must not be negative, got -1"),
        ({"num_branches": 3}, "multiple of num_branches = 3, got 8"),
        ({"scale": f(2, 8)}, "[branches, width] = [3, 8], got [2, 8]"),
        ({"scale": i(8)}, "scale must be float32, float16 or bfloat16, got int64", TypeError),
        ({"input_width": 4}, "needs use_onnx_arithmetic = 1 and num_branches = 0, got 0 and 0"),
        ({"input_width": 4, "use_onnx_arithmetic": 1, "num_branches": 2}, "got 1 and 2"),
        ({"input_start": 4, "use_onnx_arithmetic": 1}, "input_start = 4 needs input_width"),
        ({"input_width": 9, "use_onnx_arithmetic": 1}, "within the last axis of x, of size 8"),
        ({"return_fp32": True}, "the fp32 output needs use_onnx_arithmetic = 1"),
        ({"use_onnx_arithmetic": 2}, "use_onnx_arithmetic must be 0 or 1, got 2"),
        ({"epsilon": -1e-5}, "epsilon must not be negative"),
    ],
    "rms_normalization": [
        ({"axis": 3}, "axis must be in [-3, 3) for x of shape [2, 3, 8], got 3"),
        ({"axis": -4}, "axis must be in [-3, 3)"),
        ({"scale": f(3)}, "scale must broadcast to the shape of x, [2, 3, 8], got [3]"),
        ({"scale": f(1, 2, 3, 8)}, "scale must broadcast"),
        ({"stash_type": 7}, "stash_type must be 0 or the ONNX code of a float type"),
        ({"x": f(2, 8, dtype=F64)}, "float32, float16 or bfloat16, got float64", TypeError),
        ({"epsilon": np.inf}, "epsilon must be finite"),
    ],
    "simplified_layer_normalization": [
        ({"x": f(2, 0), "scale": f(), "return_inv_std_var": True}, "extent that is not empty"),
    ],
    "skip_simplified_layer_normalization": [
        ({"x": f(1, 2, 3, 8)}, "x must be [batch, tokens, width] or [tokens, width]"),
        ({"skip": f(8)}, "skip must have the shape of x, [2, 3, 8], or be"),
        ({"skip": f(2, 1, 8)}, "got [2, 1, 8]"),
        ({"gamma": f(1, 8)}, "gamma must be [width] = [8], got [1, 8]"),
        ({"bias": f(7)}, "bias must be [width] = [8], got [7]"),
        ({"gamma": f(8, dtype=FP32)}, "gamma must be float16, got float32", TypeError),
    ],
    "rotary_stride": [
        ({"x": f(2, 3, 5, 12, dtype=FP32)}, "float16 or bfloat16, got float32", TypeError),
        ({"x": f(3, 5, 12)}, "x must be [batch, tokens, heads, stride]"),
        ({"out": f(2, 3, 5, 8)}, "out must have the shape of x, [2, 3, 5, 12], got [2, 3, 5, 8]"),
        ({"rotary_dim": 0}, "rotary_dim must be positive, got 0"),
        ({"rotary_dim": 5}, "rotary_dim must be even, got 5"),
        ({"rotary_dim": 14}, "rotary_dim must be at most the head width 12, got 14"),
        ({"cos": f(16, 4)}, "cos must be [rows, rotary_dim] = [16, 8], got [16, 4]"),
        ({"past_lengths": i(3)}, "past_lengths must be [batch] = [2], got [3]"),
    ],
    "range": [
        ({"delta": np.float32(0)}, "delta must not be zero"),
        ({"start": i(), "limit": i(), "delta": i()}, "delta must not be zero"),
        ({"limit": np.float32("nan")}, "(limit - start) / delta must be finite, got (nan - 1) / 1"),
        ({"limit": np.float32("inf")}, "must be finite"),
        ({"limit": np.float32(1e30)}, "the count must be at most 8589934592, got 1e+30"),
        ({"start": i(), "limit": i() + 2**62, "delta": i() + 1}, "at most 8589934592, got 4611"),
        ({"limit": f(2, dtype=FP32)}, "limit must be one value, got shape [2]"),
        (
            {"start": np.float32(-3e38), "limit": np.float32(3e38), "delta": np.float32(1e38)},
            "finite",
        ),
        ({"delta": i()}, "delta must be float32, got int64", TypeError),
        ({"start": f(dtype=np.int8)}, "int16, int32 or int64, got", TypeError),
        ({"start": f(), "stash_type": 11}, "stash_type must be 1", NotImplementedError),
    ],
    "is_inf": [
        ({"detect_positive": 2}, "detect_positive must be 0 or 1, got 2"),
        ({"detect_negative": -1}, "detect_negative must be 0 or 1, got -1"),
    ],
    "is_nan": [({"x": i(3)}, "ONNX's float8 types, got int64", TypeError)],
}


def ask(name, arguments, describe=lambda array: array, device="cpu"):
    inputs = [key for key in ops.schemas()[name].inputs if key in VALID[name]]
    outputs = (0, 1) if any(key.startswith("return_") for key in arguments) else (0,)
    attributes = {k: v for k, v in arguments.items() if k not in inputs and "return_" not in k}
    described = [describe(arguments[key]) for key in inputs]
    return ops.query(name, *described, device=device, outputs=outputs, **attributes)


@pytest.mark.parametrize(
    ("name", "changes", "message", "kind"),
    [(name, *(*case, ValueError)[:3]) for name, cases in ERRORS.items() for case in cases],
)
def test_refusal(name, changes, message, kind):
    arguments = VALID[name] | changes
    with pytest.raises(kind, match=f"^{name}: .*{re.escape(message)}") as raised:
        getattr(ops, name)(**arguments)
    answer = ask(name, arguments)
    assert (answer.supported, answer.capturable) == (False, False)
    assert answer.reason == answer.capture_reason == str(raised.value)


def test_every_operator_is_covered():
    assert set(VALID) == set(ERRORS) == set(ops.schemas())


@pytest.mark.parametrize("name", VALID)
def test_defaults_are_the_schema_s(name):
    defaults = getattr(ops, name).__kwdefaults__ or {}
    for key, value in ops.schemas()[name].attributes.items():
        assert key in VALID[name] or defaults[key] == value


@pytest.mark.parametrize("name", VALID)
def test_what_is_not_known_is_not_held_against_a_call(device, name):
    for describe in (lambda a: Spec(a.dtype), lambda a: Spec(a.dtype, [None] * a.ndim)):
        answer = ask(name, VALID[name], describe, device)
        assert (answer.supported, answer.reason) == (True, "")
        assert answer.capturable == (device == "cuda" and name != "range")
        assert answer.capturable == (answer.capture_reason == "")


def test_output_shapes_follow_from_what_is_known():
    inputs = [Spec("bfloat16", ["batch", 1, 8, 512]), Spec("float32", [256]), Spec("int64")]
    inputs += [Spec("bfloat16", [None, 32])] * 2
    options = {"rotary_embedding_dim": 64, "input_width": 256}
    answer = ops.query("rms_norm_rotary", *inputs, outputs=(0, 1), **options)
    assert answer.outputs == (Spec("bfloat16", (None, 1, 2048)), Spec("float32", (None, 1, 8, 256)))
    assert ops.query("is_nan", Spec("float64")).outputs == (Spec("bool"),)
    assert ops.query("range", *[Spec("int32", [])] * 3).outputs == (Spec("int32", (None,)),)


def test_host_inputs_can_be_captured_only_as_constants(cuda):
    assert ops.query("range", *np.int32([0, 9, 1]), device=cuda).capturable
    assert "constants" in ops.query("range", *[Spec("int32")] * 3, device=cuda).capture_reason
    inputs = ("branchwise_rms_norm", f(2, 8), None)
    assert ops.query(*inputs, np.int32(1), device=cuda).capturable
    assert "read on the host" in ops.query(*inputs, Spec("int32"), device=cuda).capture_reason


def test_malformed_questions():
    assert "x is required" in ops.query("is_nan").reason
    assert "unknown attribute axis" in ops.query("is_inf", f(3), axis=1).reason
    assert "there is no output 2" in ops.query("is_nan", f(3), outputs=[2]).reason
    assert "rotary_dim is required" in ops.query("rotary_stride", f(), f(), f()).reason
    assert "0 or 1, got 2" in ops.query("branchwise_rms_norm", f(2, 8), None, np.int32(2)).reason
    with pytest.raises(ValueError, match="name must be one of rotary_embedding"):
        ops.query("softmax")


def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match=r"x must be a NumPy array.*got list"):
        ops.is_nan([1.0])
    with pytest.raises(TypeError, match="detect_positive must be an integer, got float"):
        ops.is_inf(f(3), detect_positive=0.5)
    with pytest.raises(ValueError, match="bad_position must be 'error' or 'keep', got 'skip'"):
        ops.rotary_embedding(**VALID["rotary_embedding"], bad_position="skip")


def test_rotary_stride_refuses_an_out_that_it_cannot_write():
    def call(**changes):
        ops.rotary_stride(**VALID["rotary_stride"] | changes)

    buffer = f(2, 3, 5, 14)
    with pytest.raises(ValueError, match="overlap"):
        call(x=buffer[..., :12], out=buffer[..., 2:])
    with pytest.raises(ValueError, match="out must be writable"):
        call(out=np.broadcast_to(f(12), (2, 3, 5, 12)))
    with pytest.raises(TypeError, match="out must be an array"):
        call(out=None)
    assert (buffer == 1).all()
