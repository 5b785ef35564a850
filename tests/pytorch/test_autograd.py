import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ropekit as rk
from tests.pytorch.cases import gradients, make_table, plain_norm, plain_rotation, random

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def leaves(device, width=32, dtype=torch.float32, tokens=5):
    shapes = (2, tokens, 4, width), (2, tokens, 2, width), (width,), (width,)
    return [random(*shape, device=device, dtype=dtype, grad=True) for shape in shapes]


def fused(q, k, wq, wk, **options):
    table, positions = make_table(8, q.device), torch.arange(q.shape[1], device=q.device) % 64
    return rk.rope(q, k, table, positions, rk.Norm(wq), rk.Norm(wk), **options)


@pytest.mark.parametrize("pairing", ["half", "interleaved", "interleaved_to_half"])
@pytest.mark.parametrize(
    "form", [None, "divide", "round_before_weight", "unit_offset", "across_heads", "after_rotation"]
)
def test_rope_matches_float64_autograd(device, pairing, form):
    q, k, wq, wk = inputs = leaves(device)
    table, positions = make_table(8, device), torch.randint(64, (2, 5), device=device)
    norms = [form and rk.Norm(weight, **{form: True}) for weight in (wq, wk)]
    ours = rk.rope(q, k, table, positions, *norms, pairing=pairing, offset=8)

    def plain(x, weight):
        options = {form: True} if form in ("unit_offset", "across_heads") else {}
        if form and form != "after_rotation":
            x = plain_norm(x, weight, **options)
        x = plain_rotation(x, table, positions, pairing, 8)
        return (plain_norm(x, weight) if form == "after_rotation" else x).float()

    theirs = plain(q.double(), wq.double()), plain(k.double(), wk.double())
    inputs = inputs if form else inputs[:2]
    assert_close(ours, theirs, **CLOSE)
    assert_close(gradients(ours, inputs), gradients(theirs, inputs), **CLOSE)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_rms_norm_with_residual_matches_plain_autograd(device, used):
    x, residual, weight = (random(*s, device=device, grad=True) for s in [(3, 96), (3, 96), (96,)])
    ours = rk.rms_norm(x, weight, residual=residual, unit_offset=True)
    theirs = plain_norm(x + residual, weight, unit_offset=True), x + residual
    inputs = (x, residual, weight) if 0 in used else (x, residual)
    actual, expected = (gradients([ys[i] for i in used], inputs) for ys in (ours, theirs))
    assert_close(actual, expected, **CLOSE)


@pytest.mark.parametrize("wanted", range(4))
def test_one_input_alone_may_need_a_gradient(device, wanted):
    inputs = leaves(device)
    expected = gradients(fused(*inputs), inputs)[wanted]
    some = [x if index == wanted else x.detach() for index, x in enumerate(inputs)]
    assert torch.equal(gradients(fused(*some), [some[wanted]])[0], expected)


def test_q_alone_and_a_broadcast_upstream(device):
    q, _, weight, _ = leaves(device)
    table, positions = make_table(16, device), torch.arange(5, device=device)
    ours, nothing = rk.rope(q, None, table, positions, rk.Norm(weight))
    assert nothing is None
    theirs = plain_rotation(plain_norm(q, weight), table, positions)
    actual, expected = (torch.autograd.grad(y.sum(), (q, weight)) for y in (ours, theirs))
    assert_close(actual, expected, **CLOSE)


def test_only_inputs_are_saved(device):
    inputs, saved = leaves(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda x: x):
        fused(*inputs)
        assert [x.data_ptr() for x in saved[:4]] == [x.data_ptr() for x in inputs]
        assert len(saved) == 7  # and cos, sin and the positions
        saved.clear()
        rk.rope(*inputs[:2], make_table(8, device), torch.arange(5, device=device))
        assert len(saved) == 3


def test_gradients_repeat_and_leave_the_upstream_alone(device):
    inputs = leaves(device, 128, torch.bfloat16, tokens=700)
    outputs = (*fused(*inputs), *rk.rms_norm(inputs[0], inputs[2], residual=inputs[0] * 2))
    upstream = [torch.randn_like(y) for y in outputs]
    kept = [each.clone() for each in upstream]
    runs = [torch.autograd.grad(outputs, inputs, upstream, retain_graph=True) for _ in range(3)]
    assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)
    assert_close(upstream, kept, rtol=0, atol=0)


def test_in_place_has_the_same_gradients(device):
    inputs = leaves(device)
    q, k = inputs[0] * 1, inputs[1] * 1
    result = fused(q, k, *inputs[2:], inplace=True)
    assert result[0] is q
    assert_close(gradients((q, k), inputs), gradients(fused(*inputs), inputs), rtol=0, atol=0)

    x, residual, weight = inputs[0] * 1, inputs[0] * 2, inputs[2]
    expected = gradients(rk.rms_norm(inputs[0] * 1, weight, residual=inputs[0] * 2), inputs[::2])
    rk.rms_norm(x, weight, residual=residual, inplace=True)
    assert_close(gradients((x, residual), inputs[::2]), expected)
    x = inputs[0] * 1
    rk.rms_norm(x, weight, inplace=True)
    expected = gradients([rk.rms_norm(inputs[0], weight)], inputs[::2])
    assert_close(gradients([x], inputs[::2]), expected)


def test_changing_a_saved_tensor_is_an_error(device):
    q, table = leaves(device)[0], make_table(8, device)
    positions = torch.arange(5, device=device)
    output = rk.rope(q, None, table, positions)[0]
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()

    other = q.detach().clone()
    product = q * other
    rk.rope(other, None, table, positions, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    inputs = leaves(device)
    expected = torch.autograd.grad(sum(y.sin().sum() for y in fused(*inputs)), inputs)
    sum(y.sin().sum() for y in checkpoint(fused, *inputs, use_reentrant=reentrant)).backward()
    assert_close([x.grad for x in inputs], list(expected), rtol=0, atol=0)


def test_a_table_gradient_is_an_error(device):
    table = make_table(8, device)
    table.sin.requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient for the table"):
        rk.rope(random(5, 2, 16, device=device), None, table, torch.arange(5, device=device))


@pytest.mark.parametrize("function", [fused, lambda q, k, wq, wk: [rk.rms_norm(q, wq)]])
def test_a_second_order_gradient_is_an_error(device, function):
    inputs = leaves(device)
    first = torch.autograd.grad(function(*inputs)[0].sum(), inputs[0], create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second-order gradients"):
        (first.square().sum() + inputs[0].sum()).backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forward_mode_gradient_is_an_error(device):
    x = random(3, 16, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        rk.rms_norm(forward_ad.make_dual(x, torch.ones_like(x)), None)


def test_an_append_gradient_is_an_error_and_writes_nothing(device):
    q, k, _, _ = leaves(device)
    caches = torch.zeros(2, 2, 2, 8, 32, device=device)
    arguments = make_table(8, device), torch.arange(5, device=device)
    with pytest.raises(RuntimeError, match="has no gradient"):
        rk.rope_append(q, k, k, *arguments, rk.Cache(*caches, layout="dense"))
    assert not caches.any()


def test_numpy_tables_and_positions_serve_cpu_tensors():
    q, table, positions = leaves("cpu")[0], make_table(8), torch.arange(5)
    arrays = rk.Table(table.cos.numpy(), table.sin.numpy()), positions.numpy()
    expected = gradients(rk.rope(q, None, table, positions)[:1], [q])
    for rope in rk.rope, torch.compile(rk.rope, fullgraph=True, backend="aot_eager"):
        assert_close(gradients(rope(q, None, *arrays)[:1], [q]), expected, rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"k must be a torch tensor.*got ndarray"):
        rk.rope(q, q.detach().numpy(), *arrays)


def test_rms_norm_of_many_strided_axes(device):
    x = random(*[3] * 6, device=device, grad=True)
    part = x[::2, ::2, ::2, ::2, ::2]
    ours, theirs = rk.rms_norm(part, None), plain_norm(part, None)
    assert_close(gradients([ours], [part]), gradients([theirs], [part]), **CLOSE)


def test_batched_gradients_match_single_ones(device, capfd):
    tensors = leaves(device)
    q, k = fused(*tensors)
    result = rk.rms_norm(q + k.sum(), tensors[2])
    upstream = random(3, *result.shape, device=device)
    batched = torch.autograd.grad(result, tensors, upstream, True, is_grads_batched=True)
    for i, single in enumerate(upstream):
        assert_close([x[i] for x in batched], torch.autograd.grad(result, tensors, single, True))
    assert "Exception" not in capfd.readouterr().err
