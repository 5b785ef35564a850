"""The site of a call that may be a norm or a rotation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor, nn

from ropekit._native import NORM_FLAGS
from ropekit.hf import _modules, _tables
from ropekit.hf._calls import NO_NORM
from ropekit.hf._lazy import (
    AT_ONCE,
    LAZY,
    OWN_CODE,
    Held,
    Several,
    begin,
    current,
    force,
    settle,
)
from ropekit.hf._proof import NormForm, Proof, RotationForm, prove
from ropekit.hf._proof.views import MIXES_ROWS
from ropekit.hf._report import Finding, Journal, Kind, Site
from ropekit.hf._sites import Follow, own_code
from ropekit.hf._steps import Normed, Rotated, normalise

_MOST_PROOFS = 64
_FORMS = {"norm": NormForm, "rotation": RotationForm}


class Operation(Site):
    """A call that may be a norm or a rotation."""

    def __init__(self, kind: Kind, name: str, journal: Journal) -> None:
        super().__init__(kind, name, journal)
        self.proofs: list[Proof] = []
        self.holds_back = False  # whether a norm's result goes on to, or comes from, a rotation
        self.is_module = False  # if so, it is a norm with an entry of its own
        self.makes_table = False  # if so, it is not expected to rotate
        self.norms: list[str] = []  # that the rotation takes in
        self.inside: Follow | None = None  # for when only a part of the callee is a rotation
        self.reason = ""

    def conclude(self, form: NormForm | RotationForm | str) -> None:
        if not isinstance(form, str):
            joined = f", in one pass with {' and '.join(self.norms)}" * bool(self.norms)
            self.fused, self.detail = True, f"{self.name}, {form}{joined}"
        elif not self.fused and not self.makes_table:
            self.reason, self.detail = form, f"{self.name}: {form}"

    def findings(self) -> list[Finding]:
        inside = [] if self.fused or self.inside is None else self.inside.findings()
        only_cuts = self.reason == MIXES_ROWS and any(each.replaced for each in inside)
        return inside if self.is_module or only_cuts else super().findings() + inside

    def _find(self, callee: Any, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        """The slow way to a call's form and tensors, which puts its proof first."""
        proofs = self.proofs
        proof: Any
        for proof in proofs[1:]:
            if (tensors := proof.guard(callee, arguments, keywords)) is not None:
                self.proofs = [proof, *(each for each in proofs if each is not proof)]
                return proof.form, tensors
        if len(proofs) >= _MOST_PROOFS:
            return "what it depends on keeps changing", ()
        shared = (x for x in self.journal.proofs if type(x.form) is _FORMS[self.kind])
        proof = next((x for x in shared if x.guard(callee, arguments, keywords)), None)
        if proof is None:
            proof = prove(self.kind, callee, arguments, keywords)
            self.journal.proofs = [proof, *self.journal.proofs[:_MOST_PROOFS]]
        self.proofs = [proof, *proofs]
        tensors = proof.guard(callee, arguments, keywords)
        form = proof.form if tensors is not None else "what it depends on keeps changing"
        if type(form) is not RotationForm:  # whose table is yet to be checked
            self.conclude(form)
        return form, tensors

    def __call__(self, held: Held, callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if held is OWN_CODE:
            reason = "a mode or a transform is watching, or a property called it"
            return self._decline(reason, held, callee, arguments, keywords)
        tensors: Any = None
        if self.proofs:
            guard, form = self.proofs[0]
            tensors = guard(callee, arguments, keywords)
        if tensors is None:
            form, tensors = self._find(callee, arguments, keywords)

        if type(form) is NormForm:
            x, weight = tensors[form.x], None if form.weight is None else tensors[form.weight]
            if type(weight) in LAZY:
                weight = force(weight)
            if not self.holds_back or form.is_special or held is AT_ONCE:
                return normalise(form, x, weight, None if form.gate is None else tensors[form.gate])
            lazy = _norm_after(form, x, weight) if type(x) is Rotated else Normed(form, x, weight)
            held.append(ref(lazy))
            return lazy

        if type(form) is RotationForm:
            results, last, shared = [], None, None
            for index, cos, sin, turn, layout in form.results:
                if (cos, sin, layout) != last:
                    last = cos, sin, layout
                    shared = _tables.share(layout, force(tensors[cos]), force(tensors[sin]))
                if type(shared) is not _tables.Shared:
                    return self._decline(str(shared), held, callee, arguments, keywords)
                results.append(Rotated(tensors[index], turn, shared))
            if not self.fused:
                self.conclude(form)
                self.journal.rotations.add(type(callee))
            current().extend(map(ref, results))
            result = Several(results) if form.is_tuple else results[0]
            if held is AT_ONCE:
                settle(current())
                return result.get()
            return result
        return self._decline(str(form), held, callee, arguments, keywords)

    def _decline(self, reason: str, held: Held, callee: Any, arguments: Any, keywords: Any) -> Any:
        # A patched module tries for itself, between its hooks.
        if not (isinstance(callee, nn.Module) and _modules.installed(callee)):
            if self.fused:
                self.fall_back(reason)
            if self.inside is not None:
                callee = self.inside.replace(held, callee)
        result = own_code(held, callee, arguments, keywords)
        if self.makes_table and not self.fused and isinstance(result, Tensor) and result.ndim == 4:
            x = force(arguments[0]) if arguments else None
            if isinstance(x, Tensor) and x.shape == result.shape:  # so it rotates after all
                self.detail = f"{self.name}: {reason}"
        return result

    def run(
        self, forward: Callable[..., Any], module: nn.Module, arguments: Any, keywords: Any
    ) -> Any:
        return self(begin(), forward, module, *arguments, **keywords)


def _norm_after(form: NormForm, x: Rotated, weight: Any) -> Normed | Rotated:
    if x.norm is NO_NORM and x.dtype is form.dtype and (x.turn.packed or not form.packed):
        after = weight, form.options.eps, form.flags | NORM_FLAGS["after_rotation"]
        return Rotated(x.source, x.turn, x.shared, after)
    return Normed(form, x, weight)
