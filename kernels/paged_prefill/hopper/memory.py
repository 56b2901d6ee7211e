"""Divides shared memory and registers among queries, keys and values."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from paged_prefill.core.layer import Layer
from paged_prefill.geometry import FP8_DTYPES, LARGEST_HEAD, PAGE_MULTIPLE, Geometry
from paged_prefill.tiling import WARPGROUP_ROWS, Tiling

TILE_BYTES = 224 << 10
"""The rest of the 227 KiB holds barriers and jobs."""
SCALE_BYTES = 4 << 10
SLAB = 64
"""The 16-bit channels that fill the 128 bytes of the swizzle. No buffer is narrower."""
MOST_STAGED = 4


@dataclass(frozen=True)
class Side:
    """The buffers of keys or of values, or of queries."""

    size: int
    rows: int
    parts: tuple[int, ...]
    """The channels in each part. Tiles are powers of two, so a head of 192 is multiplied as 128 and 64."""
    starts: tuple[int, ...]
    widths: tuple[int, ...]
    """Of the parts' buffers."""
    loaded_slab: int
    """The channels that are loaded in one piece."""
    loaded_bytes: int
    stages: int = 0
    staged: int = 0
    """Buffers in which an 8-bit cache waits to be widened."""


@dataclass(frozen=True)
class Memory:
    queries: Side
    keys: Side
    values: Side
    leading_parts: int
    """If not 0, both warpgroups take the same rows. One finds the weights, sums this many parts of the values, and
    passes the weights on to the other, which sums the rest."""
    parts_in_registers: int
    """Of the queries. That spares shared memory a third of its reads in the first product: 5% on long prompts."""
    fp8_terms: int
    """If not 0, keys stay in fp8 and are multiplied by this many fp8 terms of each query."""
    gathers_edges: bool
    """Whether a tile that ends within a run comes by cp.async. TMA would move its keys to other columns, away from
    their scales, and so change the order of sums."""
    gathers_all: bool
    """Whether every tile does, since a run is too short for a TMA box."""
    one_loader: bool
    """Whether a token's key and value are loaded at the same moment. Apart, short rows waste memory's bandwidth."""
    rotates_in_place: bool
    """Whether four warps apply RoPE to keys. In an 8-bit cache, the warps that widen them do."""
    awaits_votes: bool
    """Whether values are left unloaded where skip-softmax drops them."""


def _parts(size: int, finest: int, widest: int) -> tuple[int, ...]:
    padded = -(-size // finest) * finest
    parts = tuple(1 << bit for bit in reversed(range(padded.bit_length())) if padded >> bit & 1)
    parts = parts if len(parts) <= 2 else (2 * parts[0],)
    return parts if parts[0] <= widest else (widest,) * (parts[0] // widest)


def _side(size: int, rows: int, parts: tuple[int, ...], itemsize: int) -> Side:
    widths = tuple(max(part, SLAB) for part in parts)
    slab = min(2 * SLAB // itemsize, *widths)
    return Side(size, rows, parts, (0, *accumulate(parts[:-1])), widths, slab, rows * sum(widths) * itemsize)


def _count_stages(
    keys: Side, values: Side, free: int, itemsize: int, fp8_terms: int, rotates: bool
) -> tuple[Side, Side]:
    pair = keys.loaded_bytes + values.loaded_bytes
    if itemsize == 2:
        # Keys are held for longer than values, so an odd buffer goes to them. RoPE holds them for a step more.
        value_stages = free // pair - (rotates and free // pair > 2)
        key_stages = value_stages + min((free - value_stages * pair) // keys.loaded_bytes, 1 + rotates)
        return replace(keys, stages=key_stages), replace(values, stages=value_stages)
    if fp8_terms:
        value_stages = 3 if fp8_terms == 1 and values.size <= 128 else 2
        free -= 2 * value_stages * values.loaded_bytes
        staged = min(free // pair, MOST_STAGED)
        key_stages = min((free - staged * values.loaded_bytes) // keys.loaded_bytes, staged + 2)
        return replace(keys, stages=key_stages), replace(values, stages=value_stages, staged=staged)
    # With fewer than two tiles on their way, memory would idle.
    value_stages = 2 if free >= 6 * pair else 1
    staged = min((free - 4 * keys.loaded_bytes - 2 * value_stages * values.loaded_bytes) // pair, MOST_STAGED)
    return replace(keys, stages=2, staged=staged), replace(values, stages=value_stages, staged=staged)


def divide_memory(tiling: Tiling, geometry: Geometry, layer: Layer) -> Memory:
    scaled, rotates = layer.token_scales is not None, layer.rope_turns is not None
    itemsize, gathers_all = geometry.cache_dtype.itemsize, tiling.run < PAGE_MULTIPLE
    gathers_edges = gathers_all or tiling.batch_invariant or scaled or tiling.pattern is not None
    splits_exactly = geometry.cache_dtype in FP8_DTYPES and geometry.dtype == torch.bfloat16 and not (scaled or rotates)
    fp8_terms = 1 if tiling.fp8_queries else 2 if splits_exactly else 0
    # To widen or rotate takes sixteen warps, and then ptxas refuses a product wider than 128.
    sixteen_warps = itemsize == 1 or rotates
    widest = 128 if sixteen_warps else 256
    key_parts, value_parts = _parts(tiling.head_size, 32, widest), _parts(tiling.value_size, SLAB, widest)
    if tiling.value_size < LARGEST_HEAD:
        query_fits = tiling.head_size <= 128 and not (sixteen_warps and gathers_edges)
        leading_parts, parts_in_registers = 0, len(key_parts) * query_fits
    elif itemsize == 1:
        leading_parts, parts_in_registers = 2, 1
    else:
        key_parts, value_parts, leading_parts, parts_in_registers = (128, 256, 128), (128, 128, 256), 1, 2

    queries = replace(_side(tiling.head_size, WARPGROUP_ROWS, key_parts, 2), stages=tiling.rows // WARPGROUP_ROWS)
    keys = _side(tiling.head_size, tiling.keys, key_parts, itemsize)
    values = _side(tiling.value_size, tiling.keys, value_parts, itemsize)
    free = TILE_BYTES - queries.stages * queries.loaded_bytes - scaled * SCALE_BYTES
    keys, values = _count_stages(keys, values, free, itemsize, fp8_terms, rotates)
    one_loader = max(keys.size, values.size) * itemsize <= 128 and not scaled
    awaits_votes = layer.skip_factor is not None and itemsize == 2 and not (gathers_edges or one_loader)
    return Memory(
        queries, keys, values, leading_parts, parts_in_registers, fp8_terms, gathers_edges, gathers_all, one_loader,
        rotates and itemsize == 2, awaits_votes,
    )  # fmt: skip
