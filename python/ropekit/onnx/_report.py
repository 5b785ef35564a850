"""What the rewriter did."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """`what` was found at the original node `node`. `detail` is what it became, or why not."""

    what: str
    node: str
    detail: str


@dataclass
class Report:
    """What was fused, what was left, and what in the result rules out a CUDA graph."""

    fused: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    capture_blockers: list[Finding] = field(default_factory=list)

    @property
    def capturable(self) -> bool:
        return not self.capture_blockers

    def __str__(self) -> str:
        capture = (
            "yes, if shapes stay fixed and every other node has a CUDA kernel"
            if self.capturable
            else "no"
        )
        return "\n".join(
            [
                f"Fused: {len(self.fused) or 'nothing'}",
                *_grouped(self.fused),
                f"Left: {len(self.left) or 'nothing'}",
                *_grouped(self.left),
                f"Can be captured in a CUDA graph: {capture}",
                *_grouped(self.capture_blockers),
            ]
        )


def _grouped(findings: list[Finding]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for finding in findings:
        groups.setdefault((finding.what, finding.detail), []).append(finding.node)
    return [
        f"{len(nodes):6} x {what}: {detail} ({'first ' if nodes[1:] else ''}at {nodes[0]})"
        for (what, detail), nodes in groups.items()
    ]
