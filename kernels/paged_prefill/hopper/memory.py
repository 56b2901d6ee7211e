"""Divides shared memory among queries, keys and values."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.geometry import FP8_DTYPES, LARGEST_HEAD, Geometry
from paged_prefill.hopper.ring import Ring, make_ring
from paged_prefill.hopper.scalars import SCALARS
from paged_prefill.tiling import WARPGROUP_ROWS, Tiling

TILE_BYTES = 224 << 10
"""The rest of the 227 KiB holds barriers and jobs."""
SLAB = gl.constexpr(64)
"""The 16-bit channels that fill the 128 bytes of the swizzle. No buffer is narrower."""
BLOCK_ROWS = gl.constexpr(32)
"""The rows that are gathered or widened in one round of a loop."""
MOST_STAGED = 4
SCALE_BYTES = 4 << 10


class Rings(NamedTuple):
    jobs: Ring
    query: Ring
    key: Ring
    value: Ring
    relay: gl.tuple
    """Empty unless `Memory.leading_parts`."""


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
    one_loader: bool
    """Whether a token's key and value are loaded at the same moment. Apart, short rows waste memory's bandwidth."""


def _parts(size: int, finest: int, widest: int) -> tuple[int, ...]:
    padded = -(-size // finest) * finest
    parts = tuple(1 << bit for bit in reversed(range(padded.bit_length())) if padded >> bit & 1)
    parts = parts if len(parts) <= 2 else (2 * parts[0],)
    return parts if parts[0] <= widest else (widest,) * (parts[0] // widest)


def _side(size: int, rows: int, parts: tuple[int, ...], itemsize: int) -> Side:
    widths = tuple(max(part, SLAB.value) for part in parts)
    slab = min(2 * SLAB.value // itemsize, *widths)
    return Side(size, rows, parts, (0, *accumulate(parts[:-1])), widths, slab, rows * sum(widths) * itemsize)


def divide_memory(tiling: Tiling, geometry: Geometry, scaled: bool) -> Memory:
    """If `scaled`, the cache has a scale for each token."""
    itemsize, gathers_edges = geometry.cache_dtype.itemsize, tiling.batch_invariant or scaled
    relays = tiling.value_size == LARGEST_HEAD
    fp8_keys = geometry.cache_dtype in FP8_DTYPES and not scaled
    fp8_terms = 1 if tiling.fp8_queries else 2 if fp8_keys and geometry.dtype == torch.bfloat16 else 0
    # In a kernel of sixteen warps, ptxas refuses a product wider than 128.
    widest = 128 if itemsize == 1 else 256
    key_parts, value_parts = _parts(tiling.head_size, 32, widest), _parts(tiling.value_size, SLAB.value, widest)
    leading_parts = 0 if not relays else 2 if itemsize == 1 else 1
    if leading_parts == 1:
        key_parts = value_parts = 128, 128, 256

    queries = _side(tiling.head_size, WARPGROUP_ROWS, key_parts, 2)
    queries = replace(queries, stages=tiling.rows // WARPGROUP_ROWS)
    keys = _side(tiling.head_size, tiling.keys, key_parts, itemsize)
    values = _side(tiling.value_size, tiling.keys, value_parts, itemsize)
    free = TILE_BYTES - queries.stages * queries.loaded_bytes - scaled * SCALE_BYTES
    pair = keys.loaded_bytes + values.loaded_bytes
    all_in_registers = tiling.head_size <= 128 and not (itemsize == 1 and gathers_edges)
    parts_in_registers = 3 - leading_parts if relays else len(key_parts) if all_in_registers else 0
    if itemsize == 2:
        # Keys are held for longer than values, so an odd buffer goes to them.
        keys = replace(keys, stages=free // pair + (free % pair >= keys.loaded_bytes))
        values = replace(values, stages=free // pair)
    elif fp8_terms:
        value_stages = 3 if tiling.fp8_queries and values.size <= 128 else 2
        free -= 2 * value_stages * values.loaded_bytes
        staged = min(free // pair, MOST_STAGED)
        keys = replace(keys, stages=min((free - staged * values.loaded_bytes) // keys.loaded_bytes, staged + 2))
        values = replace(values, stages=value_stages, staged=staged)
    else:
        # With fewer than two tiles on their way, memory would idle.
        value_stages = 2 if free >= 6 * pair else 1
        staged = min((free - 4 * keys.loaded_bytes - 2 * value_stages * values.loaded_bytes) // pair, MOST_STAGED)
        keys, values = replace(keys, stages=2, staged=staged), replace(values, stages=value_stages, staged=staged)
    one_loader = max(keys.size, values.size) * itemsize <= 128 and not scaled
    return Memory(queries, keys, values, leading_parts, parts_in_registers, fp8_terms, gathers_edges, one_loader)


@gluon.jit
def _allocate(DTYPE: gl.constexpr, STAGES: gl.constexpr, SLAB: gl.constexpr, SIDE: gl.constexpr) -> gl.tuple:
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(SLAB * BITS // 8, BITS, rank=2)
    parts: gl.tuple = ()
    for part in gl.static_range(len(SIDE.parts)):
        parts += (gl.allocate_shared_memory(DTYPE, [STAGES, SIDE.rows, SIDE.widths[part]], LAYOUT),)
    return parts


@gluon.jit
def make_tile_ring(DTYPE: gl.constexpr, SIDE: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return make_ring(_allocate(DTYPE, SIDE.stages, SLAB if SIDE.staged else SIDE.loaded_slab, SIDE), WRITERS, READERS)


@gluon.jit
def make_staging_ring(DTYPE: gl.constexpr, SIDE: gl.constexpr, SCALED: gl.constexpr) -> Ring:
    """If SCALED, its last part holds a scale for each row."""
    parts = _allocate(DTYPE, SIDE.staged, SIDE.loaded_slab, SIDE)
    if SCALED:
        parts += (gl.allocate_shared_memory(gl.float32, [SIDE.staged, SIDE.rows], SCALARS),)
    return make_ring(parts, WRITERS=1, READERS=1)


@gluon.jit
def scales_of(staging: Ring, turn: gl.tensor, block: gl.tensor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    BLOCKS: gl.constexpr = SIDE.rows // BLOCK_ROWS
    blocks = staging.parts[len(SIDE.parts)]._reinterpret(shape=[SIDE.staged * BLOCKS, BLOCK_ROWS])
    return blocks.index(staging.stage(turn) * BLOCKS + block)
