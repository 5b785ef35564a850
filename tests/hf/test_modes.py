"""What torch's dispatch and function modes see of a patched model."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.hf.checks import CLOSE, agree


class OtherRoots(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        result = operator(*arguments, **keywords or {})
        return result * 2 if operator is torch.ops.aten.rsqrt.default else result


class OtherMeans(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return result * 2 if function is torch.Tensor.mean else result


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("mode", [OtherRoots, OtherMeans])
def test_a_mode_sees_the_models_own_code(model, report, stock, ids, mode, checkpoints):
    for each in (model, stock) * checkpoints:
        each.train().gradient_checkpointing_enable({"use_reentrant": False})
    with mode():
        agree(model, stock, ids)
    assert "a mode or a transform is watching" in report.fallbacks[0]


class Recorder(TorchDispatchMode):
    sees_ropekit, operators = True, ()

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        self.operators += (str(operator),)
        return operator(*arguments, **keywords or {})


@torch.no_grad()
def test_a_mode_may_ask_for_ropekits_operators(model, report, stock, ids):
    with Recorder() as mode:
        logits = model(ids).logits
    assert_close(logits, stock(ids).logits, **CLOSE)
    ours = [name.split(".")[1] for name in mode.operators if name.startswith("ropekit")]
    assert ours == ["rms_norm", *["rope_append", "add_rms_norm", "add_rms_norm"] * 2]
    assert not report.fallbacks
