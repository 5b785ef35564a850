"""Says whether one value is computed from another, without walking back to the model's inputs."""

from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir


class Order:
    """Gives each node a rank that is not below that of any node that it reads.

    A search for a value can then stop at every node that ranks below it, so it stays in one layer.
    """

    def __init__(self, nodes: list[ir.Node]) -> None:
        """`nodes` are sorted, with those of each subgraph after the node that holds it."""
        self._ranks = {node: rank for rank, node in enumerate(nodes)}
        self._holders = {graph: node for node in nodes for graph in subgraphs(node)}

    def __getitem__(self, node: ir.Node | None) -> int:
        return -1 if node is None else self._ranks.get(node, -1)

    def add(self, node: ir.Node) -> None:
        ranks = (self[value.producer()] for value in node.inputs if value)
        self._ranks[node] = max(ranks, default=-1)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        """To be called before the readers of `old` become those of `new`."""
        rank = self[new.producer()]
        pending = [old]
        while pending:
            value = pending.pop()
            for node in value.consumers():
                reader: ir.Node | None = node
                while reader is not None:
                    if self[reader] < rank:
                        self._ranks[reader] = rank
                        pending.extend(reader.outputs)
                    graph = reader.graph
                    reader = None if graph in (None, value.graph) else self._holders.get(graph)

    def depends_on(self, values: Iterable[ir.Value | None], sources: Collection[ir.Value]) -> bool:
        lowest = min(self[source.producer()] for source in sources)
        pending = [value for value in values if value is not None]
        seen = set()
        while pending:
            value = pending.pop()
            if value in sources:
                return True
            if (node := value.producer()) and node not in seen and self[node] >= lowest:
                seen.add(node)
                pending.extend(_inputs_of(node))
        return False


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def _inputs_of(node: ir.Node) -> Iterator[ir.Value]:
    """With what its subgraphs read from outside."""
    yield from filter(None, node.inputs)
    for graph in subgraphs(node):
        for inner in ir.traversal.RecursiveGraphIterator(graph):
            yield from filter(None, inner.inputs)
