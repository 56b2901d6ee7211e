"""Runs one layer: FlashInfer's layouts on the way in, and its form of the LSE on the way out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from paged_prefill import Geometry, KVCache, PagedAttention, SkipSoftmax
from paged_prefill.cache import ROW_ALIGNMENT
from paged_prefill.checks import check_view
from paged_prefill.flashinfer.options import Scores, check_choice, in_their_words
from paged_prefill.flashinfer.scales import Scales

Pair = Tensor | tuple[Tensor, Tensor]
Result = Tensor | tuple[Tensor, Tensor]


class Call(NamedTuple):
    """The arguments of a run."""

    q: Tensor
    sides: dict[str, Tensor]
    """The keys and the values, by the names that errors should give them."""
    scales: Scales
    sinks: Tensor | None
    skip_factor: float | None
    skip_tally: Tensor | None
    return_lse: bool
    out: Tensor | None = None
    lse: Tensor | None = None
    lse_base: str = "log2"
    lse_layout: str = "NH"
    kv_cache_sf: Pair | None = None


def split_paged_cache(cache: Pair, kv_layout: str) -> dict[str, Tensor]:
    """`Call.sides`. Pages of one token may come without the axis that counts their tokens."""
    if not isinstance(cache, Tensor):
        if len(cache) != 2:
            raise ValueError(f"paged_kv_cache must be a pair, for keys and for values, but has {len(cache)} members")
        keys, values = cache
    elif cache.dim() in (4, 5) and cache.shape[1] == 2:
        keys, values = cache.unbind(1)
    else:
        raise ValueError(
            f"paged_kv_cache must be a pair, or have 5 axes of which the second is 2, not {list(cache.shape)}"
        )
    if keys.dim() == 3 == values.dim():
        keys, values = (side.unsqueeze(kv_layout.index("N") + 1) for side in (keys, values))
    return {"K of paged_kv_cache": keys, "V of paged_kv_cache": values}


def view_cache(call: Call, geometry: Geometry, kv_layout: str) -> KVCache:
    paged, views = geometry.page_size is not None, []
    for name, side in call.sides.items():
        if side.dim() != 3 + paged:
            raise ValueError(f"{name} must have {3 + paged} axes, not shape {list(side.shape)}")
        views.append(side if paged else side.unsqueeze(0))
    if call.kv_cache_sf is not None:
        if isinstance(call.kv_cache_sf, Tensor) or len(call.kv_cache_sf) != 2:
            raise ValueError("kv_cache_sf must be a pair of tensors, for keys and for values")
        for scales in call.kv_cache_sf:
            views.append(scales if paged else scales.unsqueeze(0))
            if views[-1].shape != views[0].shape[:3] or scales.dtype != torch.float32 or views[0].itemsize != 1:
                raise ValueError("kv_cache_sf must be float32, and shaped like an 8-bit cache without its last axis")
    return KVCache(*[view.transpose(1, 2) for view in views] if kv_layout == "NHD" else views)


def diagnose(error: ValueError, call: Call, geometry: Geometry, device: torch.device, kv_layout: str) -> ValueError:
    """Why a run was refused, in terms of the caller's arguments. A sound run is checked once, by the library."""
    try:
        check_view("q", call.q, (geometry.query_heads, geometry.head_size), geometry.dtype, device)
        if call.out is not None:
            check_view("out", call.out, (geometry.query_heads, geometry.value_size), geometry.dtype, device)
        _check_sides(call.sides, geometry, device, kv_layout)
    except ValueError as cause:
        return cause
    return in_their_words(error)


def _check_sides(sides: dict[str, Tensor], geometry: Geometry, device: torch.device, kv_layout: str) -> None:
    paged, dtype = geometry.page_size is not None, geometry.cache_dtype
    for (name, side), size in zip(sides.items(), (geometry.head_size, geometry.value_size), strict=True):
        view = side if paged else side.unsqueeze(0)
        tokens = geometry.page_size or view.shape[kv_layout.index("N") + 1]
        shape = (tokens, geometry.kv_heads, size) if kv_layout == "NHD" else (geometry.kv_heads, tokens, size)
        if view.shape[1:] != shape:
            raise ValueError(
                f"{name} in {kv_layout} must end in the axes {list(shape)}, to agree with "
                f"{'page_size, ' * paged}num_kv_heads and the head size, but has shape {list(side.shape)}"
            )
        check_view(name, view, shape, dtype, device, ROW_ALIGNMENT // dtype.itemsize)
    keys, values = sides.values()
    if keys.shape[:-1] != values.shape[:-1]:
        raise ValueError(f"{' and '.join(sides)} must hold as many tokens as each other")


def _provide(name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, q: Tensor) -> Tensor:
    if given is None:
        return q.new_empty(shape, dtype=dtype)
    if (given.shape, given.dtype, given.device) != (shape, dtype, q.device):
        raise ValueError(
            f"{name} must be {list(shape)} {dtype} on {q.device}, "
            f"not {list(given.shape)} {given.dtype} on {given.device}"
        )
    return given


def _skipping(factor: float | None, tally: Tensor | None) -> SkipSoftmax | None:
    if factor is None and tally is not None:
        raise ValueError("skip_softmax_tally needs skip_softmax_threshold_scale_factor")
    if factor and not 0 < factor < math.inf:
        raise ValueError(f"skip_softmax_threshold_scale_factor must be finite and not negative, not {factor}")
    return SkipSoftmax(factor, tally) if factor else None


def run_layer(
    attention: PagedAttention, scores: Scores, call: Call, cache: KVCache, logit_factor: float, output_factor: float
) -> Result:
    geometry, q = attention.geometry, call.q
    check_choice("lse_base", call.lse_base, "log2", "ln")
    check_choice("lse_layout", call.lse_layout, "NH", "HN")
    rows, heads = q.shape[0], geometry.query_heads
    out = _provide("out", call.out, (rows, heads, geometry.value_size), geometry.dtype, q)
    lse = by_row = natural = None
    if call.return_lse or call.lse is not None:
        transposed = call.lse_layout == "HN"
        lse = _provide("lse", call.lse, (heads, rows) if transposed else (rows, heads), torch.float32, q)
        by_row = lse.T if transposed else lse
        natural = by_row if by_row.is_contiguous() else lse.new_empty(rows, heads)
    if rows:
        attention.run(
            q, cache, out, scores.scale * logit_factor, natural, soft_cap=scores.soft_cap, alibi_slopes=scores.slopes,
            sinks=call.sinks, rope=scores.rope, skip_softmax=_skipping(call.skip_factor, call.skip_tally),
        )  # fmt: skip
    if output_factor != 1:
        out *= output_factor
    if natural is not None and (call.lse_base == "log2" or natural is not by_row):
        torch.mul(natural, math.log2(math.e) if call.lse_base == "log2" else 1.0, out=by_row)
    return (out, lse) if call.return_lse and lse is not None else out
