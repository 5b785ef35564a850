"""Checks the arguments that every entry point takes."""

import re

CLAIMS = ("faster", "all")


def parse_device(device: object) -> tuple[str, int | None]:
    found = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if found is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return found[0].partition(":")[0], int(found[1]) if found[1] else None


def check_claim(claim: str) -> None:
    if claim not in CLAIMS:
        raise ValueError(f"claim must be 'faster' or 'all', got {claim!r}")
