import copy

import pytest
import torch

import ropekit as rk
from tests.hf import families


@pytest.fixture(scope="session")
def template():
    return families.build("qwen3")[0]


@pytest.fixture
def stock(template, device):
    return copy.deepcopy(template).to(device)


@pytest.fixture
def patched(stock):
    model = copy.deepcopy(stock)
    return model, rk.hf.patch(model)


@pytest.fixture
def model(patched):
    return patched[0]


@pytest.fixture
def report(patched):
    return patched[1]


@pytest.fixture
def ids(device):
    return torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
