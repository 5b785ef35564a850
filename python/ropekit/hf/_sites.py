"""What rewritten code calls in place of the model's own calls. Each checks what it is given."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ropekit._native import are_unchanged
from ropekit.hf import _append, _modules
from ropekit.hf._lazy import (
    Held,
    current,
    force,
    quiet,
    settle,
)
from ropekit.hf._modules import MARK, direct
from ropekit.hf._proof import Mismatch
from ropekit.hf._report import Finding, Journal, Site
from ropekit.hf._steps import finish

if TYPE_CHECKING:
    from ropekit.hf._rewrite import Rewrite, Scope, Version

_MOST_VERSIONS = 16


def own_code(held: Held, callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    settle(held)
    return callee(*map(force, arguments), **keywords)


class Add(Site):
    """An add whose sum a norm may take in. For a layer's last add, only a run shows if one does."""

    def __init__(self, norm: str | None, journal: Journal) -> None:
        super().__init__(
            "residual add", f"the residual add before {norm or 'the next norm'}", journal
        )
        self.fused = self.expected = norm is not None
        self.detail = f"in one pass with {norm or 'the next norm, where nothing comes between'}"

    def findings(self) -> list[Finding]:
        return super().findings() if self.fused else []

    def apart(self) -> None:
        if self.expected:
            self.fall_back("a hook, a checkpoint or unlike operands kept it apart")


class Follow(Site):
    """A call of a function that has sites of its own, or a module's forward."""

    def __init__(self, name: str, scope: Scope) -> None:
        super().__init__("rotation", name, scope.journal)
        self.scope = scope
        self.versions: dict[Any, Version | None] = {}
        self.rewrites: dict[Rewrite, None] = {}
        self.walking = False

    def findings(self) -> list[Finding]:
        if self.walking:  # it calls itself
            return []
        self.walking = True
        found = [each for rewrite in self.rewrites for each in rewrite.findings()]
        self.walking = False
        return found

    def version(self, function: Any, owner: Any) -> Version | None:
        """The rewritten form of what `function` is now."""
        version: Any = self.versions.get(function, False)
        # Reloading a module in a notebook changes its functions in place.
        if version is None or (version and are_unchanged(version.made_from)):
            return version
        if len(self.versions) >= _MOST_VERSIONS:  # a function that is defined anew on each call
            self.versions = {}
        was_fused = any(each.replaced for each in self.findings())
        try:
            version = self.scope.version(function, owner)
            self.rewrites[version.rewrite] = None
            if was_fused and not any(each.replaced for each in version.rewrite.findings()):
                raise Mismatch("ropekit finds nothing to fuse in it")
        except Mismatch as mismatch:
            version = None
            if was_fused:
                self.fall_back(f"it has been replaced, and {mismatch}")
        self.versions[function] = version
        return version  # type: ignore[no-any-return]

    def replace(self, held: Held, callee: Any) -> Any:
        """What to call in place of `callee`."""
        settle(held)
        kind = type(callee)
        if kind is FunctionType:
            version = self.version(callee, None)
            return version.function if version else callee
        if isinstance(callee, nn.Module | type):
            return callee
        function, owner = (
            (callee.__func__, callee.__self__) if kind is MethodType else (kind.__call__, callee)
        )
        version = self.version(function, owner)
        return MethodType(version.function, owner) if version else callee

    def run(self, forward: Any, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        version = self.version(forward, module)
        return (version.function if version else forward)(module, *arguments, **keywords)

    def enter(self, held: Held, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """`call_module` for a module with many such calls, even if it has nothing to fuse."""
        forward = direct(module)
        if held:
            settle(held)
        if forward is None:
            return module(*arguments, **keywords)
        mark = module.__dict__.get(MARK)
        site = self if mark is None else mark.runner
        if held is current() and type(site) is Follow and not _modules.checkpoints(module):
            version = site.version(forward, module)
            if version and version.lazy:  # which need not ask again what is watching
                return finish(version.lazy(module, *arguments, **keywords))
        return site.run(forward, module, arguments, keywords)


def call_module(held: Held, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """`module(...)`. Going straight to its code wins back some of the time that checks take."""
    forward = direct(module)
    if forward is None:
        return quiet(held, module)(*arguments, **keywords)
    if held:
        quiet(held, module)
    if (mark := module.__dict__.get(MARK)) is not None:
        return mark.runner.run(forward, module, arguments, keywords)
    return forward(module, *arguments, **keywords)


def call_layer(held: Held, layer: Any, x: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """`layer(x, ...)`, where x and the result may be sums that are yet to be added."""
    forward = held is current() and direct(layer)
    mark = forward and layer.__dict__.get(MARK)
    # A checkpoint, which may be in the forward's own wrapper, must be given a tensor.
    if mark and type(mark.runner) is Follow and not _modules.checkpoints(layer):
        version = mark.runner.version(forward, layer)
        if version and version.lazy and version.rewrite.takes == 1:
            return version.lazy(layer, x, *arguments, **keywords)
    return own_code(held, layer, (x, *arguments), keywords)


class Update(Follow):
    """A call that hands k and v to a cache. Only transformers' own code is followed."""

    def __init__(self, scope: Scope, outermost: bool) -> None:
        super().__init__("the cache append", scope)
        self.outermost = outermost

    def findings(self) -> list[Finding]:
        detail = "in one pass with the rotation, when gradients are off"
        return [Finding(True, "cache append", detail)] if self.fused else []

    def __call__(
        self, held: Held, method: Any, k: Any, v: Any, /, *rest: Any, **keywords: Any
    ) -> Any:
        found = self.outermost and not torch.is_grad_enabled() and _append.waiting(k)
        if type(method) is not MethodType or (self.outermost and not found):
            return own_code(held, method, (k, v, *rest), keywords)
        cache = method.__self__
        version = self.version(method.__func__, cache)
        if version and version.lazy and version.rewrite.takes == 2:
            result = version.lazy(cache, k, v, *rest, **keywords)
        else:
            result = own_code(held, method, (k, v, *rest), keywords)
        if found and found[0].stored:
            self.fused = True
        elif found:
            self.fall_back(f"{type(cache).__name__} stored k and v in a way of its own")
        return result
