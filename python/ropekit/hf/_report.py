"""What `patch` did."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Entry(NamedTuple):
    """One thing that was replaced or left: how, or why."""

    module: str
    kind: Literal["rotation", "norm", "residual add"]
    detail: str


@dataclass
class Report:
    """Prints as a summary, with one line for the same thing in every layer."""

    replaced: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)
    _notes: list[set[str]] = field(default_factory=list, repr=False, compare=False)

    @property
    def fallbacks(self) -> list[str]:
        """Inputs met since `patch` on which a replaced part ran the model's own code, and why."""
        return sorted(set().union(*self._notes))

    def __str__(self) -> str:
        lines = [f"ropekit replaced {len(self.replaced)} operations and left {len(self.left)}"]
        for title, entries in ("Replaced", self.replaced), ("Left", self.left):
            groups = collections.Counter(
                (re.sub(r"(?<![^.])\d+(?![^.])", "*", module) or "(model)", kind, detail)
                for module, kind, detail in entries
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
