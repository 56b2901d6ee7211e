"""Addresses in the strided tensors that callers own. Everything counted in elements is 64-bit."""

from typing import NamedTuple

import triton
import triton.language as tl

ALIGNMENT = tl.constexpr(8)
"""Every stride of a query or an output is a multiple of this many elements."""


class HeadsView(NamedTuple):
    """`[tokens, heads, head size]`."""

    base: tl.tensor
    tokens: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor


class CacheView(NamedTuple):
    """`[pages, KV heads, page size, head size]` in rows aligned to 16 bytes, or the float32 scales of those rows."""

    base: tl.tensor
    page_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor


@triton.jit
def _span(index: tl.tensor, stride: tl.tensor, MULTIPLE: tl.constexpr = ALIGNMENT) -> tl.tensor:
    # Rounding the stride changes nothing, but shows the compiler that it may use 16-byte accesses.
    return index.to(tl.int64) * (stride // MULTIPLE * MULTIPLE)


@triton.jit
def locate_heads(view: HeadsView, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return view.base + _span(tokens, view.token_stride) + _span(heads, view.head_stride)


@triton.jit
def locate_rows(view: HeadsView, rows: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Pointers to `rows`, each `token * GROUP + head in the group`, and which of them exist. Row -1 does not."""
    exists = (rows >= 0) & (rows < view.tokens * GROUP)
    return locate_heads(view, rows // GROUP, kv_head * GROUP + rows % GROUP), exists


@triton.jit
def locate_slots(view: CacheView, slots: tl.tensor, kv_head: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to the cache's `slots`, each `page * PAGE_SIZE + row in the page`."""
    ELEMENT: tl.constexpr = view.base.dtype.element_ty
    MULTIPLE: tl.constexpr = 1 if ELEMENT.is_fp32() else 128 // ELEMENT.primitive_bitwidth
    page = _span(slots // PAGE_SIZE, view.page_stride, MULTIPLE)
    within_head = page + _span(slots % PAGE_SIZE, view.token_stride, MULTIPLE)
    return view.base + _span(kv_head, view.head_stride, MULTIPLE) + within_head


@triton.jit
def channels_of(SIZE: tl.constexpr) -> tl.tuple:
    """A row of channel numbers, padded to a power of two, and which of them exist."""
    channels = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return channels, (channels < SIZE) | (triton.next_power_of_2(SIZE) == SIZE)
