"""The compiled module. With `guard`, a call that needs torch's dispatcher gives NotImplemented."""

from collections.abc import Callable, Sequence
from typing import Any

from ropekit._arguments import Array, Cache, Positions
from ropekit._table import Table

__version__: str
MAX_PROJECTED_TOKENS: int
MAX_TABLE_ROWS: int
NORM_FLAGS: dict[str, int]

class Outline:
    """Stands for a tensor with no memory. A call on outlines only checks its arguments."""

    def __init__(
        self, storage: int, offset: int, dtype: str, shape: list[int], strides: list[int], /
    ) -> None:
        """A call's storages are numbered from 0. `offset` is in bytes."""

def built_with_cuda() -> bool: ...
def cpu_targets() -> list[str]: ...
def set_cpu_target(name: str | None, /) -> None: ...
def set_num_threads(count: int, /) -> None: ...
def check() -> None: ...
def torch_intercepts() -> bool:
    """Whether a tracer, a transform or a dispatch mode expects to see this thread's operators."""

# These three take every option of the public function by name, and pass a call that needs torch's
# dispatcher on to `ropekit._torch`.
def rope(
    q: Array, k: Array | None, table: Table, positions: Array | Positions | None, /, **options: Any
) -> Any: ...
def rope_append(
    q: Array,
    k: Array,
    v: Array | None,
    table: Table | None,
    positions: Array | Positions | None,
    cache: Cache,
    /,
    **options: Any,
) -> Any: ...
def rms_norm(x: Array, weight: Array | None, /, **options: Any) -> Any: ...

# So do these two. They and their flat forms only check the arguments, and return None, where the
# framework's own product is faster.
def project(x: Array, weight: Array, /, **options: Any) -> Any: ...
def project_append(
    x: Array,
    wq: Array,
    wk: Array,
    wv: Array | None,
    table: Table | None,
    positions: Array | Positions | None,
    cache: Cache,
    /,
    **options: Any,
) -> Any: ...

# These take the arguments of the torch operator, as keywords or as the fields of named tuples.
# `table`, `positions`, `q_norm` and the other bundles may stand for their parts.
def flat_rope(*named: tuple[Any, ...], inplace: bool, guard: bool) -> Any: ...
def flat_rope_append(*named: tuple[Any, ...], inplace: bool, guard: bool, **more: Any) -> Any: ...
def flat_rms_norm(*named: tuple[Any, ...], inplace: bool, guard: bool, **more: Any) -> Any: ...
def flat_project(*named: tuple[Any, ...], inplace: bool, guard: bool) -> Any: ...
def flat_project_append(*named: tuple[Any, ...], guard: bool) -> Any: ...
def rope_backward(*named: tuple[Any, ...], guard: bool, **more: Any) -> Any:
    """Returns the gradients of q, k and their weights. q and k are needed only with a norm.

    Each is laid out as `empty_like` of its input, or of the upstream gradient if that is None.
    """

def rms_norm_backward(*named: tuple[Any, ...], guard: bool, **more: Any) -> Any:
    """Returns the gradients of x (with a residual: of the sum, which x then is) and the weight.

    If `gate` is among the arguments, its gradient comes third, laid out as x's.
    """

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
def shape_if(tensor: Any, kind: tuple[set[type], Any, Any, tuple[int | None, ...]], /) -> Any:
    """The shape, or None unless the type, dtype, device and sizes fit. None is any size above 1."""

def definition_of(function: Any, /) -> tuple[Any, Any, Any, Any]:
    """A Python function's code, globals, defaults and keyword defaults."""

def are_unchanged(functions: tuple[tuple[Any, tuple[Any, ...]], ...], /) -> bool:
    """Whether each function still has the `definition_of` that stands beside it."""

def set_class(value: Any, kind: type, /) -> None: ...
def linear_caller(
    direct: Any, member: Any, code: Any, product: Any, otherwise: Any, few: Any, /
) -> Callable[..., Any]:
    """`Linears.call` of `ropekit.hf._linear`. `code` is that of `nn.Linear.forward`.

    `few` is None, or has the first try at what `project` takes on its fast path.
    """

def module_checks(
    torch_globals: dict[str, Any], mark: str, excuse: Callable[[Any, str], bool], /
) -> tuple[Callable[[Any, str], Any], Callable[[Any], Any]]:
    """`member` and `direct` of `ropekit.hf._modules`."""
