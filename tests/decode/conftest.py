import pytest

from ropekit.hf import _decode
from ropekit.hf._decode import plans
from tests.decode.models import Pair


@pytest.fixture(autouse=True)
def _replays_on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(_decode, "DEVICES", {"cpu", "cuda"})


@pytest.fixture
def pair(device):
    return Pair("qwen3", device)


@pytest.fixture
def traces(monkeypatch):
    """Has an entry for each step that is traced."""
    made, trace = [], plans.trace
    monkeypatch.setattr(plans, "trace", lambda *arguments: made.append(1) or trace(*arguments))
    return made
