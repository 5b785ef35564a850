import warnings

import onnxruntime
import pytest


@pytest.fixture(autouse=True)
def _needs_the_cuda_provider(request):
    gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if request.node.get_closest_marker("cuda") and not gpu:
        pytest.skip("needs onnxruntime-gpu")


@pytest.fixture(autouse=True)
def _a_session_that_falls_back_is_a_failure():
    warnings.filterwarnings("error", "ropekit left the model unfused")
