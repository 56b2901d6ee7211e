"""Divides shared memory among queries, keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.geometry import LARGEST_HEAD
from paged_prefill.hopper.ring import Ring, make_ring
from paged_prefill.hopper.scalars import SCALARS
from paged_prefill.tiling import WARPGROUP_ROWS, Tiling

TILE_BYTES = 224 << 10
"""The rest of the 227 KiB holds barriers, jobs and scales."""
SLAB = gl.constexpr(64)
"""The 16-bit channels that fill the 128 bytes of the swizzle. No buffer is narrower."""
MOST_STAGED = 4


class Rings(NamedTuple):
    jobs: Ring
    query: Ring
    key: Ring
    value: Ring


@dataclass(frozen=True)
class Side:
    """The buffers of keys or of values, or of queries."""

    size: int
    parts: tuple[int, ...]
    """The channels in each part. Tiles are powers of two, so a head of 192 is multiplied as 128 and 64."""
    rows: int
    stages: int
    gathered: bool
    """Whether rows come one by one with cp.async, and not with TMA."""
    staged: int = 0
    """Buffers in which an 8-bit cache waits to be widened."""

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(max(part, SLAB.value) for part in self.parts)

    @property
    def starts(self) -> tuple[int, ...]:
        return tuple(sum(self.parts[:part]) for part in range(len(self.parts)))

    @property
    def loaded_slab(self) -> int:
        """The channels that come from the cache in one piece."""
        return min(2 * SLAB.value, *self.widths) if self.staged else SLAB.value

    @property
    def loaded_bytes(self) -> int:
        return self.rows * sum(self.widths) * (1 if self.staged else 2)


@dataclass(frozen=True)
class Memory:
    queries: Side
    keys: Side
    values: Side
    halves: bool
    """Whether both warpgroups take the same rows, each for half of the values' channels."""


def _parts(size: int, finest: int) -> tuple[int, ...]:
    padded = -(-size // finest) * finest
    parts = tuple(1 << bit for bit in reversed(range(padded.bit_length())) if padded >> bit & 1)
    return parts if len(parts) <= 2 else (2 * parts[0],)


def divide_memory(tiling: Tiling, quantised: bool, gathers: bool) -> Memory:
    halves = tiling.value_size == LARGEST_HEAD
    key_parts = _parts(tiling.head_size, 32)
    value_parts = (LARGEST_HEAD // 2,) * 2 if halves else _parts(tiling.value_size, SLAB.value)
    query = Side(tiling.head_size, key_parts, WARPGROUP_ROWS, tiling.rows // WARPGROUP_ROWS, gathered=True)
    key_bytes, value_bytes = 2 * tiling.keys * sum(query.widths), 2 * tiling.keys * sum(value_parts)
    pair, free = key_bytes + value_bytes, TILE_BYTES - query.stages * query.loaded_bytes
    if quantised:
        # With fewer than two tiles on their way, memory would idle.
        key_stages, value_stages = 2, 2 if free >= 3 * pair or tiling.x_twov else 1
        staged = min((free - key_stages * key_bytes - value_stages * value_bytes) // (pair // 2), MOST_STAGED)
    else:
        # Keys are held for longer than values, so an odd buffer goes to them.
        value_stages, staged = free // pair, 0
        key_stages = value_stages + (free % pair >= key_bytes)
    keys = Side(tiling.head_size, key_parts, tiling.keys, key_stages, gathers, staged)
    values = Side(tiling.value_size, value_parts, tiling.keys, value_stages, gathers, staged)
    return Memory(query, keys, values, halves)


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
    return make_ring(_allocate(DTYPE, SIDE.stages, SLAB, SIDE), WRITERS, READERS)


@gluon.jit
def make_staging_ring(DTYPE: gl.constexpr, SIDE: gl.constexpr, WRITERS: gl.constexpr, SCALED: gl.constexpr) -> Ring:
    """If SCALED, its last part holds a scale for each row."""
    parts = _allocate(DTYPE, SIDE.staged, SIDE.loaded_slab, SIDE)
    if SCALED:
        parts += (gl.allocate_shared_memory(gl.float32, [SIDE.staged, SIDE.rows], SCALARS),)
    return make_ring(parts, WRITERS, READERS=1)
