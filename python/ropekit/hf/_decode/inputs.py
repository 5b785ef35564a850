"""The arguments of a decode step, and the one vector on the device from which a replay reads them.

The vector holds the tokens, then the inputs that stay, then all that counts up by one each step:
positions, each row's real tokens with and without the new one, and the cache's length.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ropekit.hf._decode.program import Eager
from ropekit.hf._decode.snapshot import PLAIN


class Inputs:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.options = dict(arguments)
        name = next((name for name, x in arguments.items() if isinstance(x, Cache)), None)
        if name is None:
            raise Eager("the model runs without a cache")
        self.cache_name, self.cache = name, self.options.pop(name)
        if type(self.cache) is not DynamicCache or self.cache.offloading:
            kind = "offloaded" if type(self.cache) is DynamicCache else type(self.cache).__name__
            raise Eager(f"the cache is of another kind ({kind})")
        tokens, self.mask = arguments.get("input_ids"), arguments.get("attention_mask")
        if type(tokens) is not Tensor or tokens.shape[1:] != (1,):
            raise Eager("a step takes something other than one token")
        self.batch, self.device, self.length = (
            len(tokens),
            tokens.device,
            self.cache.get_seq_length(),
        )
        if self.mask is not None:
            shape = getattr(self.options.pop("attention_mask"), "shape", None)
            if shape != (self.batch, self.length + 1) or self.mask.device != self.device:
                raise Eager("the attention mask is not one entry for each token")
        names = [name for name, x in self.options.items() if type(x) not in PLAIN]
        names.sort(key=lambda name: (name != "input_ids", "position" in name))
        self.tensors = {name: self.options.pop(name) for name in names}
        for name, x in self.tensors.items():
            if type(x) is not Tensor or (x.dtype, x.device) != (torch.int64, self.device):
                raise Eager(f"a step takes {name}")
        self.counting = sum(x.numel() for name, x in self.tensors.items() if "position" not in name)
        kind = self.device.type
        self.signature = (
            [(name, x.shape) for name, x in self.tensors.items()],
            (self.options, self.mask is None, self.device),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )

    def real(self) -> Tensor:
        """Which tokens are no padding, the new one included."""
        if self.mask is None:
            return torch.ones(self.batch, self.length + 1, dtype=torch.bool, device=self.device)
        return self.mask.bool()  # type: ignore[no-any-return]

    def given(self) -> Tensor:
        """The vector's start, which is all that does not follow from the cache's length."""
        parts = [x.flatten() for x in self.tensors.values()]
        if self.mask is not None:
            parts.append(self.mask.count_nonzero(1))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def state(self) -> Tensor:
        after = self.real().sum(1)
        parts = [x.flatten() for x in self.tensors.values()]
        return torch.cat([*parts, after, after - 1, after.new_full((1,), self.length)])

    def views(self, state: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor]:
        """The tensor arguments, the counts before and after, and the cache's length."""
        sizes = [x.numel() for x in self.tensors.values()]
        *parts, after, before, length = state.split([*sizes, self.batch, self.batch, 1])
        pairs = zip(self.tensors.items(), parts, strict=True)
        return {name: part.view(x.shape) for (name, x), part in pairs}, before, after, length[0]
