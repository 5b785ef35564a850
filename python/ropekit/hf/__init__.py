"""Speeds up a transformers model in place: `ropekit.hf.patch(model)`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

import ropekit._torch  # noqa: F401  (registers the operators)
from ropekit.hf import _norm
from ropekit.hf._probe import Mismatch
from ropekit.hf._report import Entry, Report
from ropekit.hf._rewrite import Rewrite, table_parameters

__all__ = ["Entry", "Report", "patch", "unpatch"]

T = TypeVar("T")

# Only to name, in the report, rotations that cannot be probed.
_ROTATION_NAME = re.compile(r"_?(\w+_)?apply_(\w+_)?(rotary|rope)\w*|rotate_queries_or_keys")


def _slot(module: nn.Module) -> str:
    """Where the module keeps its forward. accelerate's hooks move it aside."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _installed(module: nn.Module) -> Any:
    """The function that `patch` gave this module, if it is still in place."""
    function = getattr(vars(module).get(_slot(module)), "__func__", None)
    return function if function and getattr(function, "ropekit", [None])[0] is function else None


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """nn.DataParallel copies attributes, which would leave a replica running the original."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    function = _installed(module)
    if function is not None:
        _install(replica, function)
    return replica


def _install(module: nn.Module, function: Callable[..., Any]) -> None:
    vars(module)[_slot(module)] = MethodType(function, module)
    vars(module)["_replicate_for_data_parallel"] = MethodType(_replicate_for_data_parallel, module)


def _check_own_forward(module: nn.Module) -> None:
    current = getattr(getattr(module, _slot(module)), "__func__", None)
    # FSDP2 puts a module in a subclass, whose forward may wrap the one that was stored.
    if current is None or inspect.unwrap(current) is not inspect.unwrap(type(module).forward):
        raise Mismatch("something else has replaced its forward")
    if _slot(module) in vars(module) and not any(
        vars(base).get("forward") is current for base in type(module).__mro__
    ):
        raise Mismatch("something else has replaced its forward")


def _rotations_named(kind: type) -> set[str]:
    """The rotation functions and methods that a class's own methods mention."""
    return {
        name
        for method in vars(next(c for c in kind.__mro__ if "forward" in vars(c))).values()
        if inspect.isfunction(method) and inspect.isfunction(function := inspect.unwrap(method))
        for name in function.__code__.co_names
        if table_parameters(function.__globals__.get(name)) or _ROTATION_NAME.fullmatch(name)
    }


class _Patcher:
    def __init__(self) -> None:
        self.report = Report()
        self.norms: dict[nn.Module, _norm.NormRule] = {}
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._made: dict[object, Any] = {}

    def _once(self, key: object, make: Callable[..., T], *arguments: Any) -> T:
        """Layers repeat, so each distinct one is examined once."""
        if key not in self._made:
            try:
                self._made[key] = make(*arguments)
            except Mismatch as mismatch:
                self._made[key] = str(mismatch)
        made: T | str = self._made[key]
        if isinstance(made, str):
            raise Mismatch(made)
        return made

    def examine_norm(self, path: str, module: nn.Module) -> None:
        try:
            _check_own_forward(module)
            rule = self._once(_norm.identity(module), _norm.NormRule, module)
        except Mismatch as mismatch:
            if "Norm" in type(module).__name__:
                self.report.left.append(Entry(path, "norm", f"{type(module).__name__}: {mismatch}"))
            return
        self.norms[module], self.forwards[module] = rule, rule.forward
        self.report.replaced.append(Entry(path, "norm", rule.description))
        self.report._notes.append(rule.fallbacks)

    def examine_parent(self, path: str, module: nn.Module) -> None:
        kind, report = type(module), self.report
        norms = frozenset(name for name, child in module._modules.items() if child in self.norms)
        named = self._once(kind, _rotations_named, kind)
        if not (norms or named) or not inspect.isfunction(inspect.unwrap(kind.forward)):
            return
        try:
            _check_own_forward(module)
            rewrite = self._once((kind, norms), Rewrite, kind.forward, norms)
        except Mismatch as mismatch:
            report.left += [
                Entry(path, "rotation", f"{name}: {mismatch}") for name in sorted(named)
            ]
            return
        if rewrite.forward is not None:
            self.forwards[module] = rewrite.forward
        fused = " and ".join(dict.fromkeys(rewrite.deferred))
        done = {site.name: site.description for site in rewrite.sites}
        for name, description in done.items():
            detail = f"{name}, {description}" + (f", in one pass with {fused}" if fused else "")
            report.replaced.append(Entry(path, "rotation", detail))
        for name in sorted(named - done.keys() | rewrite.refused.keys()):
            reason = rewrite.refused.get(
                name, "it is not a function of cos and sin called by forward"
            )
            report.left.append(Entry(path, "rotation", f"{name}: {reason}"))
        for name in dict.fromkeys(rewrite.added):
            report.replaced.append(Entry(path, "residual add", f"in one pass with {name}"))
        report._notes += [site.fallbacks for site in rewrite.sites]


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def patch(model: nn.Module) -> Report:
    """Fuses the model's RMS norms, rotations and residual adds, and says what it did.

    Each is first run on a small probe, and replaced only if ropekit gives the same result. Only
    this model changes, and not its parameters. Patching twice is the same as patching once.
    """
    unpatch(model)
    patcher = _Patcher()
    modules = list(model.named_modules())
    for path, module in modules:
        if _norm.resembles_norm(module):
            patcher.examine_norm(path, module)
    for path, module in modules:
        if module not in patcher.norms:
            patcher.examine_parent(path, module)
    for module, forward in patcher.forwards.items():
        _install(module, forward)
    return patcher.report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    _check_model(model)
    for module in model.modules():
        if _installed(module) is not None:
            vars(module).pop("_replicate_for_data_parallel", None)
            if _slot(module) == "forward":
                del vars(module)["forward"]
            else:
                vars(module)[_slot(module)] = MethodType(type(module).forward, module)
