"""How the native module takes arrays: what it refuses, what it keeps alive, where it runs."""

import contextlib
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import ropekit as rk
from ropekit import _native
from testing import reference
from testing.arrays import FLOATS, FP8, FP32, assert_same_bits, to_numpy, to_torch


def append_arguments(place=np.asarray, dtype=FP32, tokens=3):
    random = np.random.default_rng(0)

    def normal(*shape):
        return place(random.standard_normal(shape).astype(dtype))

    caches = [place(np.zeros((tokens, 2, 2, 16), dtype)) for _ in "kv"]
    return {
        "q": normal(tokens, 4, 16),
        "k": normal(tokens, 2, 16),
        "v": normal(tokens, 2, 16),
        "table": rk.Table(normal(tokens, 8), normal(tokens, 8)),
        "positions": place(np.arange(tokens)),
        "cache": rk.Cache(*caches, place(np.arange(tokens) * 2)),
        "q_norm": rk.Norm(normal(16)),
    }


def guarded_norm(x, weight=None, guard=True, inplace=False):
    return _native.flat_rms_norm(x=x, weight=weight, eps=1e-6, inplace=inplace, guard=guard)


def read_only(array):
    array.flags.writeable = False
    return array


ONES = np.ones((3, 4, 16), np.float32)
CACHE = np.zeros((3, 2, 2, 16), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a NumPy array, .* got None"),
        ({"k": [1.0]}, TypeError, "k must be a NumPy array, .* got list"),
        ({"q": ONES.astype(">f4")}, TypeError, "q must have native byte order, got dtype >f4"),
        ({"q": ONES.astype(object)}, TypeError, "q has dtype object"),
        ({"q": ONES.astype("M8[s]")}, TypeError, "q has dtype datetime64"),
        ({"q": ONES.view("V4")}, TypeError, "q has dtype"),
        ({"q": ONES.astype(np.float64)}, TypeError, "q .*float64"),
        ({"q": np.zeros(ONES.shape, "f4,u1")["f0"]}, ValueError, "multiples of its item size 4"),
        ({"q": np.zeros(769, "u1")[1:].view("f4").reshape(3, 4, 16)}, ValueError, "align"),
        ({"q": read_only(ONES.copy()), "inplace": True}, ValueError, "q must be writable"),
        ({"cache": rk.Cache(read_only(CACHE), CACHE)}, ValueError, "cache.k must be writable"),
        ({"cache": (CACHE, CACHE)}, TypeError, "cache must be a ropekit.Cache, got tuple"),
        ({"cache": rk.Cache(CACHE.copy(), None, layout="x")}, ValueError, "cache.layout must be"),
        ({"table": (ONES, ONES)}, TypeError, "table must be a ropekit.Table, got tuple"),
        ({"positions": [0, 1, 2]}, TypeError, "positions must be .* or an array, got list"),
        ({"positions": np.array([0, 1, 3])}, IndexError, "3"),
        ({"positions": rk.Positions(axis_map=3)}, TypeError, "axis_map must be a sequence"),
        ({"positions": rk.Positions(axis_map=[256])}, ValueError, "axis_map .* got 256"),
        ({"k_norm": ONES}, TypeError, "k_norm must be a ropekit.Norm, got numpy.ndarray"),
        ({"k_norm": rk.Norm(eps="small")}, TypeError, "eps must be a float, got str"),
        ({"pairing": "neox"}, ValueError, "pairing must be 'half', .* got 'neox'"),
        ({"rounding": None}, TypeError, "rounding must be 'fp32' or 'stepwise', got NoneType"),
        ({"offset": 1.0}, TypeError, "offset must be an integer, got float"),
        ({"offset": 1 << 70}, ValueError, "offset must fit in 64 bits"),
        ({"inplace": "no"}, TypeError, "inplace must be True or False, got str"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(change, error, message):
    arguments = append_arguments()
    with pytest.raises(error, match=message):
        rk.rope_append(**(arguments | change))
    assert not arguments["cache"].k.any()


class Quantity(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


@pytest.mark.parametrize("wrap", [np.ma.masked_invalid, lambda array: array.view(Quantity)])
def test_arrays_that_mean_more_than_their_memory_are_refused(wrap):
    table, x = rk.Table(ONES[:, 0, :8], ONES[:, 0, :8]), torch.ones(ONES.shape, requires_grad=True)
    for name, call in [
        ("x", lambda: rk.rms_norm(wrap(ONES), None)),
        ("weight", lambda: rk.rms_norm(x, wrap(ONES[0, 0]))),
        ("positions", lambda: rk.rope(x, None, table, wrap(np.arange(3)))),
        ("x", lambda: rk.ops.is_nan(wrap(ONES))),
        ("scale", lambda: rk.ops.rms_normalization(x, wrap(ONES[0, 0]))),
    ]:
        with pytest.raises(TypeError, match=f"{name} must be a plain array"):
            call()


def test_a_memory_mapped_array_is_only_its_memory(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=4)
    x[:] = 2
    assert rk.rms_norm(x, x, 0.0).tolist() == [2] * 4


def test_options_may_be_computed_strings_and_numpy_scalars():
    arguments = append_arguments()
    computed = rk.rope_append(
        **arguments, pairing="INTERLEAVED".lower(), offset=np.int8(0), inverse=np.True_
    )
    assert_same_bits(computed, rk.rope_append(**arguments, pairing="interleaved", inverse=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_numpy_arrays_may_be_read_only_and_reversed(dtype):
    arguments = append_arguments(lambda array: read_only(array.copy())[::-1], dtype)
    caches = [np.zeros(CACHE.shape, FP8) for _ in "kv"]
    scales = {"k_scale": np.float32(0.5), "v_scale": np.array(2, np.float32)}
    arguments["cache"] = rk.Cache(*caches, arguments["cache"].slots, **scales)
    expected = reference.rope_append(**arguments)
    result = rk.rope_append(**arguments)
    assert type(result) is np.ndarray
    for actual, wanted in zip([result, *caches], expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.transpose(1, 2),
        lambda x: x.permute(3, 0, 2, 1),
        lambda x: x[:, :, 1:3, ::2].transpose(0, 2),
        lambda x: x[:, :, 1:3],
        lambda x: x[:1, :1, 1:3],
        lambda x: x[:, :1].expand(-1, 3, -1, -1),
        lambda x: x[:, :0],
        lambda x: x.as_strided((2, 3, 4), (1, 1, 8)),
    ],
)
def test_results_are_laid_out_like_torch_empty_like(view, device):
    x = view(torch.randn(2, 3, 4, 8, device=device))
    result = rk.rms_norm(x, None)
    assert (result.device, result.stride()) == (x.device, torch.empty_like(x).stride())
    assert_same_bits(result, rk.rms_norm(x.contiguous(), None))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.as_subclass(Subclass),
        lambda x: x.requires_grad_(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: torch._efficientzerotensor(x.shape),
    ],
)
def test_tensors_that_need_the_dispatcher_are_declined(change):
    assert guarded_norm(change(torch.ones(4))) is NotImplemented
    assert guarded_norm(torch.ones(4), change(torch.ones(4))) is NotImplemented


def inside(context):
    def run(function, x):
        with context():
            function(x)

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("transform", "declined"),
    [
        (lambda f, x: torch.vmap(f)(x), True),
        pytest.param(
            lambda f, x: torch.jit.trace(f, x, check_trace=False),
            True,
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        (lambda f, x: make_fx(f)(x), True),
        (lambda f, x: make_fx(f, pre_dispatch=True)(x), True),
        (inside(lambda: FlopCounterMode(display=False)), True),
        (inside(forward_ad.dual_level), True),
        (inside(lambda: torch.device("cpu")), False),
        (inside(torch.inference_mode), False),
        (inside(contextlib.nullcontext), False),
    ],
)
def test_tracers_and_transforms_are_declined(transform, declined):
    plain, results = torch.ones(4), []

    def function(x):
        results.append(guarded_norm(plain))
        return x + 1

    transform(function, torch.ones(2, 4))
    assert [result is NotImplemented for result in results] == [declined]


def test_parameters_take_the_direct_path_without_grad_mode(device):
    weight = torch.nn.Parameter(torch.ones(4, device=device))
    with torch.no_grad():
        assert type(guarded_norm(weight, weight)) is torch.Tensor


def test_a_function_mode_sees_none_of_the_bindings_own_calls():
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x, seen = torch.ones(4), []
    with Recorder():
        rk.rms_norm(x, x.detach())
        with pytest.raises(ValueError, match="overlap"):
            rk.rms_norm(x, None, residual=x, inplace=True)
        torch.neg(x)
    assert seen == [torch.Tensor.detach, torch.neg]


def test_unguarded_calls_still_respect_negation_and_missing_memory():
    x = torch.randn(4)
    assert_same_bits(guarded_norm(x._neg_view(), guard=False), guarded_norm(-x))
    with pytest.raises(ValueError, match="x must be writable, got a negated view"):
        guarded_norm(x._neg_view(), guard=False, inplace=True)
    with pytest.raises(TypeError, match="x must be a strided tensor"):
        guarded_norm(x.to_sparse(), guard=False)


def test_autograd_notices_writes(device):
    arguments = append_arguments(lambda array: to_torch(array, device))
    tensors = [arguments["q"], arguments["cache"].k, arguments["cache"].v, arguments["k"]]
    product = (torch.ones((), device=device, requires_grad=True) * tensors[1]).sum()
    before = [tensor._version for tensor in tensors]
    rk.rope_append(**arguments, inplace=True)
    assert [t._version > v for t, v in zip(tensors, before, strict=True)] == [1, 1, 1, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_inference_tensors_can_be_written(device):
    with torch.inference_mode():
        x = torch.full((4,), 2.0, device=device)
        assert rk.rms_norm(x, None).is_inference()
        assert rk.rms_norm(x, None, 0.0, inplace=True).tolist() == [1] * 4


@pytest.mark.parametrize("place", [np.array, to_torch])
def test_no_reference_outlives_a_call(place):
    arguments = append_arguments(place)
    arrays = [arguments["q"], arguments["table"].cos, arguments["cache"].k]
    arrays += [arguments["q_norm"].weight, rk.rope_append(**arguments)]
    rk.rope_append(**arguments, inplace=True)
    with contextlib.suppress(ValueError):
        rk.rope_append(**arguments, offset=99)
    references = list(map(weakref.ref, arrays))
    del arguments, arrays
    assert [reference() for reference in references] == [None] * 5


def test_arrays_made_by_a_property_live_through_the_call():
    class Fresh:
        cos = property(lambda _: np.full((3, 8), 2, np.float32))
        sin = property(lambda _: np.zeros((3, 8), np.float32))

    assert_same_bits(rk.rope(ONES, None, Fresh())[0], 2 * ONES)


def test_changed_and_overridden_fields_are_seen():
    class Doubled(rk.Table):
        pass

    ones, zeros = np.ones((3, 8), np.float32), np.zeros((3, 8), np.float32)
    table = Doubled(ones, zeros)
    for factor in (1, 3):
        table.cos = factor * ones
        assert_same_bits(rk.rope(ONES, None, table)[0], factor * ONES)
    Doubled.cos = property(lambda _: 2 * ones)
    assert_same_bits(rk.rope(ONES, None, table)[0], 2 * ONES)
    del table.sin
    with pytest.raises(TypeError, match="table must be"):
        rk.rope(ONES, None, table)


def test_a_million_calls_do_not_grow_the_process(device):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    def run(rounds):
        for index in range(rounds):
            rk.rope_append(**on_host)
            rk.rope_append(**on_device, inplace=True)
            rk.rms_norm(on_device["q"], None)
            rk.rope(on_host["q"], None, on_host["table"])
            if index % 20 == 0:
                with contextlib.suppress(ValueError):
                    rk.rope_append(**on_host, offset=99)

    on_host = append_arguments(tokens=1)
    on_device = append_arguments(lambda array: to_torch(array, device), tokens=1)
    run(2_000)
    before = resident_bytes()
    run(250_000)
    assert resident_bytes() - before < 1 << 20


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_numpy_alone_is_enough():
    run_python("""if True:
        import sys
        import numpy, ropekit
        assert ropekit.rms_norm(numpy.full(4, 2, "f2"), None, 0).tolist() == [1] * 4
        assert ropekit.ops.is_nan(numpy.array([numpy.nan])).all()
        assert not {"torch", "cupy", "ml_dtypes", "onnx", "transformers"} & set(sys.modules)
    """)


def test_an_old_torch_troubles_only_its_own_tensors():
    run_python("""if True:
        import sys, types
        import numpy, pytest
        torch = sys.modules["torch"] = types.ModuleType("torch")
        torch.__version__, torch.Tensor = "2.9.0", type("Tensor", (), {})
        torch.dtype = type("dtype", (), {})
        torch.nn = types.SimpleNamespace(Parameter=torch.Tensor)
        import ropekit
        x = numpy.ones((1, 1, 2), "f4")
        positions = ropekit.Positions(starts=numpy.array([0]))
        table = ropekit.Table.from_frequencies([1.0], 1)
        assert (ropekit.rope(x, None, table, positions)[0] == x).all()
        assert not ropekit.ops.is_nan(x).any()
        with pytest.raises(ImportError, match="needs torch 2.10 or later, got 2.9.0"):
            ropekit.rms_norm(torch.Tensor(), None)
    """)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("numpy", "ropekit.rms_norm(x, None)"),
        ("numpy", "ropekit.ops.rms_normalization(x, weight)"),
        ("torch", "ropekit.rms_norm(x, weight)"),
    ],
)
def test_the_interpreter_may_exit_while_daemon_threads_call(module, call):
    run_python(f"""if True:
        import threading, {module}, ropekit
        def work(rows, started):
            x = {module}.ones((rows, 4096), dtype={module}.float32)
            weight = x[0]
            while True:
                {call}
                started.set()
        for rows in 1, 64, 2048:
            started = threading.Event()
            threading.Thread(target=work, args=(rows, started), daemon=True).start()
            started.wait()
    """)


def test_an_exit_handler_may_join_a_daemon_thread_that_calls():
    run_python("""if True:
        import atexit, threading
        def work():
            stop.wait()
            ropekit.rms_norm(numpy.ones((64, 4096), "f4"), None)
        stop, thread = threading.Event(), threading.Thread(target=work, daemon=True)
        atexit.register(lambda: (stop.set(), thread.join()))
        import numpy, ropekit
        thread.start()
    """)


def test_torch_may_come_later_and_lends_its_own_threads():
    run_python("""if True:
        import pathlib, numpy, ropekit
        def own_threads():
            names = pathlib.Path("/proc/self/task").glob("*/comm")
            return sum(name.read_text() == "ropekit\\n" for name in names)
        x = numpy.ones((4096, 1024), "f4")
        ropekit.rms_norm(x[0], None)
        import torch
        torch.set_num_threads(2)
        ropekit.set_num_threads(2)
        assert ropekit.rms_norm(torch.from_numpy(x), None, 0).eq(1).all()
        assert own_threads() == 0
        while own_threads() == 0:
            ropekit.rms_norm(x, None)
    """)


def test_the_first_torch_call_may_be_under_a_tracer():
    run_python("""if True:
        import torch, ropekit
        from torch.fx.experimental.proxy_tensor import make_fx
        traced = make_fx(lambda x: ropekit.rms_norm(x, None), tracing_mode="fake")(torch.ones(4))
        assert "ropekit" in traced.code and "empty" not in traced.code
    """)


def test_many_threads_and_streams_at_once(device):
    expected = rk.rope_append(**append_arguments(tokens=2048))
    barrier = threading.Barrier(4)

    def work(_):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            arguments = append_arguments(lambda array: to_torch(array, device), tokens=2048)
            barrier.wait(60)
            return [to_numpy(rk.rope_append(**arguments)) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(work, range(4)):
            for result in results:
                assert_same_bits(result, expected)


def test_torch_tensors_use_the_current_stream(cuda):
    x = torch.zeros(4, device=cuda)
    for _ in range(2):  # The first round loads the kernels, which waits for the device.
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            x.fill_(2)
            assert rk.rms_norm(x, None, 0.0).tolist() == [1] * 4


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cupy_arrays_on_their_current_stream(cuda, dtype):
    cupy = pytest.importorskip("cupy")

    def place(array):
        bits = cupy.asarray(array.view(f"u{array.itemsize}"))
        return cupy.ndarray(array.shape, array.dtype, bits.data)[::-1]

    try:
        cupy.empty(1, dtype)
    except (TypeError, ValueError):
        pytest.skip(f"this CuPy has no {dtype}")
    on_host = append_arguments(lambda array: array[::-1], dtype)
    arguments = append_arguments(place, dtype)
    # A capture records only what is launched on its own stream.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = rk.rope_append(**arguments)
        graph = stream.end_capture()
        cupy.cuda.runtime.deviceSynchronize()
        assert not arguments["cache"].k[::-1].get().view("u1").any()
        graph.launch()
        stream.synchronize()
    assert type(result) is cupy.ndarray
    assert_same_bits(result.get(), rk.rope_append(**on_host))
    assert_same_bits(arguments["cache"].k[::-1].get(), on_host["cache"].k[::-1])
    assert rk.ops.is_nan(result).dtype == bool
