"""FlashInfer's scales, divided between the cache, the logits and the output."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from paged_prefill import KVCache
from paged_prefill.checks import check_vector
from paged_prefill.flashinfer.arrays import is_capturing
from paged_prefill.flashinfer.options import refuse

MOST_CONSTANTS = 1024

Scale = float | Tensor | None


class Scales(NamedTuple):
    """Each multiplies what is stored."""

    q_scale: Scale
    k_scale: Scale
    v_scale: Scale


class Scaler:
    """Keeps the tensors that stand for float scales. None is ever dropped, since a graph may have captured it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._constants: dict[float, Tensor] = {}

    def __call__(self, cache: KVCache, scales: Scales) -> tuple[KVCache, float, float]:
        """The cache with the scales that the kernel applies, and the factors left for the logits and the output."""
        tensors, factors = {}, []
        for name, scale in zip(Scales._fields, scales, strict=True):
            if scale is None:
                factors.append(1.0)
            elif isinstance(scale, Tensor):
                tensors[name] = scale
                factors.append(1.0)
            else:
                factors.append(scale)
        q_factor, k_factor, v_factor = factors
        if not 0 < q_factor * k_factor < math.inf:
            raise ValueError(f"q_scale and k_scale must be positive and finite, not {q_factor} and {k_factor}")
        if cache.keys.itemsize > 1 or cache.key_scales is not None:
            refuse("a tensor of scales beside a 16-bit cache or kv_cache_sf; pass a float", **tensors)
            return cache, q_factor * k_factor, v_factor
        for name, scale in tensors.items():
            length = 1 if name == "q_scale" or scale.numel() == 1 else cache.keys.shape[1]
            check_vector(name, scale, length, (torch.float32,), self._device)
        key_scales = tensors["k_scale"].view(-1) if "k_scale" in tensors else self._constant(1.0)
        value_scales = tensors["v_scale"].view(-1) if "v_scale" in tensors else self._constant(v_factor)
        if "q_scale" in tensors:
            key_scales = key_scales * tensors["q_scale"].view(1)
        return KVCache(cache.keys, cache.values, key_scales, value_scales), q_factor * k_factor, 1.0

    def _constant(self, value: float) -> Tensor:
        constant = self._constants.get(value)
        if constant is None:
            constant = torch.full((1,), value, dtype=torch.float32, device=self._device)
            # One that is made during a capture has no value until the replay.
            if len(self._constants) < MOST_CONSTANTS and not is_capturing(self._device):
                self._constants[value] = constant
        return constant
