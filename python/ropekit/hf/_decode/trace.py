"""Records a model's decode step, with a cache and an attention function of ours in it.

transformers picks the attention function by a name in the config. Another thread may be using the
model, so the trace runs on a twin that has the same tensors and configs of its own.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, masking_utils
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ropekit.hf import _modules
from ropekit.hf._decode.attention import attend, capped
from ropekit.hf._decode.inputs import Inputs
from ropekit.hf._decode.program import CACHE, STATE, Eager, Part, Program
from ropekit.hf._decode.recorder import Recorder
from ropekit.hf._decode.snapshot import Snapshot
from ropekit.hf._decode.store import Access, Layer, Store, append
from ropekit.hf._modules import home

_NAME = "ropekit_decode"
_SLOTS = 8  # of the store that a trace runs on
# The lengths that the two traces' masks and keys claim, so that a branch on a shape shows.
_WIDTHS = 2, 1 << 20
_HARMLESS = {"position_ids", "cache_position", "use_cache", "is_causal", "deterministic"}
_thread = threading.local()


def _twin(value: Any, made: dict[int, Any]) -> Any:
    if id(value) in made:
        return made[id(value)]
    twin: Any
    if isinstance(value, nn.Module | PreTrainedConfig):
        twin = made[id(value)] = object.__new__(type(value))
        vars(twin).update({name: _twin(x, made) for name, x in list(vars(value).items())})
        if isinstance(value, nn.Module) and _modules.installed(value):
            _modules.install(twin, vars(value)[_modules.MARK].__func__)
        if isinstance(value, PreTrainedConfig):
            vars(twin).update(_attn_implementation_internal=_NAME, _own=value._attn_implementation)
    elif type(value) is MethodType and id(value.__self__) in made:
        twin = made[id(value)] = MethodType(value.__func__, made[id(value.__self__)])
    elif type(value) is dict:
        twin = {name: _twin(x, made) for name, x in value.items()}
    else:
        twin = copy.copy(value) if isinstance(value, dict | list | set) else value
    return twin


def _is_same(a: Any, b: Any) -> bool:
    """For mask functions, which are closures over numbers and other mask functions."""
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    if getattr(a, "__code__", 0) is getattr(b, "__code__", 1):
        return _is_same(*(tuple(x.cell_contents for x in f.__closure__ or ()) for f in (a, b)))
    return type(a) is type(b) is int and a == b


def _softcap(module: Any, layer: Layer, heads: int, options: dict[str, Any]) -> float | None:
    """The cap on scores that the module's own attention function applies."""
    name, softcap = module.config._own, options.get("softcap")
    if name not in ("eager", None):
        if not home(ALL_ATTENTION_FUNCTIONS[name]).startswith("transformers.integrations."):
            raise Eager(f"the attention function {name!r} is not transformers' own")
        return None if name == "sdpa" else softcap
    # Each family writes its own eager function, and some read more than their arguments.
    function = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if home(function).startswith("transformers.models."):
        shapes = (heads, 1, layer.widths[0]), *((layer.heads, 9, each) for each in layer.widths)
        generator = torch.Generator().manual_seed(0)
        q, k, v = (
            3 * torch.randn(1, *shape, generator=generator, dtype=torch.float64, device="cpu")
            for shape in shapes
        )
        theirs = function(module, q, k, v, None, **options)[0]  # type: ignore[misc]
        q = q.view(1, layer.heads, -1, layer.widths[0])
        ours = capped(q, k, v, q.new_zeros(()), options["scaling"], softcap or 1e6)
        if torch.allclose(theirs.flatten(), ours.flatten(), atol=1e-4):
            return softcap
    raise Eager(f"{type(module).__name__} computes attention in a way of its own")


class _Length(DynamicLayer):
    """A layer that only knows its length, on the device, where no Python branch can see it."""

    def __init__(self, length: Tensor, is_sliding: bool) -> None:
        super().__init__()
        self.length, self.is_sliding = length, is_sliding

    def get_seq_length(self) -> Any:
        return self.length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return 1, 0


class _Step:
    """One run of the twin. Its masks, keys and values are placeholders that no call may read."""

    def __init__(
        self, snapshot: Snapshot, inputs: Inputs, layers: tuple[Layer, ...], shift: int
    ) -> None:
        self.inputs, self.layers, self.width = inputs, layers, _WIDTHS[shift]
        self.state = inputs.state()
        self.arguments, _, _, length = inputs.views(self.state)
        if shift:  # downwards, since a learned table of positions may end at this one
            self.arguments["input_ids"].sub_(1).abs_()
            counters = self.state[inputs.counting :]
            counters.sub_(torch.arange(1, len(counters) + 1, device=inputs.device)).clamp_(min=0)
        self.recorder = Recorder(snapshot, self.state)
        self.cache = DynamicCache()
        self.cache.layers = [_Length(length, layer.ring is not None) for layer in layers]
        # The patcher leaves a plain function alone, and calls it with the rotated keys.
        vars(self.cache)["update"] = _update
        self.access = self.new_access()
        self.padding = None
        if inputs.mask is not None:
            self.padding = self.placeholder("the attention mask", inputs.batch, self.width)
        self.windows: dict[Tensor, int | None] = {}
        self.stored: dict[int, tuple[Tensor, ...]] = {}

    def new_access(self) -> Access:
        store = Store(self.layers, self.inputs.batch, self.inputs.device)
        store.grow(_SLOTS)
        before = torch.ones(store.batch, dtype=torch.int64, device=store.device)
        return Access(store, before, before + 1, _SLOTS)

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        self.recorder.paused = True
        with torch.autocast(self.inputs.device.type, enabled=False):
            yield
        self.recorder.paused = False

    def placeholder(self, name: str, *shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
        with self.unrecorded():
            x = torch.ones((), dtype=dtype, device=self.inputs.device).expand(shape)
        self.recorder.name(x, f"{name} in a way of its own")
        return x

    def call(self, op: Any, writes: tuple[str, ...], **args: Any) -> Any:
        with self.unrecorded():
            bound = {
                name: getattr(self.access, x.name)(*x.arguments) if type(x) is Part else x
                for name, x in args.items()
            }
            result = op(**bound)
        self.recorder.add(op, args, result, writes)
        return result

    def mask(self, mask_function: Any, attention_mask: Any, **options: Any) -> Tensor:
        window = options.get("local_size")
        expected = masking_utils.causal_mask_function
        if window is not None:
            expected = masking_utils.sliding_window_causal_mask_function(window)
        given, own = map(self.recorder.ref, (attention_mask, self.padding))
        if given != own or not _is_same(mask_function, expected):
            raise Eager("the attention mask is more than causal, padded and windowed")
        mask = self.placeholder("the attention mask", self.inputs.batch, 1, 1, self.width)
        self.windows[mask] = window
        return mask

    def update(self, k: Tensor, v: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        layer, batch = self.layers[layer_idx], self.inputs.batch
        shapes = [(batch, layer.heads, 1, width) for width in layer.widths]
        if layer_idx in self.stored or [k.shape, v.shape] != shapes:
            raise Eager("a step stores more than one token in a layer")
        k_cache, v_cache = (Part("buffer", (layer_idx, which)) for which in (0, 1))
        k, v, slots = k.to(layer.dtype), v.to(layer.dtype), Part("slots", (layer_idx,))
        self.call(append, (CACHE,), k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
        self.stored[layer_idx] = tuple(
            self.placeholder("the cache", batch, layer.heads, self.width, width, dtype=layer.dtype)
            for width in layer.widths
        )
        return self.stored[layer_idx]

    def attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kw: Any
    ) -> tuple[Tensor, None]:
        index = next((i for i, (k, v) in self.stored.items() if k is key and v is value), None)
        if index is None or attention_mask not in self.windows:
            raise Eager("attention takes other keys, values or masks than the cache's")
        layer, window = self.layers[index], self.windows[attention_mask]
        stated = kw.get("sliding_window") if "flash" in str(module.config._own) else window
        if layer.ring not in (None, window) or stated != window:
            raise Eager("the cache, the mask and the attention differ in their window")
        known = {"scaling", "softcap", "sliding_window", *self.arguments, *self.inputs.options}
        for name, x in kw.items():
            if name not in known | _HARMLESS and (isinstance(x, Tensor) or x):
                raise Eager(f"attention takes {name}")
        kw["scaling"] = kw.get("scaling") or query.shape[-1] ** -0.5
        with self.unrecorded():
            softcap = _softcap(module, layer, query.shape[1], kw)
        k, v = (Part("buffer", (index, which)) for which in (0, 1))
        q, span = query.to(layer.dtype), Part("span", (index, window))
        return self.call(
            attend, (), q=q, k=k, v=v, span=span, scale=kw["scaling"], softcap=softcap
        ), None

    def run(self, twin: nn.Module) -> tuple[Program, Any]:
        arguments = self.inputs.options | self.arguments | {self.inputs.cache_name: self.cache}
        if self.padding is not None:
            arguments["attention_mask"] = self.padding
        _thread.step, cached = self, torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # its copies of weights end with the autocast
        try:
            with self.recorder:
                results = twin(**arguments)
        finally:
            _thread.step = None
            torch.set_autocast_cache_enabled(cached)
        outputs = {name: x for name, x in results.items() if x is not self.cache}
        for name, x in outputs.items():
            if type(x) is not Tensor:
                raise Eager(f"a step returns {name}")
        refs = {name: self.recorder.ref(x) for name, x in outputs.items()}
        program = Program(self.recorder.nodes, refs)
        for storage in program.storages - {STATE, CACHE}:
            if type(storage) is str:
                raise Eager(f"a step reads {storage}")
        if len(self.stored) < len(self.layers):
            raise Eager("a step leaves a layer of the cache out")
        return program, results


def trace(
    model: nn.Module, snapshot: Snapshot, inputs: Inputs, layers: tuple[Layer, ...]
) -> tuple[Program, type]:
    """The step's program and the class of its outputs. It changes neither model nor cache."""
    ALL_ATTENTION_FUNCTIONS.register(_NAME, _attention)
    masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.register(_NAME, _mask)
    made: dict[int, Any] = {}
    twin = _twin(model, made)
    try:
        before = Snapshot(twin)
        program = _Step(snapshot, inputs, layers, 0).run(twin)[0]
        after = Snapshot(twin)
        if before.facts != after.facts or [*map(id, before.tensors)] != [*map(id, after.tensors)]:
            raise Eager("a step changes Python state")
        second = _Step(snapshot, inputs, layers, 1)
        again, outputs = second.run(twin)
    finally:
        for each in made.values():  # its cycles would hold the weights until a collection
            if isinstance(each, nn.Module):
                vars(each).clear()
    if (program.nodes, program.outputs) != (again.nodes, again.outputs):
        raise Eager("two steps call different operators")
    with second.unrecorded():
        logits = program.run(second.state, snapshot.tensors, second.new_access())["logits"]
    if not torch.equal(logits, outputs.logits):
        raise Eager("a replay gives other logits, as when a kernel is not a torch operator")
    return program, type(outputs)


def _update(*arguments: Any, **keywords: Any) -> Any:
    return _thread.step.update(*arguments, **keywords)


def _attention(*arguments: Any, **keywords: Any) -> Any:
    return _thread.step.attention(*arguments, **keywords)


def _mask(**keywords: Any) -> Any:
    return _thread.step.mask(**keywords)
