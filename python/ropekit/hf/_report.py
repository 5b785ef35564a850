"""What `patch` did."""

from __future__ import annotations

import collections
import re
import weakref
from typing import Any, Literal, NamedTuple

from torch import nn

from ropekit.hf import _modules

Kind = Literal["rotation", "norm", "residual add", "cache append", "projection", "decode step"]


class Entry(NamedTuple):
    """One thing that was replaced or left: how, or why."""

    module: str
    kind: Kind
    detail: str


class Finding(NamedTuple):
    replaced: bool
    kind: Kind
    detail: str


class Journal:
    """What the sites of one patched model have met."""

    def __init__(self) -> None:
        self.fallbacks: set[str] = set()
        self.proofs: list[Any] = []  # the latest of any site, which like sites can share
        self.rotations: set[type] = set()  # classes of modules whose whole call was replaced
        self.call_linear: Any = None  # that of the model's `Linears`


class Site:
    """A place in a model's code, which all the modules of a class share."""

    def __init__(self, kind: Kind, name: str, journal: Journal) -> None:
        self.kind, self.name, self.journal = kind, name, journal
        self.fused = False
        self.detail = ""  # how it is fused or why it is not; if empty, it is not reported

    def findings(self) -> list[Finding]:
        return [Finding(self.fused, self.kind, self.detail)] if self.detail else []

    def fall_back(self, reason: str) -> None:
        self.journal.fallbacks.add(f"{self.name}: {reason}")


class Report:
    """Follows the model as it runs. Prints with one line for the same thing in every layer."""

    def __init__(self) -> None:
        self._sites: list[tuple[str, type, Site]] = []
        self._patched: list[tuple[str, weakref.ref[nn.Module]]] = []
        self._journal = Journal()

    def _entries(self, replaced: bool) -> list[Entry]:
        return [
            Entry(path, finding.kind, finding.detail)
            for path, kind, site in self._sites
            if kind not in self._journal.rotations
            for finding in dict.fromkeys(site.findings())
            if finding.replaced == replaced
        ]

    @property
    def replaced(self) -> list[Entry]:
        return self._entries(True)

    @property
    def left(self) -> list[Entry]:
        return self._entries(False)

    @property
    def fallbacks(self) -> list[str]:
        """Each case since `patch` in which a replaced part ran the model's own code, and why."""
        displaced = {
            f"{_pattern(path)}: something else has replaced or wrapped its forward"
            for path, reference in self._patched
            if (module := reference()) is not None and _modules.displaced(module)
        }
        return sorted(self._journal.fallbacks | displaced)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and (self.replaced, self.left) == (
            other.replaced,
            other.left,
        )

    def __str__(self) -> str:
        lines = [f"ropekit replaced {len(self.replaced)} operations and left {len(self.left)}"]
        for title, entries in ("Replaced", self.replaced), ("Left", self.left):
            groups = collections.Counter(
                (_pattern(module), kind, detail) for module, kind, detail in entries
            )
            width = max((len(module) for module, _, _ in groups), default=0)
            lines += [f"{title}:"] if groups else []
            lines += [
                f"{count:5} x {module:{width}}  {kind}: {detail}"
                for (module, kind, detail), count in groups.items()
            ]
        if self.fallbacks:
            lines += ["Ran the model's own code:", *(f"    {note}" for note in self.fallbacks)]
        return "\n".join(lines)

    __repr__ = __str__


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path) or "(model)"
