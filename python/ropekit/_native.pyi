"""The compiled module. With `guard`, a call that needs torch's dispatcher gives NotImplemented."""

from collections.abc import Sequence
from typing import Any

from ropekit._arguments import Array, Cache, Norm, Positions
from ropekit._table import Table

__version__: str
MAX_TABLE_ROWS: int

def built_with_cuda() -> bool: ...
def cpu_targets() -> list[str]: ...
def set_cpu_target(name: str | None, /) -> None: ...
def set_num_threads(count: int, /) -> None: ...
def check() -> None: ...
def rope(
    q: Array,
    k: Array | None,
    table: Table,
    positions: Array | Positions | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    pairing: str,
    offset: int,
    rounding: str,
    bad_position: str,
    inverse: bool,
    inplace: bool,
    guard: bool,
    /,
) -> Any: ...
def rope_append(
    q: Array,
    k: Array,
    v: Array,
    table: Table,
    positions: Array | Positions | None,
    cache: Cache,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    pairing: str,
    offset: int,
    rounding: str,
    bad_position: str,
    inverse: bool,
    inplace: bool,
    guard: bool,
    /,
) -> Any: ...
def rms_norm(
    x: Array,
    weight: Array | None,
    eps: float,
    residual: Array | None,
    divide: bool,
    round_before_weight: bool,
    unit_offset: bool,
    inplace: bool,
    guard: bool,
    /,
) -> Any: ...
def rope_backward(
    q_upstream: Array,
    k_upstream: Array | None,
    q: Array | None,
    k: Array | None,
    table: Table,
    positions: Array | Positions | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    pairing: str,
    offset: int,
    rounding: str,
    bad_position: str,
    inverse: bool,
    weight_gradients: bool,
    guard: bool,
    /,
) -> Any:
    """Returns the gradients of q, k and their weights. q and k are needed only with a norm.

    Each is laid out as `empty_like` of its input, or of the upstream gradient if that is None.
    """

def rms_norm_backward(
    upstream: Array,
    upstream_sum: Array | None,
    x: Array,
    weight: Array | None,
    eps: float,
    unit_offset: bool,
    weight_gradient: bool,
    guard: bool,
    /,
) -> Any:
    """Returns the gradients of x (with a residual: of the sum, which x then is) and the weight."""

def run_op(
    name: str, inputs: tuple[Any, ...], attributes: tuple[Any, ...], outputs: int, guard: bool, /
) -> Any:
    """Inputs and attributes are in the schema's order. `outputs` is a mask of those wanted."""

def query_op(
    name: str,
    inputs: list[Any],
    attributes: tuple[Any, ...],
    outputs: int,
    cuda: bool,
    must_hold: bool,
    /,
) -> tuple[bool, str, bool, str, list[Any]]:
    """With `must_hold`, raises what the call would in place of answering no."""

def op_schemas() -> list[dict[str, Any]]: ...
def frequencies(scaling: str, fields: dict[str, Any], /) -> tuple[list[float], float, int]: ...
def fill_table(
    frequencies: list[float], attention_factor: float, cos: Array, sin: Array, /
) -> None: ...
def axis_map(sections: Sequence[int], interleaved: bool, /) -> list[int]: ...
