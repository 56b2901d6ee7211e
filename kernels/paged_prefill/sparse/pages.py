"""Addresses in the packed cache, and its scales."""

from typing import NamedTuple

import triton
import triton.language as tl

from paged_prefill.core.views import CacheView, locate_slots
from paged_prefill.sparse.picks import BLOCK

KEYS, VALUES = tl.constexpr(0), tl.constexpr(1)
UNALIGNED = "k_scale", "v_scale"


class Scales(NamedTuple):
    base: tl.tensor
    head_stride: tl.tensor
    slot_stride: tl.tensor


class Cache(NamedTuple):
    base: tl.tensor
    page_stride: tl.tensor
    head_stride: tl.tensor
    scales: tl.tuple
    """For keys and for values, or empty."""


@triton.jit
def view_cache(
    kv_cache: tl.tensor, page_stride: tl.tensor, head_stride: tl.tensor, k_scale: tl.tensor, k_head: tl.tensor,
    k_slot: tl.tensor, v_scale: tl.tensor, v_head: tl.tensor, v_slot: tl.tensor,
) -> Cache:  # fmt: skip
    scales: tl.tuple = ()
    if k_scale is not None:
        scales = Scales(k_scale, k_head, k_slot), Scales(v_scale, v_head, v_slot)
    return Cache(kv_cache, page_stride, head_stride, scales)


@triton.jit
def locate_keys(cache: Cache, page: tl.tensor, kv_head: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each key's value follows it."""
    view = CacheView(cache.base, cache.page_stride, cache.head_stride, S.key_stride)
    return locate_slots(view, page, kv_head, 1) + rows.to(tl.int64) * S.key_stride


@triton.jit
def locate_scales(scales: Scales, page: tl.tensor, kv_head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return scales.base + kv_head * scales.head_stride + (page * BLOCK + rows) * scales.slot_stride


@triton.jit
def common_scale(cache: Cache, SIDE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """One scale for all keys goes onto the scores, and one for all values onto the results."""
    return tl.load(cache.scales[SIDE].base) if S.scales == "tensor" else 1.0
