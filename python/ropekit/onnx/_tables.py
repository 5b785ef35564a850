"""Proves things about the cos and sin that a decomposed rotation multiplies by."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from ropekit.onnx._facts import Facts, attribute, constant
from ropekit.onnx._graph import is_last_axis, operand, producer, require, scalar

_Question = tuple[ir.Value | None, int]  # a table, and its channels' axis counted from the end


def identity(value: ir.Value | None, facts: Facts) -> Hashable:
    """Equal for values that must be equal. Exporters repeat Cos and Sin for every use."""
    steps = []
    while node := producer(value, "Cos", "Sin", "Cast", "Unsqueeze"):
        axes = facts.argument(node, 1, "axes") if node.op_type == "Unsqueeze" else []
        if axes is None:
            break
        steps.append((node.op_type, tuple(axes), attribute(node, "to")))
        value = node.inputs[0]
    return value, *steps


def table_layout(table: ir.Value, x: ir.Value, width: int, facts: Facts) -> str:
    """Which of x's middle axes the table runs along: that one is the tokens."""
    dims = facts.dims(table)
    require(2 <= len(dims) <= len(facts.dims(x)), f"its tables have rank {len(dims)}")
    # An even width cannot broadcast, so it is the right one in every run that succeeds.
    fits = dims[-1] == width or getattr(dims[-1], "is_even", False)
    require(fits, f"its tables are not known to be {width} wide")
    dims, sizes = ((1,) * (4 - len(d)) + d for d in (dims, facts.dims(x)))
    require(1 in dims[1:3], "its tables may differ from head to head")
    require(
        all(mine == 1 or theirs != 1 for mine, theirs in zip(dims, sizes, strict=True)),
        "its input is broadcast to the tables",
    )
    return "BNSD" if dims[1] == 1 else "BSND"


def unrepeated(table: ir.Value, facts: Facts) -> ir.Value | None:
    """What `table` is the repeat_interleave(2, dim=-1) of, if that is its last step."""
    found = None
    if merge := producer(table, "Reshape"):
        twice = producer(merge.inputs[0], "Expand", "Tile")
        widen = twice and producer(twice.inputs[0], "Unsqueeze")
        if widen and facts.dims(merge.inputs[0]) == (*facts.dims(widen.outputs[0])[:-1], 2):
            found = operand(widen) if facts.dims(widen.outputs[0])[-1] == 1 else None
    elif back := producer(table, "Transpose"):
        gather = producer(back.inputs[0], "GatherND")
        turn = producer(_doubled_rows(gather, facts), "Transpose") if gather else None
        perm = list(attribute(back, "perm", ()))
        if turn and perm[-1:] == [0] and list(attribute(turn, "perm", ())) == [*np.argsort(perm)]:
            found = operand(turn)
    dims = facts.dims(found)
    return found if dims and (*dims[:-1], 2 * dims[-1]) == facts.dims(table) else None


def _doubled_rows(gather: ir.Node, facts: Facts) -> ir.Value | None:
    """The tensor whose rows each come twice: the TorchScript exporter's long repeat_interleave."""
    twice = producer(gather.inputs[0], "Expand")
    widen = twice and producer(twice.inputs[0], "Unsqueeze")
    if widen is None or attribute(gather, "batch_dims") or facts.argument(widen, 1, "axes") != [1]:
        return None
    rows, *rest = facts.dims(widen.inputs[0]) or [None]
    if not isinstance(rows, int) or facts.dims(gather.inputs[0]) != (rows, 2, *rest):
        return None
    if facts.dims(gather.inputs[1]) != (2 * rows, 2):
        return None
    wanted = [index for row in range(rows) for index in (row, 0, row, 1)]
    return operand(widen) if facts.integers(gather.inputs[1]) == wanted else None


class Pairs:
    """Whether both channels of each pair must be equal. Layers share what is proved."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._answers: dict[tuple[_Question, bool], bool] = {}

    def agree(self, table: ir.Value, interleaved: bool) -> bool:
        asked = []
        step: _Question | bool = (table, -1)
        while not isinstance(step, bool):
            asked.append(key := (step, interleaved))
            known = self._answers.get(key)
            step = _step_back(*step, interleaved, self._facts) if known is None else known
        self._answers.update(dict.fromkeys(asked, step))
        return step


def _step_back(
    value: ir.Value | None, axis: int, interleaved: bool, facts: Facts
) -> _Question | bool:
    """The answer, or the same question about an input."""
    if (tensor := constant(value)) is not None:
        array = np.moveaxis(tensor.numpy(), axis, 0)
        a, b = (array[::2], array[1::2]) if interleaved else np.array_split(array, 2)
        return np.array_equal(a, b)
    node = None if value is None else value.producer()
    dims = facts.dims(value)
    if node is None or node.domain or not node.inputs or len(dims) < -axis:
        return False
    source = node.inputs[0]
    kept = axis == -1 and facts.dims(source)[-1:] == dims[-1:]
    match node.op_type:
        case "Concat" if not interleaved and attribute(node, "axis") in (axis, len(dims) + axis):
            halves = [identity(half, facts) for half in node.inputs]
            return halves == [halves[0]] * 2
        case "Reshape" if interleaved and axis == -1 and facts.dims(source)[-1:] == (2,):
            twice = producer(source, "Expand", "Tile")  # repeat_interleave
            return twice is not None and facts.dims(twice.inputs[0])[-1:] == (1,)
        case "GatherND" if interleaved and axis == -len(dims):
            return _doubled_rows(node, facts) is not None
        case "Mul" if scalar(source) is not None:
            source = node.inputs[1]
        case "Mul" if scalar(node.inputs[1]) is not None:
            pass
        case "Transpose" if "perm" in node.attributes:
            axis = attribute(node, "perm")[axis] - len(dims)
        case "Gather" if kept and not is_last_axis(
            attribute(node, "axis", 0), facts, operand(node)
        ):
            pass
        case "Slice" if kept and not {-1, len(dims) - 1} & {
            *(facts.argument(node, 3, "axes") or [-1])
        }:
            pass
        case "Unsqueeze" | "Squeeze" | "Reshape" | "Expand" if kept:
            pass
        case "Cos" | "Sin" | "Cast":
            pass
        case _:
            return False
    return source, axis
