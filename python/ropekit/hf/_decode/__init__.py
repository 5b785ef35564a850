"""Makes `generate` replay its decode step as a CUDA graph."""

from __future__ import annotations

import functools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import Cache
from transformers.generation.configuration_utils import GenerationMode

from ropekit.hf import _lazy, _modules
from ropekit.hf._decode.plans import Plans
from ropekit.hf._decode.session import Criteria, Session
from ropekit.hf._report import Site

DEVICES = {"cuda"}  # tests add the CPU, where all but the capture is the same
PLANS: weakref.WeakKeyDictionary[nn.Module, Plans] = weakref.WeakKeyDictionary()
# The arguments of `generate` that run the caller's code between steps, by name and by place.
_CALLBACKS: set[Any] = {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}
_CALLBACKS |= {"streamer", *range(2, 8)}
_thread = threading.local()


@dataclass
class _Call:
    model: nn.Module
    arguments: dict[Any, Any]
    session: Session | None = None


def _current(model: nn.Module) -> _Call | None:
    call: _Call | None = getattr(_thread, "call", None)
    return call if call and call.model is model else None


def _obstacle(call: _Call, config: Any) -> str | None:
    mode = config.get_generation_mode()
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"it runs {mode.value.replace('_', ' ')}"
    if config.is_assistant or any(isinstance(x, nn.Module) for x in call.arguments.values()):
        return "it runs assisted generation"
    loop = _modules.home(getattr(type(call.model), "_sample", None))
    if call.arguments.get("custom_generate") or loop != "transformers.generation.utils":
        return "it runs a decoding loop of its own"
    if config.cache_implementation not in (None, "dynamic"):
        return f"the cache is of another kind ({config.cache_implementation})"
    if config.output_attentions or config.output_hidden_states:
        return "it returns attentions or hidden states"
    return "a mode or a transform is watching" if _lazy.begin() is _lazy.OWN_CODE else None


def install(module: nn.Module, site: Site) -> None:
    kind: Any = type(module)
    if any(name in vars(module) for name in _modules.GENERATE):
        site.detail = "something else has replaced its generate"
        return

    @functools.wraps(kind.generate)
    def generate(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        outer = getattr(_thread, "call", None)
        call = _thread.call = _Call(model, dict(enumerate(arguments)) | keywords)
        try:
            return type(model).generate(model, *arguments, **keywords)
        finally:
            _thread.call = outer
            if call.session:
                call.session.close()

    def _get_stopping_criteria(model: Any, generation_config: Any, *rest: Any, **kw: Any) -> Any:
        criteria = type(model)._get_stopping_criteria(model, generation_config, *rest, **kw)
        call = _current(model)
        if call is None or model.device.type not in DEVICES:
            return criteria
        if call.session:  # a subclass may run several loops in one call
            call.session.close()
        if reason := _obstacle(call, generation_config):
            site.fall_back(reason)
            return criteria
        shows_cache = (
            generation_config.return_dict_in_generate
            or any(isinstance(x, Cache) for x in call.arguments.values())
            or not kind.generate.__module__.startswith("transformers.generation.")
        )
        calls_back = any(name in _CALLBACKS and x is not None for name, x in call.arguments.items())
        plans = PLANS.setdefault(model, Plans())
        call.session = Session(model, plans, site, criteria, shows_cache, calls_back)
        criteria = Criteria(criteria)
        criteria.on_token = call.session.on_token
        return criteria

    # The loop calls `self.__call__`, which finds this. `model(...)` goes to the class's.
    def __call__(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        call = _current(model)
        outputs = call.session.step(keywords) if call and call.session and not arguments else None
        return model(*arguments, **keywords) if outputs is None else outputs

    functions = generate, _get_stopping_criteria, __call__
    _modules.add_helpers(module, dict(zip(_modules.GENERATE, functions, strict=True)))
