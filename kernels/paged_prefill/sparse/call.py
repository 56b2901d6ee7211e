"""One call's arguments, checked and put in the order in which the kernels take them."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver

from paged_prefill.cache import ROW_ALIGNMENT
from paged_prefill.checks import check_device, check_fp8, check_indices, check_view
from paged_prefill.geometry import DTYPES, FP8_DTYPES
from paged_prefill.launch import INTERPRETED

BLOCK = 128
"""The keys in a block, which is also a page."""
HEAD_SIZES = (64, 128)
AMD_FP8_DTYPES = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
MOST_PAGES = 1 << 23
"""A page and a count of its keys share an int32."""


@dataclass(frozen=True)
class Shape:
    """Everything that specialises the kernels."""

    group: int
    kv_heads: int
    head_size: int
    topk: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    key_stride: int
    """From one key of a page to the next."""
    scales: str
    """What has a scale of its own: "none", "tensor" or "token"."""
    device: torch.device

    @property
    def quantised(self) -> bool:
        return self.cache_dtype != self.dtype


class Call(NamedTuple):
    shape: Shape
    tokens: int
    pages: int
    picks: tuple
    """The fields of `Picks`."""
    cache: tuple
    """The arguments of `view_cache`."""
    query: tuple
    """Like `output`, a tensor with its token stride and its head stride."""
    output: tuple
    scale: float
    """For exponents of 2."""


@functools.cache
def chip_of(device: torch.device) -> int | str:
    """Such as 90 or "gfx942". It is 0 under the interpreter."""
    return 0 if INTERPRETED else driver.active.get_current_target().arch


def _scale_arguments(kv_cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None) -> tuple[str, tuple]:
    if k_scale is None and v_scale is None:
        return "none", (None, 0, 0) * 2
    if k_scale is None or v_scale is None:
        raise ValueError("k_scale and v_scale must be given together")
    if kv_cache.itemsize != 1:
        raise ValueError(f"a kv_cache in {kv_cache.dtype} takes no k_scale or v_scale")
    kv_heads, slots, scalar = kv_cache.shape[1], kv_cache.shape[0] * BLOCK, k_scale.numel() == 1
    for name, scales in ("k_scale", k_scale), ("v_scale", v_scale):
        if scales.dtype != torch.float32 or scales.device != kv_cache.device:
            raise ValueError(f"{name} must be float32 on {kv_cache.device}, not {scales.dtype} on {scales.device}")
        per_token = scales.dim() == 2 and scales.shape[0] == kv_heads and scales.shape[1] >= slots
        if not (scales.numel() == 1 if scalar else per_token):
            raise ValueError(
                f"k_scale and v_scale must both be scalars or both [{kv_heads}, at least {slots}], "
                f"but {name} is {list(scales.shape)}"
            )
    if scalar:
        return "tensor", (k_scale, 0, 0, v_scale, 0, 0)
    return "token", (k_scale, *k_scale.stride(), v_scale, *v_scale.stride())


def _check_requests(
    block_table: Tensor, cu_seqlens_q: Tensor, seq_lens: Tensor, prefix_lens: Tensor, device: torch.device
) -> int:
    check_indices("cu_seqlens_q", cu_seqlens_q, 1, torch.int32, device)
    requests = cu_seqlens_q.shape[0] - 1
    if requests < 0:
        raise ValueError("cu_seqlens_q must have one entry more than there are requests, but is empty")
    rows = ("block_table", block_table, 2), ("seq_lens", seq_lens, 1), ("prefix_lens", prefix_lens, 1)
    for name, indices, axes in rows:
        check_indices(name, indices, axes, torch.int32, device)
        if indices.shape[0] < requests:
            raise ValueError(f"cu_seqlens_q has {requests} requests, but {name} only {indices.shape[0]}")
    return requests


def describe_call(
    q: Tensor, kv_cache: Tensor, topk_idx: Tensor, block_table: Tensor, cu_seqlens_q: Tensor, seq_lens: Tensor,
    prefix_lens: Tensor, num_kv_heads: int, sm_scale: float, output: Tensor, k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> Call:  # fmt: skip
    device = q.device
    check_device(device)
    if q.dim() != 3:
        raise ValueError(f"q must have shape [tokens, heads, head size], not {list(q.shape)}")
    tokens, heads, head_size = q.shape
    if q.dtype not in DTYPES:
        raise ValueError(f"q must be bfloat16 or float16, not {q.dtype}")
    if head_size not in HEAD_SIZES:
        raise ValueError(f"q must have a head size in {HEAD_SIZES}, not {head_size}")
    if min(heads, num_kv_heads) <= 0 or heads % num_kv_heads:
        raise ValueError(f"q's {heads} heads must be a positive multiple of num_kv_heads ({num_kv_heads})")
    if not 0 < sm_scale < math.inf:
        raise ValueError(f"sm_scale must be positive and finite, not {sm_scale}")
    if topk_idx.dtype != torch.int32 or topk_idx.device != device:
        raise ValueError(f"topk_idx must be torch.int32 on {device}, not {topk_idx.dtype} on {topk_idx.device}")
    picked = topk_idx.shape
    if len(picked) != 3 or picked[0] != num_kv_heads or picked[1] < tokens or picked[2] == 0:
        raise ValueError(
            f"topk_idx must have shape [{num_kv_heads}, at least {tokens}, at least 1], not {list(picked)}"
        )
    allowed = q.dtype, *FP8_DTYPES, *(AMD_FP8_DTYPES if isinstance(chip_of(device), str) else ())
    if kv_cache.dtype not in allowed:
        raise ValueError(f"kv_cache must be one of {allowed}, not {kv_cache.dtype}")
    check_fp8(kv_cache.dtype)
    cell = num_kv_heads, BLOCK, 2 * head_size
    check_view("kv_cache", kv_cache, cell, kv_cache.dtype, device, ROW_ALIGNMENT // kv_cache.itemsize)
    pages, (page_stride, head_stride, key_stride, _) = kv_cache.shape[0], kv_cache.stride()
    if pages > MOST_PAGES:
        raise ValueError(f"kv_cache must have at most {MOST_PAGES} pages, not {pages}")
    scaled, scales = _scale_arguments(kv_cache, k_scale, v_scale)
    group = heads // num_kv_heads
    shape = Shape(group, num_kv_heads, head_size, picked[2], q.dtype, kv_cache.dtype, key_stride, scaled, device)
    check_view("q", q, (heads, head_size), q.dtype, device)
    check_view("output", output, (heads, head_size), q.dtype, device)
    if output.shape[0] != tokens:
        raise ValueError(f"q has {tokens} tokens, but output {output.shape[0]}")
    requests = _check_requests(block_table, cu_seqlens_q, seq_lens, prefix_lens, device)
    table = block_table, block_table.stride(0), block_table.shape[1], pages
    return Call(
        shape,
        tokens,
        pages,
        (topk_idx, *topk_idx.stride(), *table, cu_seqlens_q, requests, seq_lens, prefix_lens),
        (kv_cache, page_stride, head_stride, *scales),
        (q, *q.stride()[:2]),
        (output, *output.stride()[:2]),
        sm_scale * math.log2(math.e),
    )
