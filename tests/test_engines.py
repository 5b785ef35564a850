"""The forms of cache that serving engines hold. Each must give the bits of the plain one."""

import io
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

import ropekit as rk
from ropekit import _native
from testing import reference
from testing.arrays import assert_same_bits, to_numpy, to_torch
from tests.pytorch.cases import Recorder, gradients, make_table, plain_norm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCK, HEADS, KV_HEADS, HIDDEN, START = 4, 8, 2, 64, 3
SCALES = {"q": 0.011, "k": 0.02, "v": 0.3}


@dataclass(frozen=True)
class Form:
    dtype: torch.dtype = torch.bfloat16
    stored: torch.dtype | None = None
    as_bytes: bool = False
    layout: str = "paged"  # or "side by side", "flat", "dense"
    missing_slots: int | None = None  # at the end
    padding_slot: int | None = None
    table: bool = True
    v: bool = True
    q_scale: bool = False
    numbers: bool = False


FORMS = {
    "side by side": Form(layout="side by side"),
    "e4m3 as uint8": Form(stored=E4M3, as_bytes=True),
    "e5m2": Form(stored=E5M2),
    "e5m2 of fp32": Form(torch.float32, E5M2),
    "fewer slots": Form(missing_slots=2),
    "no slots at all": Form(missing_slots=1000),
    "vLLM": Form(torch.float16, E5M2, True, "side by side", missing_slots=2, q_scale=True),
    "SGLang": Form(layout="flat", padding_slot=0),
    "padding past the end": Form(layout="flat", padding_slot=1 << 40),
    "fp16 of fp32": Form(torch.float32, torch.float16),
    "bf16 of fp32": Form(torch.float32, torch.bfloat16),
    "no table": Form(table=False),
    "no v": Form(v=False),
    "fp8 q": Form(stored=E4M3, q_scale=True),
    "fp8 q alone": Form(q_scale=True),
    "numbers": Form(stored=E4M3, q_scale=True, numbers=True),
    "larger dense": Form(layout="dense", numbers=True),
    "larger dense, no table": Form(layout="dense", table=False, numbers=True),
}
SHAPES = {
    "usual": {},
    "no norm": {"norm": None},
    "narrow accesses": {"width": 36, "pairs": 6, "pairing": "interleaved_to_half"},
    "odd, across heads": {"width": 35, "pairs": 5, "norm": {"across_heads": True}},
    "strided": {"step": 2},
    "many tokens": {"tokens": 150},
}


class Layer:
    """A form's arguments, and what the plain call makes of the same values."""

    def __init__(
        self, form, device, tokens=6, width=128, pairs=64, pairing="half", norm=(), step=1
    ):
        torch.manual_seed(0)
        self.form, self.device, self.width, self.step = form, device, width, step
        self.leading = (2, tokens // 2) if form.layout == "dense" else (tokens,)
        self.capacity = BLOCK * (tokens // BLOCK + 2)
        # Their products' sums are exact, so q, k and v are the same however they are projected.
        self.x = (torch.randint(-4, 5, (*self.leading, HIDDEN)) / 2).to(device, form.dtype)
        self.weights = [
            (torch.randint(-4, 5, (heads * width, HIDDEN)) / 8).to(device, form.dtype)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        ]
        self.qkv = [(self.x @ w.T).unflatten(-1, (-1, width)) for w in self.weights]
        self.table = make_table(pairs, device, START + tokens)
        weight = torch.randn(width).to(device, form.dtype)
        norm = None if norm is None else rk.Norm(weight, **dict(norm))
        self.options = {"q_norm": norm, "k_norm": norm, "pairing": pairing}
        self.start = START if form.numbers else torch.tensor([START], device=device)
        self.scales = {name: self._scale(name) for name in "qkv"}
        self.slots = 1 + torch.randperm(self.capacity - 1)[:tokens].to(device)
        self.slots[1] = -1
        self.plain_slots = self.slots.clone()
        if form.padding_slot is not None:
            self.slots[2:4], self.plain_slots[2:4] = form.padding_slot, -1
        if form.missing_slots:
            self.slots = self.slots[: -form.missing_slots]
            self.plain_slots[-form.missing_slots :] = -1

    def _scale(self, name):
        if not (self.form.q_scale if name == "q" else self.form.stored in (E4M3, E5M2)):
            return None
        if self.form.numbers:
            return SCALES[name]
        steps = torch.arange(HEADS if name == "q" else KV_HEADS, device=self.device)
        return SCALES[name] * 0.03**steps

    def storage(self):
        """The arrays that the engine holds."""
        form, blocks, width = self.form, self.capacity // BLOCK, self.step * self.width
        shapes = {
            "paged": [(blocks, BLOCK, KV_HEADS, width)] * 2,
            "side by side": [(blocks, KV_HEADS, BLOCK, 2 * width)],
            "flat": [(self.capacity, KV_HEADS, width)] * 2,
            "dense": [(5, KV_HEADS, self.capacity, width)] * 2,
        }[form.layout]
        dtype = torch.uint8 if form.as_bytes else form.stored or form.dtype
        return [torch.zeros(shape, dtype=dtype, device=self.device) for shape in shapes]

    def cache(self, storage):
        form = self.form
        if form.layout == "side by side":
            storage = storage[0].transpose(1, 2).chunk(2, -1)
        k, v = storage if self.step == 1 else [x[..., :: self.step] for x in storage]
        dense = form.layout == "dense"
        return rk.Cache(
            k, v if form.v else None, None if dense else self.slots,
            layout="dense" if dense else "paged", k_scale=self.scales["k"],
            v_scale=self.scales["v"], dtype=form.stored if form.as_bytes else None,
            padding_slot=form.padding_slot, padded=form.missing_slots is not None,
        )  # fmt: skip

    def run(self, storage, projected=False, **changes):
        form, positions = self.form, rk.Positions(starts=self.start)
        rest = self.table if form.table else None, positions, self.cache(storage)
        options = self.options | {"q_scale": self.scales["q"]} | changes
        q, k, v = self.weights if projected else self.qkv
        if projected:
            return rk.project_append(self.x, (q, k, v if form.v else None), *rest, **options)
        return rk.rope_append(q, k, v if form.v else None, *rest, **options)

    def _plain(self):
        form, options = self.form, self.options
        ids = steps = START + torch.arange(self.leading[-1], device=self.device)
        if not form.table:
            ids, options = -steps, options | {"pairing": "half", "bad_position": "keep"}
        slots = self.plain_slots
        rows = self.capacity
        if form.layout == "dense":
            slots, rows = torch.stack([steps, steps + rows]), 5 * rows
        k, v = self.x.new_zeros(2, rows // BLOCK, BLOCK, KV_HEADS, self.width)
        q = rk.rope_append(*self.qkv, self.table, ids, rk.Cache(k, v, slots), **options)
        return q, k.flatten(0, 1), v.flatten(0, 1)

    def check(self, q, storage):
        form, cache = self.form, self.cache(storage)
        stored = form.stored or form.dtype
        for name, actual, plain in zip("qkv", (q, cache.k, cache.v), self._plain(), strict=True):
            if actual is None:
                assert not storage[1].any()
                continue
            if name != "q":
                actual = actual.view(stored).transpose(1, 2 if form.layout == "dense" else 1)
                actual = to_numpy(actual).reshape(plain.shape)
            if self.scales[name] is not None:
                fp8 = ml_dtypes.float8_e5m2 if stored == E5M2 else ml_dtypes.float8_e4m3fn
                plain = reference.quantise(plain, self.scales[name], np.dtype(fp8))
            elif name != "q":
                plain = plain.to(stored)
            assert_same_bits(actual, plain, name)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_plain_ones_bits(form, device):
    for shape in SHAPES.values():
        layer = Layer(FORMS[form], device, **shape)
        for projected in False, True:
            storage = layer.storage()
            layer.check(layer.run(storage, projected), storage)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_goes_through_the_operators(form, device):
    layer = Layer(FORMS[form], device)
    for projected in False, True:
        storage = layer.storage()
        with Recorder() as recorder:
            q = layer.run(storage, projected)
        layer.check(q, storage)
        ((operator, arguments),) = recorder.calls
        meta = operator(*[x.to("meta") if torch.is_tensor(x) else x for x in arguments])
        assert (meta.dtype, meta.shape, meta.stride()) == (q.dtype, q.shape, q.stride())


def test_torch_compile_copies_no_cache(device):
    torch.compiler.reset()
    names = "vLLM", "SGLang", "fp16 of fp32", "no v", "numbers", "larger dense, no table"
    layers = [(Layer(FORMS[name], device), projected) for name in names for projected in (0, 1)]

    def step(storages):
        return [layer.run(s, projected) for (layer, projected), s in zip(layers, storages)]  # noqa: B905

    storages = [layer.storage() for layer, _ in layers]
    results, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), storages)
    assert "async_compile.cpp" not in code
    assert "async_compile.triton" not in code
    assert ".copy_(" not in code
    for (layer, _), q, storage in zip(layers, results, storages, strict=True):
        layer.check(q, storage)


def test_a_start_that_changes_compiles_only_once_more(device):
    torch.compiler.reset()
    layer = Layer(FORMS["larger dense"], device)

    def step(start, k, v):
        positions = rk.Positions(starts=start)
        q = rk.rope_append(*layer.qkv, layer.table, positions, rk.Cache(k, v, layout="dense"))
        return q, rk.rope(layer.qkv[0], None, layer.table, positions)[0]

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for start in range(2, 6):
        ours, theirs = layer.storage(), layer.storage()
        with torch.compiler.set_stance("fail_on_recompile" if start > 3 else "default"):
            actual = compiled(start, *ours)
        expected = step(torch.tensor(start, device=device), *theirs)
        torch.testing.assert_close((actual, ours), (expected, theirs), rtol=0, atol=0)


def test_an_exported_program_saves_and_loads():
    layer = Layer(FORMS["vLLM"], "cpu")

    class Step(torch.nn.Module):
        def forward(self, storage):
            return layer.run(storage)

    file, storage = io.BytesIO(), layer.storage()
    torch.export.save(torch.export.export(Step(), (layer.storage(),)), file)
    layer.check(torch.export.load(io.BytesIO(file.getvalue())).module()(storage), storage)


def test_a_layer_that_does_not_rotate_leaves_q_in_place(device):
    layer = Layer(FORMS["no table"], device, norm=None)
    storage = layer.storage()
    assert layer.run(storage, inplace=True) is layer.qkv[0]
    layer.check(layer.qkv[0], storage)


def narrow_every_value(dtype, stored, scale, device):
    bits = np.arange(1 << 16, dtype=np.uint32)
    # In fp32, every tie of the narrower types, and the values on either side of it.
    wide = np.concatenate([(bits << 16) + low for low in (0, 1, 0x1000, 0x8000, 0xFFFF)])
    values = (wide if dtype == "float32" else bits.astype(np.uint16)).view(dtype)
    k = to_torch(values.reshape(-1, 1, 128), device)
    cache = torch.empty(k.shape, dtype=getattr(torch, stored), device=device)
    slots = torch.arange(len(k), device=device)
    rk.rope_append(k, k, None, None, None, rk.Cache(cache, None, slots, k_scale=scale))
    with np.errstate(all="ignore"):
        k, stored = to_numpy(k), np.dtype(stored)
        expected = k.astype(stored) if scale is None else reference.quantise(k, scale, stored)
    assert_same_bits(cache, expected, (dtype, stored, scale))


NARROWINGS = [
    *[(dtype, "float8_e5m2", s) for dtype in ("bfloat16", "float16") for s in (1, 0.37, 1e-13)],
    ("float32", "float8_e5m2", 1),
    ("float32", "float16", None),
    ("float32", "bfloat16", None),
]


def test_every_value_narrows_alike_on_each_instruction_set(cpu_target):
    for case in NARROWINGS:
        narrow_every_value(*case, "cpu")


def test_every_value_narrows_alike_on_a_gpu(cuda):
    for case in NARROWINGS:
        narrow_every_value(*case, cuda)


def test_numpy_arrays_take_the_same_forms():
    layer = Layer(FORMS["vLLM"], "cpu")
    storage = layer.storage()
    cache = layer.cache(storage)
    cache.k, cache.v, cache.dtype = cache.k.numpy(), cache.v.numpy(), ml_dtypes.float8_e5m2
    positions, options = rk.Positions(starts=np.int64(START)), {"q_scale": layer.scales["q"]}
    arrays = map(to_numpy, layer.qkv)
    layer.check(
        rk.rope_append(*arrays, layer.table, positions, cache, **layer.options, **options), storage
    )


@pytest.mark.parametrize("start", [-1, 7, 1 << 32, (1 << 63) - 1])
def test_a_number_outside_the_table_is_a_bad_position(start, device):
    layer = Layer(FORMS["numbers"], device)
    layer.start = start
    with pytest.raises(IndexError, match="outside the table"):  # noqa: PT012
        layer.run(layer.storage())
        rk.check()


@pytest.mark.parametrize(
    ("form", "changes", "error", "message"),
    [
        ("fewer slots", {"padded": False}, ValueError, r"got \[4\]: set padded"),
        ("e4m3 as uint8", {"dtype": None}, TypeError, "is uint8, so cache.dtype must say"),
        ("e4m3 as uint8", {"dtype": torch.int8}, ValueError, "cache.dtype must be 'float8_e4m3fn'"),
        ("e5m2", {"dtype": E4M3}, TypeError, "cache.k must be uint8 or float8_e4m3fn"),
        ("e5m2", {"k_scale": 0}, ValueError, "k_scale must be finite and not 0"),
        ("e5m2", {"v_scale": 1e39}, ValueError, "v_scale must be finite and not 0"),
        ("fp16 of fp32", {"k_scale": 1.0}, ValueError, "k_scale is only for float8"),
        ("no v", {"v_scale": 1.0}, ValueError, "v_scale needs a v cache"),
        ("SGLang", {"v": None}, ValueError, "the v cache is required"),
        ("SGLang", {"padding_slot": 0.0}, TypeError, "padding_slot must be an integer"),
        (
            "SGLang",
            {"layout": "head_major"},
            ValueError,
            r"must have shape \[blocks, 2, block_size",
        ),
        ("larger dense", {"padding_slot": 0}, ValueError, "padding_slot needs slots"),
    ],
)
def test_a_bad_cache_is_refused(form, changes, error, message, device):
    layer = Layer(FORMS[form], device)
    storage = layer.storage()
    cache = replace(layer.cache(storage), **changes)
    layer.cache = lambda _: cache
    for projected in False, True:
        with pytest.raises(error, match=message):
            layer.run(storage, projected)
    assert not any(x.view(torch.uint8).any() for x in storage)


def test_other_mistakes_are_refused(device):
    layer = Layer(FORMS["fp8 q"], device)
    with pytest.raises(ValueError, match="cannot be inplace"):
        layer.run(layer.storage(), inplace=True)
    with Recorder(), pytest.raises(ValueError, match="cannot be inplace"):
        layer.run(layer.storage(), inplace=True)
    with pytest.raises(ValueError, match=r"q_scale must be one value or have shape \[8\]"):
        layer.run(layer.storage(), q_scale=layer.scales["k"])
    with pytest.raises(TypeError, match="starts must be an integer"):
        rk.rope(layer.qkv[0], None, layer.table, rk.Positions(starts=1.5))
    # One token of each sequence, given without a batch axis.
    rows = rk.Cache(*layer.x.new_zeros(2, 6, KV_HEADS, 9, 128), layout="dense")
    with pytest.raises(ValueError, match="a dense cache must have q's batch of 1, got 6"):
        rk.rope_append(*layer.qkv, layer.table, rk.Positions(starts=0), rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_packed_table_has_the_bits_of_two(dtype):
    frequencies, packed = [1.0, 0.3, 0.02], np.zeros((40, 6), dtype)
    _native.fill_table(frequencies, 1.5, packed[:, :3], packed[:, 3:])
    table = rk.Table.from_frequencies(frequencies, 40, 1.5, dtype=dtype)
    assert_same_bits(packed, np.concatenate([table.cos, table.sin], -1))
    with pytest.raises(ValueError, match="overlaps"):
        _native.fill_table(frequencies, 1.5, packed[:, :3], packed[:, 2:5])
    with pytest.raises(ValueError, match="contiguous rows"):
        _native.fill_table(frequencies, 1.5, packed[:, ::2], packed[:, 1::2])


def check_float32_residual(device):
    torch.manual_seed(0)
    forms = {}, {"round_before_weight": True, "unit_offset": True}, {"divide": True}
    for i, width in enumerate((7, 128, 200, 768, 1024, 2560, 4104, 20_000)):
        for dtype in torch.bfloat16, torch.float16:
            x, residual = torch.randn(2, 3, 11, width, device=device)
            x, weight = x.to(dtype), torch.randn(width).to(device, (dtype, torch.float32)[i % 2])
            options = forms[i % 3] | {"group_size": 512 if width == 1024 else None}
            expected = reference.rms_norm(x, weight, residual=residual, **options)
            for inplace in False, True:
                actual = rk.rms_norm(x, weight, residual=residual, inplace=inplace, **options)
                assert_same_bits(actual[0], expected[0], (width, dtype))
                assert_same_bits(actual[1], expected[1], (width, dtype))


def test_a_float32_residual_on_each_instruction_set(cpu_target):
    check_float32_residual("cpu")


def test_a_float32_residual_on_a_gpu(cuda):
    check_float32_residual(cuda)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_float32_residual_has_gradients(compiled, device):
    torch.manual_seed(0)
    x, residual, weight = (torch.randn(shape, device=device) for shape in ((5, 96), (5, 96), 96))
    inputs = [each.requires_grad_() for each in (x.bfloat16(), residual, weight)]
    x, total = inputs[0], inputs[0] + residual
    norm = (
        torch.compile(rk.rms_norm, fullgraph=True, backend="aot_eager") if compiled else rk.rms_norm
    )
    actual = gradients(norm(x, weight, residual=residual), inputs)
    expected = gradients((plain_norm(total, weight).bfloat16(), total), inputs)
    torch.testing.assert_close(actual, expected)
