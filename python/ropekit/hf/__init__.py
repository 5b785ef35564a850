"""Speeds up a PyTorch model in place: `ropekit.hf.patch(model)`."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

import ropekit._torch  # noqa: F401  (registers the operators)
from ropekit.hf import _modules, _survey, _trial
from ropekit.hf._linear import Linears
from ropekit.hf._operation import Operation
from ropekit.hf._proof import Proof
from ropekit.hf._report import Entry, Kind, Report, Site
from ropekit.hf._rewrite import Scope
from ropekit.hf._sites import Follow

__all__ = ["Entry", "Report", "patch", "unpatch"]

_DECODE = "ropekit.hf._decode"  # imported on demand, since it needs transformers
_DISPLACED = "something else has replaced its forward"


def _named_like_norm(module: nn.Module) -> bool:
    return any(re.search("Norm|RMS", base.__name__) for base in type(module).__mro__)


def _resembles_norm(module: nn.Module) -> bool:
    has_epsilon = any("eps" in name and type(x) is float for name, x in vars(module).items())
    has_parts = any(next(child.parameters(), None) is not None for child in module.children())
    names = {*type(module).forward.__code__.co_names}
    has_root = "mean" in names and not names.isdisjoint(("sqrt", "rsqrt"))
    return not has_parts and (has_epsilon or has_root or _named_like_norm(module))


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from (*child.children(), *_layers(child))


class _Patcher:
    """Layers repeat, so each distinct one is examined once."""

    def __init__(self, projects: bool) -> None:
        self.report = Report()
        self.journal = self.report._journal
        self.linears = Linears(self.journal, projects)
        self.journal.call_linear = self.linears.call
        self.caches = Scope(self.journal, frozenset(), False, None)
        self.norms: set[nn.Module] = set()
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.sites: dict[nn.Module, list[Site]] = {}
        self._trials: dict[type, list[Proof]] = {}
        self._made: dict[object, Any] = {}

    def _state(self, module: nn.Module, kind: Kind, fused: bool, detail: str) -> None:
        site = Site(kind, "", self.journal)
        site.fused, site.detail = fused, detail
        self.sites.setdefault(module, []).append(site)

    def examine_norm(self, module: nn.Module) -> None:
        kind = type(module)
        form: Any = _DISPLACED
        if isinstance(module, nn.LayerNorm | nn.GroupNorm | nn.modules.batchnorm._NormBase):
            form = "it is not an RMS norm"
        elif _modules.has_own_forward(module):
            form = _trial.try_norm(
                MethodType(kind.forward, module), self._trials.setdefault(kind, [])
            )
        if isinstance(form, str):
            if _named_like_norm(module):
                self._state(module, "norm", False, f"{kind.__name__}: {form}")
            return
        if kind not in self._made:
            site = Operation("norm", kind.__name__, self.journal)
            site.fused = True
            self._made[kind] = _modules.make_forward(kind, site)
        self.norms.add(module)
        self.forwards[module] = self._made[kind]
        self._state(module, "norm", True, str(form))

    def examine_parent(self, module: nn.Module) -> None:
        kind = type(module)
        norms = frozenset(name for name, child in module._modules.items() if child in self.norms)
        has_layers = any(layer in self.forwards for layer in _layers(module))
        helpers = frozenset(
            type(x) for x in vars(module).values() if callable(x) and type(x) is not MethodType
        )
        key = (
            kind,
            norms,
            has_layers,
            helpers,
            *map(type, module.children() if not has_layers else ()),
        )
        if key not in self._made:
            self._made[key] = None
            forward = MethodType(kind.forward, module)
            is_worthwhile = (
                has_layers or _survey.table_modules(module) or _survey.clues(forward, norms)
            )
            if is_worthwhile and _survey.unbind(forward)[0] is not None:
                site = Follow(
                    f"{kind.__name__}.forward", Scope(self.journal, norms, has_layers, self.caches)
                )
                version = site.version(kind.forward, module)
                is_rewritten = version and version.rewrite.code
                self._made[key] = site, _modules.make_forward(kind, site) if is_rewritten else None
        if self._made[key] is None:
            return
        site, function = self._made[key]
        if not _modules.has_own_forward(module):
            for finding in dict.fromkeys(site.findings()):
                if finding.kind != "residual add":
                    name = finding.detail.split(",")[0].split(":")[0]
                    self._state(module, finding.kind, False, f"{name}: {_DISPLACED}")
            return
        self.sites.setdefault(module, []).append(site)
        if function is not None:
            self.forwards[module] = function


def patch(model: nn.Module, *, graphs: bool = True) -> Report:
    """Fuses the model's RMS norms, rotations, residual adds and cache appends, and says so.

    A call is replaced only while it is proven to compute what ropekit does. Only this model
    changes, and not its parameters. Patching twice is the same as patching once.

    Args:
        graphs: on a GPU, let transformers' `generate` replay its decode step as a CUDA graph, and
            let linear layers take `project` on a few tokens. Both sum in another order than torch.
    """
    unpatch(model)
    patcher = _Patcher(projects=graphs)
    modules = [
        (path, module)
        for path, module in model.named_modules()
        if inspect.isfunction(inspect.getattr_static(type(module), "forward"))
    ]
    for _, module in modules:
        if _resembles_norm(module):
            patcher.examine_norm(module)
    for _, module in reversed(modules):  # a layer before the stack that holds it
        if module not in patcher.norms and module not in patcher.sites:
            patcher.examine_parent(module)
    report = patcher.report
    for path, module in sorted(modules, key=lambda each: each[1] not in patcher.norms):
        report._sites += [(path, type(module), site) for site in patcher.sites.get(module, ())]
        if module in patcher.forwards:
            _modules.install(module, patcher.forwards[module])
            report._patched.append((path, weakref.ref(module)))
        if graphs and hasattr(type(module), "_get_stopping_criteria"):  # transformers' `generate`
            site = Site("decode step", "generate took eager steps", patcher.journal)
            importlib.import_module(_DECODE).install(module, site)
            report._sites.append((path, type(module), site))
    report._sites.append(("", type(model), patcher.linears))
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        _modules.uninstall(module)
        if _DECODE in sys.modules:
            sys.modules[_DECODE].PLANS.pop(module, None)
