import os

import hypothesis
import pytest
import torch

import ropekit as rk

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The same examples on every run. `--hypothesis-profile=explore` draws new ones.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "explore", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
hypothesis.settings.load_profile("seeded")

GPU_MARKS = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on a GPU, and is skipped without one")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU_MARKS)])
def device(request):
    """The name of each torch device. `-m cuda` and `-m "not cuda"` select the halves."""
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=GPU_MARKS)])
def cuda(request):
    """Like `device`, for what only a GPU has."""
    return request.param


@pytest.fixture(params=rk.cpu_targets())
def cpu_target(request):
    """Runs the test on each instruction set that the build and this machine have."""
    rk.set_cpu_target(request.param)
    yield request.param
    rk.set_cpu_target(None)


@pytest.fixture(autouse=True)
def _isolated_gpu_faults(request):
    """Blames a fault on the test that caused it, and not on all that follow."""
    on_gpu = request.node.get_closest_marker("cuda")
    if on_gpu and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            # A stray access ends the CUDA context for good. xdist starts a new worker.
            os._exit(1)
    yield
    if on_gpu:
        rk.check()
