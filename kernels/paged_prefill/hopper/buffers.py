"""Allocates the rings of tiles that `memory` has sized."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.hopper import memory
from paged_prefill.hopper.ring import Ring, make_ring
from paged_prefill.hopper.scalars import SCALARS

SLAB = gl.constexpr(memory.SLAB)
BLOCK_ROWS = gl.constexpr(32)
"""The rows that are gathered or widened in one round of a loop."""


class Rings(NamedTuple):
    jobs: Ring
    query: Ring
    key: Ring
    value: Ring
    relay: gl.tuple
    """Empty unless `Memory.leading_parts`."""
    alarms: gl.tuple
    """Where each warpgroup votes."""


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
