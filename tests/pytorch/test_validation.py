"""Calls that go through autograd or the dispatcher are checked as direct ones are."""

import contextlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import ropekit as rk
from testing.arrays import BF16
from tests.pytorch.cases import gradients, make_table, random

EXACT = {"rtol": 0, "atol": 0}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def every_call(t):
    table, norm = rk.Table(t["cos"], t["sin"]), rk.Norm(t["weight"])
    cache = rk.Cache(t["k_cache"], t["v_cache"], t["slots"])
    rotated, stride = (
        ["q", "k", "weight", "cos", "ids"],
        [t["batch"], t["wide"], t["wide"], t["other"]],
    )
    for inplace in False, True:
        yield rotated, lambda i=inplace: rk.rope(t["q"], t["k"], table, t["ids"], norm, inplace=i)
        yield (
            [*rotated, "v", "k_cache", "slots"],
            lambda i=inplace: rk.rope_append(
                t["q"], t["k"], t["v"], table, t["ids"], cache, norm, inplace=i
            ),
        )
        yield (
            ["q", "k", "weight"],
            lambda i=inplace: rk.rms_norm(t["q"], t["weight"], residual=t["k"], inplace=i),
        )
        yield (
            ["x", "linear", "weight", "stream"],
            lambda i=inplace: rk.project(
                t["x"], t["linear"], norm, residual=t["stream"], inplace=i
            ),
        )
    yield (
        ["x", "linear", "weight", "cos", "ids", "k_cache", "slots"],
        lambda: rk.project_append(t["x"], [t["linear"]] * 3, table, t["ids"], cache, norm),
    )
    yield ["q", "weight"], lambda: rk.ops.rms_normalization(t["q"], t["weight"])
    yield ["batch", "other", "wide"], lambda: rk.ops.rotary_stride(*stride, 8)


def every_tensor(device):
    shapes = dict.fromkeys("qkv", (3, 2, 8)) | dict.fromkeys(("k_cache", "v_cache"), (1, 4, 2, 8))
    shapes |= {"weight": (8,), "cos": (4, 4), "sin": (4, 4), "wide": (4, 8)}
    shapes |= {"x": (3, 8), "linear": (16, 8), "stream": (3, 16)}
    shapes |= dict.fromkeys(("batch", "other"), (1, 3, 2, 8))
    tensors = {name: random(*shape, device=device).half() for name, shape in shapes.items()}
    return tensors | {name: torch.arange(3, device=device) for name in ("ids", "slots")}


@pytest.mark.parametrize("offset", [0, 64])
def test_a_tensor_whose_storage_was_freed_is_refused(device, offset):
    real = every_tensor(device)
    for name, tensor in real.items():
        freed = tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape)
        freed.untyped_storage().resize_(0)
        for used, call in every_call(real | {name: freed}):
            if name in used:
                with pytest.raises(ValueError, match="has no data"):
                    call()


def test_one_meta_tensor_among_real_ones_is_refused(device):
    real = every_tensor(device)
    for _, call in every_call(real):
        call()
    for name, tensor in real.items():
        for used, call in every_call(real | {name: tensor.to("meta")}):
            if name in used:
                with pytest.raises(ValueError, match=r"must be on the device of .*meta"):
                    call()


@pytest.mark.parametrize("name", ["ids", "starts", "cu_seqlens", "cos", "weight"])
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_numpy_arrays_may_change_before_the_backward_pass(name, wrap):
    table = make_table(4)
    arrays = {"cos": table.cos.numpy(), "sin": table.sin.numpy(), "weight": random(8).numpy()}
    arrays |= {"starts": np.array([40, 9]), "cu_seqlens": np.array([0, 2, 5])}
    arrays["ids"] = np.array([3, 50, 1, 0, 7])

    def function(q, cos, sin, weight, ids, starts, cu_seqlens):
        packed = rk.Positions(starts=starts, cu_seqlens=cu_seqlens)
        q = rk.rope(q, None, rk.Table(cos, sin), ids, rk.Norm(weight))[0]
        return [rk.rms_norm(rk.rope(q, None, rk.Table(cos, sin), packed)[0], weight)]

    q = random(5, 2, 8, grad=True)
    expected = gradients(function(q, **{n: torch.tensor(x) for n, x in arrays.items()}), [q])
    result = wrap(function)(q, **arrays)
    arrays[name][1] += 1
    assert_close(gradients(result, [q]), expected, **EXACT)


@pytest.mark.filterwarnings("error")
def test_any_numpy_array_that_a_direct_call_takes_serves_the_dispatcher_too():
    x, weight = random(3, 1, 8, grad=True), random(8).numpy().astype(BF16)[::-1]
    weight.flags.writeable = False
    assert_close(rk.rms_norm(x, weight), rk.rms_norm(x.detach(), weight), **EXACT)
    normalize = rk.ops.rms_normalization
    assert_close(normalize(x, weight), normalize(x.detach(), weight), **EXACT)

    def append():
        k, v = torch.zeros(2, 1, 3, 1, 8, dtype=torch.float8_e4m3fn)
        cache = rk.Cache(k, v, np.arange(3), k_scale=np.float32(2), v_scale=np.float32(3))
        rk.rope_append(*[x.detach()] * 3, make_table(4), np.arange(3)[::-1], cache)
        return k.float(), v.float()

    expected = append()
    with FlopCounterMode(display=False):
        assert_close(append(), expected, **EXACT)


@pytest.mark.parametrize(
    "change",
    [
        {"pairing": None},
        {"offset": 1.0},
        {"inplace": "no"},
        {"inverse": "no"},
        {"q_norm": rk.Norm(divide="no")},
        {"q_norm": rk.Norm(eps="1")},
        {"positions": [0, 1, 2]},
        {"positions": np.arange(3, dtype=">i8")},
        {"positions": np.array([0, 1, 64])},
        {"positions": rk.Positions(axis_map=3)},
    ],
    ids=str,
)
def test_a_bad_argument_gets_the_same_error_with_gradients(change):
    messages = []
    for grad in False, True:
        arguments = {"table": make_table(4), "positions": torch.arange(3)} | change
        with pytest.raises((TypeError, IndexError)) as error:
            rk.rope(random(3, 2, 8, grad=grad), None, **arguments)
        messages.append(repr(error.value))
    assert messages[0] == messages[1]


def made_under(context, x):
    with context():
        return x[:] if context is torch.no_grad else x.clone()


SECOND_TARGETS = {
    "broadcast": (lambda first: (first[:, :1] * 2).expand_as(first), ValueError),
    "the same": (lambda first: first, ValueError),
    "overlapping": (lambda first: first._base[1:], ValueError),
    "a leaf": (lambda first: first.detach().clone().requires_grad_(), RuntimeError),
    "a leaf's view": (lambda first: first.detach().clone().requires_grad_()[:], RuntimeError),
    "from unbind": (lambda first: torch.stack([first, first]).unbind()[0], RuntimeError),
    "no_grad view": (lambda first: made_under(torch.no_grad, first * 2), RuntimeError),
    "inference": (lambda first: made_under(torch.inference_mode, first), RuntimeError),
}


def rope_in_place(first, second):
    table = make_table(4, first.device)
    rk.rope(first, second, table, torch.arange(3, device=first.device) + 1, inplace=True)


def norm_in_place(first, second):
    rk.rms_norm(first, None, residual=second, inplace=True)


@pytest.mark.parametrize("kind", SECOND_TARGETS)
@pytest.mark.parametrize("function", [rope_in_place, norm_in_place])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_refused_in_place_call_with_gradients_changes_nothing(device, kind, function, mode):
    make, error = SECOND_TARGETS[kind]
    first = (random(4, 2, 8, device=device, grad=True) * 1)[:3]
    second = make(first)
    before = first.detach().clone(), second.detach().clone(), first._version
    with mode(), pytest.raises(error, match=r"overlap|broadcast|cannot be changed"):
        function(first, second)
    assert_close((first.detach(), second.detach(), first._version), before, **EXACT)


@pytest.mark.parametrize("grad", [False, True])
def test_a_negated_view_is_read_rightly_and_never_written(device, grad):
    x = random(3, 8, device=device, grad=grad) * 1
    negated = torch.complex(x, x).conj().imag
    assert_close(rk.rms_norm(x, negated[0]), rk.rms_norm(x, -x[0]), **EXACT)
    before = x.detach().clone()
    with pytest.raises(ValueError, match="residual must be writable, got a negated view"):
        rk.rms_norm(x, None, residual=negated, inplace=True)
    assert_close((x.detach(), negated.detach()), (before, -before), **EXACT)


def test_a_weight_inside_the_tensor_written_is_refused_with_gradients(device):
    x = random(3, 8, device=device, grad=True) * 1
    with pytest.raises(ValueError, match="overlap"):
        rk.rms_norm(x, x[0], inplace=True)


def test_compiled_in_place_calls_with_gradients():
    def function(x, same):
        x = x * 1
        return rk.rms_norm(x, None, residual=x if same else x * 2, inplace=True)

    x = random(3, 8, grad=True)
    actual, expected = (gradients(f(x, False), [x]) for f in (compiled(function), function))
    assert_close(actual, expected)
    with pytest.raises(Exception, match="must not overlap"):
        compiled(function)(x, True)


def traced_by(how, function, x):
    if how in ("export", "strict export"):
        module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
        return torch.export.export(module, (x,), strict=how != "export").module()
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=how == "dynamic")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["static", "dynamic", "export", "strict export"])
@pytest.mark.parametrize("name", ["rope", "residual", "weight"])
def test_traced_in_place_calls_with_gradients_refuse_views_that_overlap(name, how):
    table, ids = make_table(4), torch.arange(3)

    def with_second_at(start):
        def function(x):
            x = x * 1
            first, second = x[:, :2], x[:, start : start + 2]
            if name == "rope":
                rk.rope(first, second, table, ids, inplace=True)
            elif name == "residual":
                rk.rms_norm(first, None, residual=second, inplace=True)
            else:
                rk.rms_norm(
                    first, second[0, 0].clone() if start > 1 else second[0, 0], inplace=True
                )
            return x

        return function

    x, apart = random(3, 4, 8, grad=True), with_second_at(2)
    assert_close(traced_by(how, apart, x)(x), apart(x), **EXACT)
    with pytest.raises(Exception, match="overlap"):
        traced_by(how, with_second_at(1), x)(x)


def outcome(call):
    try:
        return [None if y is None else (y.shape, y.dtype) for y in tree_leaves(call())]
    except (TypeError, ValueError) as error:
        return repr(error)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, t: x,
        lambda x, t: x.double(),
        lambda x, t: x[..., 1:],
        lambda x, t: x[1:],
        lambda x, t: x[None, None],
        lambda x, t: x[:1].expand_as(x),
        lambda x, t: t["k_cache"].as_strided(x.shape, [1] * x.ndim) if x.itemsize == 2 else x,
    ],
    ids=["none", "dtype", "width", "length", "rank", "broadcast", "inside the cache"],
)
def test_meta_tensors_are_checked_as_real_ones_are(change):
    for name in every_tensor("cpu").keys() - {"slots", "wide", "batch", "other"}:
        outcomes = []
        for device in "cpu", "meta":
            t = every_tensor(device)
            t["ids"] *= 0  # in any table
            t[name] = change(t[name], t)
            outcomes.append([outcome(call) for used, call in every_call(t) if name in used])
        assert outcomes[0] == outcomes[1], name


def test_meta_tensors_may_be_larger_than_memory():
    x = torch.empty(1 << 30, 1 << 14, device="meta")
    assert rk.rms_norm(x, x[0], group_size=64).shape == x.shape
    assert rk.project(x, x[:8]).shape == (1 << 30, 8)
