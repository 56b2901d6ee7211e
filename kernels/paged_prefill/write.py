"""Writes new keys and values into the cache, quantising them if it has 8 bits."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from paged_prefill.cache import KVCache
from paged_prefill.checks import check_device, check_fp8, check_indices, check_view
from paged_prefill.core.layer import head_scale
from paged_prefill.core.precision import largest_value, narrowed
from paged_prefill.core.views import CacheView, HeadsView, channels_of, locate_heads, locate_slots
from paged_prefill.geometry import DTYPES, QUANTISED_DTYPES
from paged_prefill.launch import Launcher, cuda_architecture, entry_point, variant_of

ELEMENTS_PER_PROGRAM = 2048


def write_cache(key: torch.Tensor, value: torch.Tensor, cache: KVCache, slots: torch.Tensor) -> None:
    """Store `key[i]` and `value[i]`, each `[KV heads, head size]`, at `slots[i] = page * page size + row`.

    A slot outside the cache, such as -1, is skipped, and so are tokens past the end of `slots`. An 8-bit cache gets
    them divided by its scales and saturated. Scales for each token are set here, so that no value saturates.
    """
    if cache.keys.dim() != 4:
        raise ValueError(f"cache.keys must be [pages, KV heads, page size, head size], not {list(cache.keys.shape)}")
    pages, kv_heads, page_size, head_size = cache.keys.shape
    stored, device, tokens = cache.keys.dtype, cache.keys.device, slots.shape[0]
    sizes = head_size, cache.values.shape[-1]
    dtype = key.dtype if stored in QUANTISED_DTYPES else stored
    if stored in QUANTISED_DTYPES and dtype not in DTYPES:
        raise ValueError(f"key must be bfloat16 or float16, not {dtype}")
    cache.check(kv_heads, page_size, sizes, stored, device)
    check_indices("slots", slots, 1, torch.int64, device)
    for name, source, size in ("key", key, sizes[0]), ("value", value, sizes[1]):
        check_view(name, source, (kv_heads, size), dtype, device)
        if source.shape[0] < tokens:
            raise ValueError(f"{name} has {source.shape[0]} tokens, but slots has {tokens}")
    scales = cache.scale_arguments()
    launch, rows_per_program = _writer(kv_heads, page_size, sizes, dtype, stored, variant_of(scales), device)
    launch(
        -(-tokens * kv_heads // rows_per_program),
        slots, tokens, pages * page_size,
        key, *key.stride()[:2], value, *value.stride()[:2], *cache.pointer_arguments(), *scales,
    )  # fmt: skip


@functools.cache
def _writer(
    kv_heads: int, page_size: int, sizes: tuple[int, int], dtype: torch.dtype, stored: torch.dtype, variant: object,
    device: torch.device,
) -> tuple[Launcher, int]:  # fmt: skip
    check_device(device)
    check_fp8(stored)
    rows = ELEMENTS_PER_PROGRAM // triton.next_power_of_2(max(sizes))
    return Launcher(_write, kv_heads, page_size, *sizes, rows, cuda_architecture() >= 90), rows


@triton.jit
def _store_rows(
    rows: tl.tensor, cache: CacheView, head_scales: tl.tuple, token_scales: tl.tuple, SIDE: tl.constexpr,
    slots: tl.tensor, heads: tl.tensor, wanted: tl.tensor, PAGE_SIZE: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    STORED: tl.constexpr = cache.base.dtype.element_ty
    if head_scales is not None:
        rows = narrowed(tl.div_rn(rows.to(tl.float32), head_scale(head_scales[SIDE], heads)), STORED)
    if token_scales is not None:
        peaks = tl.max(tl.abs(rows.to(tl.float32)), 1, keep_dims=True)
        scales = tl.maximum(tl.div_rn(peaks, largest_value(STORED)), 2.0**-126)
        tl.store(locate_slots(token_scales[SIDE], slots, heads, PAGE_SIZE), scales, wanted)
        rows = narrowed(tl.div_rn(rows.to(tl.float32), scales), STORED)
    channels, in_head = channels_of(SIZE)
    tl.store(locate_slots(cache, slots, heads, PAGE_SIZE) + channels, rows, wanted & in_head)


@triton.jit
def _load_rows(source: HeadsView, tokens: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    channels, in_head = channels_of(SIZE)
    return tl.load(locate_heads(source, tokens, heads) + channels, (tokens < source.tokens) & in_head, 0.0)


@entry_point(triton.jit, "slots")
def _write(
    slots: tl.tensor, tokens: tl.int32, cache_slots: tl.int64,
    key: tl.tensor, key_token: tl.int64, key_head: tl.int64,
    value: tl.tensor, value_token: tl.int64, value_head: tl.int64,
    keys: tl.tensor, keys_page: tl.int64, keys_head: tl.int64, keys_token: tl.int64,
    values: tl.tensor, values_page: tl.int64, values_head: tl.int64, values_token: tl.int64,
    head_scales: tl.tuple, token_scales: tl.tuple,
    KV_HEADS: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, START_NEXT_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if START_NEXT_EARLY:
        gdc_launch_dependents()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // KV_HEADS, rows % KV_HEADS
    slot = tl.load(slots + token, mask=token < tokens, other=-1)
    new_key = _load_rows(HeadsView(key, tokens, key_token, key_head), token, head, HEAD_SIZE)
    new_value = _load_rows(HeadsView(value, tokens, value_token, value_head), token, head, VALUE_SIZE)
    wanted = (slot >= 0) & (slot < cache_slots)
    key_cache = CacheView(keys, keys_page, keys_head, keys_token)
    value_cache = CacheView(values, values_page, values_head, values_token)
    _store_rows(new_key, key_cache, head_scales, token_scales, 0, slot, head, wanted, PAGE_SIZE, HEAD_SIZE)
    _store_rows(new_value, value_cache, head_scales, token_scales, 1, slot, head, wanted, PAGE_SIZE, VALUE_SIZE)
