"""Cosine and sine tables."""

from __future__ import annotations

from dataclasses import dataclass

from ropekit._arguments import Array


@dataclass(eq=False)
class Table:
    """`cos` and `sin`, each `[rows, R/2]`, or with one row for each token."""

    cos: Array
    sin: Array
