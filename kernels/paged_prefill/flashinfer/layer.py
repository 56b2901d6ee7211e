"""Runs one layer: FlashInfer's layouts and scales on the way in, and its form of the LSE on the way out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from paged_prefill.attention import PagedAttention
from paged_prefill.cache import ROW_ALIGNMENT, KVCache
from paged_prefill.checks import check_vector, check_view
from paged_prefill.flashinfer.options import Scores, check_choice, refuse
from paged_prefill.geometry import Geometry

Scale = float | Tensor | None
Pair = Tensor | tuple[Tensor, Tensor]
Result = Tensor | tuple[Tensor, Tensor]


class Scales(NamedTuple):
    """Each multiplies what is stored."""

    q_scale: Scale
    k_scale: Scale
    v_scale: Scale


class Outputs(NamedTuple):
    out: Tensor | None = None
    lse: Tensor | None = None
    return_lse: bool = False
    lse_base: str = "log2"
    lse_layout: str = "NH"


def split_pair(name: str, pair: Pair) -> tuple[Tensor, ...]:
    if isinstance(pair, Tensor):
        if pair.dim() != 5 or pair.shape[1] != 2:
            raise ValueError(f"{name} must be a pair, or have 5 axes of which the second is 2, not {list(pair.shape)}")
        return pair.unbind(1)
    if len(pair) != 2:
        raise ValueError(f"{name} must be a pair, for keys and for values, but has {len(pair)} members")
    return pair


def view_cache(
    geometry: Geometry, device: torch.device, kv_layout: str, sides: dict[str, Tensor], kv_cache_sf: Pair | None = None
) -> KVCache:
    """`sides` is the keys and the values, by the names that errors should give them."""
    paged, dtype, views = geometry.page_size is not None, geometry.cache_dtype, []
    for (name, side), size in zip(sides.items(), (geometry.head_size, geometry.value_size), strict=True):
        if side.dim() != 3 + paged:
            raise ValueError(f"{name} must have {3 + paged} axes, not shape {list(side.shape)}")
        view = side if paged else side[None]
        tokens = geometry.page_size or view.shape[kv_layout.index("N") + 1]
        shape = (tokens, geometry.kv_heads, size) if kv_layout == "NHD" else (geometry.kv_heads, tokens, size)
        if view.shape[1:] != shape:
            raise ValueError(
                f"{name} in {kv_layout} must end in the axes {list(shape)}, to agree with "
                f"{'page_size, ' * paged}num_kv_heads and the head size, but has shape {list(side.shape)}"
            )
        check_view(name, view, shape, dtype, device, ROW_ALIGNMENT // dtype.itemsize)
        views.append(view)
    if views[0].shape[:3] != views[1].shape[:3]:
        raise ValueError(f"{' and '.join(sides)} must hold as many tokens as each other")
    for scales in () if kv_cache_sf is None else split_pair("kv_cache_sf", kv_cache_sf):
        views.append(scales if paged else scales[None])
        if views[-1].shape != views[0].shape[:3] or scales.dtype != torch.float32 or dtype.itemsize != 1:
            raise ValueError("kv_cache_sf must be float32, and shaped like an 8-bit cache without its last axis")
    return KVCache(*(view.transpose(1, 2) if kv_layout == "NHD" else view for view in views))


def _apply_scales(cache: KVCache, scales: Scales) -> tuple[KVCache, float, float]:
    """The cache with the scales that the kernel applies, and the factors left for the logits and for the output."""
    q_factor, k_factor, v_factor = (1.0 if scale is None or isinstance(scale, Tensor) else scale for scale in scales)
    if not 0 < q_factor * k_factor < math.inf:
        raise ValueError(f"q_scale and k_scale must be positive and finite, not {q_factor} and {k_factor}")
    tensors = {name: scale for name, scale in zip(Scales._fields, scales, strict=True) if isinstance(scale, Tensor)}
    if cache.keys.itemsize > 1 or cache.key_scales is not None:
        refuse("a tensor of scales beside a 16-bit cache or kv_cache_sf; pass a float", **tensors)
        return cache, q_factor * k_factor, v_factor
    device = cache.keys.device
    for name, scale in tensors.items():
        length = 1 if name == "q_scale" or scale.numel() == 1 else cache.keys.shape[1]
        check_vector(name, scale, length, (torch.float32,), device)
    key_scales, value_scales = (
        tensors[name].view(-1) if name in tensors else torch.full((1,), factor, dtype=torch.float32, device=device)
        for name, factor in (("k_scale", 1.0), ("v_scale", v_factor))
    )
    if "q_scale" in tensors:
        key_scales = key_scales * tensors["q_scale"].view(1)
    return cache._replace(key_scales=key_scales, value_scales=value_scales), q_factor * k_factor, 1.0


def _provide(name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, q: Tensor) -> Tensor:
    if given is None:
        return q.new_empty(shape, dtype=dtype)
    if (given.shape, given.dtype, given.device) != (shape, dtype, q.device):
        raise ValueError(
            f"{name} must be {list(shape)} {dtype} on {q.device}, "
            f"not {list(given.shape)} {given.dtype} on {given.device}"
        )
    return given


def run_layer(
    attention: PagedAttention, scores: Scores, q: Tensor, cache: KVCache, scales: Scales, sinks: Tensor | None,
    outputs: Outputs,
) -> Result:  # fmt: skip
    geometry = attention.geometry
    check_view("q", q, (geometry.query_heads, geometry.head_size), geometry.dtype, attention.device)
    check_choice("lse_base", outputs.lse_base, "log2", "ln")
    check_choice("lse_layout", outputs.lse_layout, "NH", "HN")
    cache, logit_factor, output_factor = _apply_scales(cache, scales)
    rows, heads, _ = q.shape
    out = _provide("out", outputs.out, (rows, heads, geometry.value_size), geometry.dtype, q)
    lse = by_row = natural = None
    if outputs.return_lse or outputs.lse is not None:
        transposed = outputs.lse_layout == "HN"
        lse = _provide("lse", outputs.lse, (heads, rows) if transposed else (rows, heads), torch.float32, q)
        by_row = lse.T if transposed else lse
        natural = by_row if by_row.is_contiguous() else lse.new_empty(rows, heads)
    if rows:
        attention.run(
            q, cache, out, scores.scale * logit_factor, natural,
            soft_cap=scores.soft_cap, alibi_slopes=scores.slopes, sinks=sinks,
        )  # fmt: skip
    if output_factor != 1:
        out *= output_factor
    if natural is not None and (outputs.lse_base == "log2" or natural is not by_row):
        torch.mul(natural, math.log2(math.e) if outputs.lse_base == "log2" else 1.0, out=by_row)
    return (out, lse) if outputs.return_lse and lse is not None else out
