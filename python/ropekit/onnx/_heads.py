"""Makes one node of a layer's q and k paths, from the projections to the grown cache."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ropekit.onnx import _appends, _bodies, _named, _policy
from ropekit.onnx._appends import Append, append_at, append_of
from ropekit.onnx._dims import Dims
from ropekit.onnx._editor import Editor
from ropekit.onnx._facts import Facts, attribute
from ropekit.onnx._graph import (
    NearMiss,
    is_op,
    is_private,
    only_reader,
    operand,
    producer,
)
from ropekit.onnx._norms import Norm
from ropekit.onnx._rotations import Rotation, find_rotations
from ropekit.onnx._tables import identity, unrepeated


@dataclass(frozen=True)
class Path:
    """Nodes that take `x` to `result`: a norm at most, and changes of layout."""

    nodes: tuple[ir.Node, ...]
    x: ir.Value
    input_layout: str
    result: ir.Value
    output_layout: str
    norm: Norm | None = None
    append: Append | None = None  # if given, `result` is the cache with the new tokens
    tables: tuple[ir.Value | None, ...] = ()

    @property
    def weight(self) -> ir.Value | None:
        return self.norm.weight if self.norm else None

    @property
    def past(self) -> ir.Value | None:
        return self.append.past if self.append else None

    @property
    def inputs(self) -> list[ir.Value | None]:
        cache = (self.append.past, self.append.index) if self.append else ()
        return [self.x, self.weight, *self.tables, *cache]

    def appended(self, append: Append) -> "Path":
        return replace(
            self, nodes=(*self.nodes, *append.nodes), result=append.result, append=append
        )


@dataclass(frozen=True)
class Rotated:
    rotation: Rotation
    path: Path


def fuse_heads(editor: Editor, norms: dict[ir.Value, Norm]) -> None:
    """Removes from `norms` those that it takes."""
    facts = editor.facts
    rotations = find_rotations(editor)
    claimed = {node for rotation in rotations for node in rotation.nodes}
    waiting: dict[Hashable, list[Rotated]] = {}
    groups = []
    for rotation in rotations:
        path = Path(rotation.nodes, rotation.x, rotation.layout, rotation.result, rotation.layout)
        path = replace(path, tables=(rotation.cos, rotation.sin, rotation.positions))
        if not rotation.unbatched:
            path = _grow_back(path, rotation.head_size, facts, norms, claimed)
            path = _grow_forward(path, rotation.head_size, facts)
        claimed.update(path.nodes)
        optional = path.norm is None and not _named.stops_the_load(rotation.anchor, facts)
        if optional and _policy.attention_absorbs(path.result, editor.device):
            editor.leave(_describe(rotation), rotation.anchor, _policy.ATTENTION_ABSORBS)
            continue
        # q and k are neighbours among the paths that could share a node.
        found, key = Rotated(rotation, path), _sharing_key(rotation, path, facts)
        group = waiting.pop(key, None)
        if group and _independent([group[0].path, path], editor):
            group.append(found)
        else:
            waiting[key] = [found]
            groups.append(waiting[key])

    appends = _appends.neighbours(editor)
    for group in groups:
        # Earlier replacements may have tied the two together.
        for members in [group] if _independent([m.path for m in group], editor) else zip(group):
            members = sorted(members, key=lambda m: _append_after(m.path, facts) is not None)
            paths = [member.path for member in members]
            if len(paths) == 2:
                paths = _with_cache(paths, members[0].rotation, appends, editor)
            _emit(members[0].rotation, paths, editor, norms)


def _describe(rotation: Rotation) -> str:
    return "decomposed rotation" if rotation.decomposed else "RotaryEmbedding"


def _relaid(node: ir.Node, known: str, backward: bool, head_size: int, facts: Facts) -> str | None:
    """The layout on the far side of a Transpose or Reshape, if that is all that it changes."""
    if node.op_type == "Transpose":
        swaps = list(attribute(node, "perm", ())) == [0, 2, 1, 3]
        return {"BSND": "BNSD", "BNSD": "BSND"}.get(known) if swaps else None
    near, far = facts.dims(node.inputs[0]), facts.dims(node.outputs[0])
    if backward:
        near, far = far, near
    if near[:2] != far[:2]:
        return None
    if known == "BSND" and len(far) == 3:
        return "BSH"
    return "BSND" if known == "BSH" and far[3:] == (head_size,) else None


def _grow_back(
    path: Path,
    head_size: int,
    facts: Facts,
    norms: dict[ir.Value, Norm],
    claimed: Collection[ir.Node] = (),
) -> Path:
    while is_private(path.x, path.nodes) and path.x.producer() not in claimed:
        norm, node = norms.get(path.x), producer(path.x, "Transpose", "Reshape")
        if norm is not None:
            if path.norm is not None or (norm.width or facts.dims(norm.x)[-1]) != head_size:
                break
            # A Cast that widens the input belongs to the norm here, though others may read it too.
            casts = [n for n in norm.x.consumers() if is_op(n, "Cast") and _feeds(n, norm)]
            path = replace(path, nodes=(*path.nodes, *norm.nodes, *casts), x=norm.x, norm=norm)
        elif node and (layout := _relaid(node, path.input_layout, True, head_size, facts)):
            path = replace(path, nodes=(*path.nodes, node), x=operand(node), input_layout=layout)
        else:
            break
    return path


def _feeds(node: ir.Node, norm: Norm) -> bool:
    return is_private(node.outputs[0], norm.nodes)


def _grow_forward(path: Path, head_size: int, facts: Facts) -> Path:
    while (node := only_reader(path.result, "Transpose", "Reshape")) and (
        layout := _relaid(node, path.output_layout, False, head_size, facts)
    ):
        path = replace(
            path, nodes=(*path.nodes, node), result=node.outputs[0], output_layout=layout
        )
    return path


def _tokens(rotation: Rotation, path: Path, facts: Facts) -> Dims:
    dims = (None,) * rotation.unbatched + facts.dims(path.x)
    return dims[0], dims[2 if path.input_layout == "BNSD" else 1]


def _attributes(rotation: Rotation, path: Path) -> dict[str, Any]:
    return {
        "head_size": rotation.head_size,
        "rotary_dim": rotation.rotary_dim,
        "interleaved": int(rotation.interleaved),
        "stepwise": int(rotation.stepwise),
        "input_layout": path.input_layout,
        "output_layout": path.output_layout,
        **({"norm": 1, **path.norm.attributes()} if path.norm else {}),
    }


def _sharing_key(rotation: Rotation, path: Path, facts: Facts) -> Hashable:
    tables = (identity(table, facts) for table in path.tables)
    return (
        id(rotation.anchor.graph),
        rotation.layout,
        facts[path.x].dtype,
        _tokens(rotation, path, facts),
        *tables,
        *_attributes(rotation, path).items(),
    )


def _independent(paths: list[Path], editor: Editor) -> bool:
    """Whether one node can stand for them all without reading its own results."""
    inputs = [v for path in paths for v in path.inputs]
    return not editor.order.depends_on(map(editor.current, inputs), {path.result for path in paths})


def _append_after(path: Path, facts: Facts) -> Append | None:
    append = append_of(path.result, facts)
    return append if append and path.output_layout == append.layout == "BNSD" else None


def _with_cache(
    paths: list[Path],
    rotation: Rotation,
    appends: dict[ir.Node, list[ir.Node]],
    editor: Editor,
) -> list[Path]:
    """Adds k's append, and the nearest one like it of unrotated values."""
    q, k = paths
    facts = editor.facts
    keys = _append_after(k, facts)
    if keys is None:
        return paths
    if keys.static:  # its index may be computed from the number of keys
        editor.detach_shapes(k.nodes)
    cached = k.appended(keys)
    if not _independent([q, cached], editor):
        return paths
    near = (append_at(node, facts) for node in appends.get(keys.anchor, []))
    for values in [a for a in near if a and _alike(a, keys, facts)][:2]:
        v = Path((), values.new, values.layout, values.new, "BNSD").appended(values)
        v = _grow_back(v, rotation.head_size, facts, {})
        if v.input_layout == k.input_layout and _independent([q, cached, v], editor):
            return [q, cached, v]
    return paths if keys.static else [q, cached]


def _alike(a: Append, b: Append, facts: Facts) -> bool:
    def traits(append: Append) -> Hashable:
        dims = facts.dims(append.new)
        sizes = dict(zip(append.layout, dims, strict=False))
        return (
            id(append.anchor.graph),
            append.anchor.op_type,
            identity(append.index, facts),
            facts[append.new].dtype,
            *map(sizes.get, "BNSD"),
        )

    return traits(a) == traits(b)


def _per_token(table: ir.Value, rotation: Rotation, editor: Editor) -> ir.Value:
    """A table that broadcasts against the heads, as [batch, tokens, width]."""
    rank = len(editor.facts.dims(table))
    if rotation.decomposed and rotation.interleaved:  # ONNX Runtime merges the layers' copies
        bounds = [0], [rotation.rotary_dim], [-1], [2]
        table = unrepeated(table, editor.facts) or editor.add(
            rotation.anchor, "Slice", table, *bounds
        )
    heads = 1 if rotation.layout == "BNSD" else 2
    if not rotation.decomposed or (rank, heads) == (3, 1):
        return table
    if rank == 2:
        return editor.add(rotation.anchor, "Unsqueeze", table, [0])
    if rank == 3:
        return editor.add(rotation.anchor, "Transpose", table, perm=[1, 0, 2])
    added = producer(editor.current(table), "Unsqueeze")
    if added and editor.facts.argument(added, 1, "axes") in ([heads], [heads - 4]):
        return operand(added)
    return editor.add(rotation.anchor, "Squeeze", table, [heads])


def _emit(
    rotation: Rotation, paths: list[Path], editor: Editor, norms: dict[ir.Value, Norm]
) -> None:
    nodes = {node: None for path in paths for node in path.nodes}
    if len(nodes) == 1:
        return  # a lone RotaryEmbedding is a named operator
    q, k, v = (*paths, None, None)[:3]
    assert q is not None
    tables = [_per_token(table, rotation, editor) for table in (rotation.cos, rotation.sin)]
    xs = [path.x for path in paths]
    if rotation.unbatched:
        xs = [editor.add(rotation.anchor, "Unsqueeze", x, [0]) for x in xs]
    inputs = [xs[0], *tables, rotation.positions, q.weight]
    if k is not None:
        inputs += [xs[1], k.weight, v.x if v else None, k.past, v.past if v else None]
    if v and v.append and v.append.static:
        tokens = v.x, 2 if v.input_layout == "BNSD" else 1
        inputs.append(_appends.slots(v.append, tokens, editor))
    parts = {
        "norm": q.norm,
        _describe(rotation): True,
        "Reshape": any(is_op(node, "Reshape") for node in nodes),
        "Transpose": any(is_op(node, "Transpose") for node in nodes),
        **({f"cache {k.append.anchor.op_type}": True} if k and k.append else {}),
    }
    what = f"{'q and k' if k else 'one tensor'} ({', '.join(p for p in parts if parts[p])})"
    try:
        attributes = _attributes(rotation, q)
        new = editor.call(
            rotation.anchor, "rope", inputs, attributes, _bodies.rope, [True] * len(paths)
        )
    except NearMiss as reason:
        editor.remove_unused(*inputs)
        return editor.leave(what, rotation.anchor, reason)
    for path in paths:
        if path.norm is not None:
            del norms[path.norm.result]
    if rotation.unbatched:
        new = [editor.add(rotation.anchor, "Squeeze", value, [0]) for value in new]
    editor.fused(what, rotation.anchor, "ropekit.rope")
    editor.replace({path.result: value for path, value in zip(paths, new, strict=True)}, nodes)
    return None
