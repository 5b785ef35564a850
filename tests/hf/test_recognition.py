"""Code that only looks like a norm or a rotation must keep its own results."""

import copy
import importlib.util
import inspect
import linecache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ropekit as rk
from tests.hf import checks, families

SOURCE = """
import torch
from torch import nn

class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), 1e-5

    def forward(self, x):
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * (wide * scale).to(x.dtype)

def turn(x):
    return torch.cat((-x[..., 8:], x[..., :8]), -1)

def spin(q, k, cos, sin):
    cos, sin = cos[:, None], sin[:, None]
    return q * cos + turn(q) * sin, k * cos + turn(k) * sin

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last, self.enabled = Norm(16), Norm(16), Norm(16), True

    def forward(self, x, cos, sin):
        source = x * 2
        q = self.first(source).transpose(1, 2)
        k = self.second(x.transpose(1, 2))
        # between
        if self.enabled:
            q, k = spin(q, k, cos, sin)
        total = q + k
        kept = total
        total = self.last(total)
        return total * kept
"""


def load(tmp_path, old="", new=""):
    assert old in SOURCE
    path = tmp_path / "block.py"
    path.write_text(SOURCE.replace(old, new) if old else SOURCE)
    spec = importlib.util.spec_from_file_location("block", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    torch.manual_seed(0)
    return module


def make_inputs(device):
    torch.manual_seed(1)
    angles = torch.randn(2, 5, 8, device=device).repeat(1, 1, 2)
    return torch.randn(2, 5, 3, 16, device=device, requires_grad=True), angles.cos(), angles.sin()


def check(block, inputs):
    return checks.check(block.to(inputs[0].device), *inputs)


def test_unknown_names_are_recognised_by_behaviour(tmp_path, device):
    report, counts = check(load(tmp_path).Block(), make_inputs(device))
    assert counts == {"rotation": 1, "rotation with norm": 1, "norm with add": 1}
    assert not report.left


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("wide = x.float()", "wide = x.float() - x.float().mean(-1, keepdim=True)"),
        ("wide = x.float()", "wide = x.float().clamp(-500, 500)"),
        ("(wide * scale)", "(wide * scale.detach())"),
        ("+ self.eps)", "- self.eps)"),
        ("(wide * scale)", "(wide * scale).half()"),
        ("(wide * scale)", "(wide * scale * 1.0000001)"),
        ("wide.square()", "wide[..., 1:].square()"),
        (".mean(-1,", ".mean(-2,"),
        ("keepdim=True) + self.eps)", "keepdim=True).clamp(min=self.eps))"),
        (".mean(-1,", ".sum(-1,"),
        ("(wide * scale)", "(wide * scale * (2 if self.training else 1))"),
    ],
)
def test_a_near_norm_is_left(tmp_path, device, old, new):
    report, counts = check(load(tmp_path, old, new).Block(), make_inputs(device))
    assert counts == {"rotation": 1}
    assert [entry.module for entry in report.left] == ["first", "second", "last"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ self.eps)", "+ 2 * self.eps)"),
        ("+ self.eps)", "+ torch.finfo(x.dtype).eps)"),
        ("torch.rsqrt(", "1 / torch.sqrt("),
        (".mean(-1, keepdim=True)", ".sum(-1, keepdim=True) / x.shape[-1]"),
        ("wide.square().mean(-1, keepdim=True)", "torch.mean(wide**2, dim=-1)[..., None]"),
    ],
)
def test_a_norm_may_be_written_in_many_ways(tmp_path, device, old, new):
    assert check(load(tmp_path, old, new).Norm(16), make_inputs(device)[:1])[1] == {"norm": 1}


def test_a_norm_that_rounds_otherwise_is_fused_in_fp32_alone(tmp_path, device):
    stock = load(tmp_path, "(wide * scale).to(x.dtype)", "(x * scale.to(x.dtype))").Norm(16)
    model, x = copy.deepcopy(stock.to(device)), make_inputs(device)[0]
    report = rk.hf.patch(model)
    assert checks.calls(model, x) == {"norm": 1}
    assert torch.equal(model.bfloat16()(x.bfloat16()), stock.bfloat16()(x.bfloat16()))
    assert report.fallbacks == [
        "Norm: it is an RMS norm, but rounds in a way that ropekit does not"
    ]


@pytest.mark.parametrize(
    ("old", "new", "inside"),
    [
        ("-x[..., 8:], x", "x[..., 8:], x", 0),
        ("k * cos + turn(k) * sin", "k * cos - turn(k) * sin", 2),
        ("k * cos + turn(k) * sin", "k", 1),
        ("q * cos + turn(q) * sin", "1.01 * (q * cos + turn(q) * sin)", 2),
        ("turn(q) * sin", "turn(q).detach() * sin", 1),
        ("turn(q) * sin", "turn(k) * sin", 1),
        ("turn(q) * sin", "turn(q) * sin[:, :, :1]", 1),
    ],
)
def test_of_a_near_rotation_only_true_ones_inside_are_replaced(tmp_path, device, old, new, inside):
    report, counts = check(load(tmp_path, old, new).Block(), make_inputs(device))
    if "cos - turn" not in new:  # which is two rotations, in opposite directions
        assert "spin: it" in str(report.left + report.fallbacks)
    assert counts["rotation"] == inside


@pytest.mark.parametrize(
    ("line", "fused"),
    [
        ("source.zero_()", False),
        ("source[0] = 1", False),
        ("q = q * 3", False),
        ("if self.enabled: source.mul_(2)", False),
        ("if not self.enabled: source.mul_(2)", True),
        ("with torch.no_grad(): q, k = q * 1, self.first(k)", False),
        ("k = k + q", False),
        ("q = self.second(q)", True),
        ("k = k * q.shape[1]", True),
        ("self.enabled = False", False),
        ("torch.mul(source, 2, out=source)", False),
        ("[each.zero_() for each in [source]]", False),
        ("q[0].zero_(); source.zero_()", False),
        ("k = k.transpose(1, 2).reshape(2, 3, 5, 16)", True),
    ],
)
def test_what_comes_between_norm_and_rotation_sees_the_same_values(tmp_path, device, line, fused):
    block = load(tmp_path, "# between", line).Block()
    inputs = make_inputs(device)
    if "source" in line:  # the original has no gradient through this
        block.requires_grad_(False).last.requires_grad_()
        inputs[0].requires_grad_(False)
    assert bool(check(block, inputs)[1]["rotation with norm"]) == fused


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda cos: cos * torch.linspace(0.5, 1, 16, device=cos.device), "different angles"),
        (lambda cos: cos.requires_grad_(), "needs a gradient"),
    ],
)
def test_a_table_that_ropekit_cannot_take_runs_the_original(tmp_path, device, change, reason):
    x, cos, sin = make_inputs(device)
    report, counts = check(load(tmp_path).Block(), (x, change(cos), change(sin)))
    assert not counts["rotation"]
    assert reason in report.fallbacks[0]


def test_a_table_changed_in_place_is_checked_again(tmp_path, device):
    stock, inputs = load(tmp_path).Block().to(device), make_inputs(device)
    patched = copy.deepcopy(stock)
    rk.hf.patch(patched)
    for _ in range(2):
        assert_close(patched(*inputs), stock(*inputs), rtol=1e-3, atol=1e-3)
        inputs[2][..., 9] += 1


def test_a_function_replaced_later_is_the_one_that_runs(tmp_path, device):
    module, inputs = load(tmp_path), make_inputs(device)
    stock = module.Block().to(device)
    patched = copy.deepcopy(stock)
    rk.hf.patch(patched)
    module.spin = lambda a, b, c, d: (a, -2 * b)
    assert_close(patched(*inputs), stock(*inputs), rtol=1e-3, atol=1e-3)


def test_source_that_changed_on_disk_is_not_used(tmp_path, device):
    block = load(tmp_path).Block()
    (tmp_path / "block.py").write_text(SOURCE.replace("x * 2", "x * 3"))
    report, counts = check(block, make_inputs(device))
    assert counts == {"norm": 3}
    assert "does not compile to the code that is running" in report.left[0].detail


@pytest.mark.parametrize("body", ["source = x * 2", "source = (lambda: x * 2)()"])
def test_code_that_differs_only_in_its_positions_is_recognised(tmp_path, device, body):
    """As in a .pyc file that another patch release of Python wrote."""
    block = load(tmp_path, "source = x * 2", body).Block()
    (tmp_path / "block.py").write_text(SOURCE.replace("source = x * 2", body.replace("*", " *")))
    report, counts = check(block, make_inputs(device))
    assert counts == {"rotation": 1, "rotation with norm": 1, "norm with add": 1}
    assert not report.left


def test_another_librarys_forward_is_kept(tmp_path, device):
    block = load(tmp_path).Block()
    block.first.forward = torch.tanh
    report, _ = check(block, make_inputs(device))
    assert report.left == [("first", "norm", "Norm: something else has replaced its forward")]


class Unit(torch.nn.Module):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def test_a_norm_needs_no_name_and_no_attribute(device):
    assert check(Unit(), make_inputs(device)[:1])[1] == {"norm": 1}


@pytest.mark.parametrize("affine", [True, False])
def test_torchs_own_rms_norm(device, affine):
    norm = torch.nn.RMSNorm(16, eps=1e-5, elementwise_affine=affine)
    assert check(families.randomise(norm), make_inputs(device)[:1])[1] == {"norm": 1}
    assert not check(torch.nn.RMSNorm((3, 16), 1e-5, affine), make_inputs(device)[:1])[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "name", "settings", "formula"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", {}, "(x / rms) * w * silu(z)"),
        ("mamba2", "MambaRMSNormGated|Mamba2RMSNormGated", {}, "(x * silu(z) / rms) * w"),
        ("zamba2", "Zamba2RMSNormGated", {"group_size": 16}, "(x * silu(z) / rms) * w, in groups"),
    ],
)
def test_gated_norms(device, dtype, family, name, settings, formula):
    code = vars(importlib.import_module(f"transformers.models.{family}.modeling_{family}"))
    kind = next(code[each] for each in name.split("|") if each in code)
    if "group_size" in inspect.signature(kind).parameters:
        settings = {"group_size": 64, **settings}
    stock = families.randomise(kind(64, **settings)).to(device)
    x, z = (torch.randn(4, 50, 64, device=device, requires_grad=True) for _ in range(2))
    report, counts = check(stock, (x, z))
    assert report.replaced == [("", "norm", formula)]
    assert counts == {"norm with gate": 1}
    model, x, z = copy.deepcopy(stock.to(dtype)), x.to(dtype), z.to(dtype)
    report = rk.hf.patch(model)
    assert_close(model(x, z), stock(x, z))
    if dtype == torch.bfloat16:  # it rounds at the same places
        assert (model(x, z) != stock(x, z)).float().mean() < 0.002
    assert not report.fallbacks


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("eps", [None, 1e-3])
def test_torchs_own_norm_with_any_epsilon_and_under_autocast(device, autocast, dtype, eps):
    stock = families.randomise(
        nn.RMSNorm(32, eps, device=device, dtype=None if autocast else dtype)
    )
    model = copy.deepcopy(stock)
    report = rk.hf.patch(model)
    x = (torch.randn(6, 32) * torch.logspace(-4, 1, 6)[:, None]).to(device, dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert checks.calls(model, x) == {"norm": 1}
        assert_close(model(x), stock(x))
    assert not report.fallbacks


def test_a_class_from_a_notebook_cell(device, monkeypatch):
    cell = [
        "import torch\n",
        "class Block(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.norm = torch.nn.RMSNorm(8)\n"
        "    def forward(self, x):\n"
        "        return self.norm(x + torch.tanh(x))\n",
    ]
    text, names = "".join(cell), {"__name__": "__main__"}
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>")
    )
    for line, statement in enumerate(cell):  # as IPython does, one at a time
        exec(compile("\n" * line + statement, "<cell>", "exec"), names)
    x = torch.randn(3, 8, device=device)
    assert checks.check(names["Block"]().to(device), x)[1] == {"norm with add": 1}
