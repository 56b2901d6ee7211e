"""Copies scattered rows into shared memory with cp.async, from one warp."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from paged_prefill.hopper.ring import Ring

ROWS_AT_ONCE = gl.constexpr(16)
ONE_A_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.constexpr_function
def _copy_layout(dtype: gl.dtype, size: int, width: int) -> gl.BlockedLayout:
    elements = 16 if dtype.primitive_bitwidth == 8 and size % 16 == 0 else 8
    lanes = min(width // elements, 8)
    return gl.BlockedLayout([1, elements], [32 // lanes, lanes], [1, 1], [1, 0])


@gluon.jit
def gather_rows(
    ring: Ring, turn: gl.tensor, first_row: gl.tensor, addresses: gl.tensor, FIRST: gl.constexpr, SIDE: gl.constexpr,
    NO_ZERO: gl.constexpr = False,
) -> None:  # fmt: skip
    """Start on ROWS_AT_ONCE rows, from `addresses[FIRST]` on. Address 0, and channels past the head, give zeros."""
    DTYPE: gl.constexpr = ring.parts[0].dtype
    SLAB: gl.constexpr = SIDE.loaded_slab
    LAYOUT: gl.constexpr = _copy_layout(DTYPE, SIDE.size, SLAB)
    picked = gl.gather(addresses, FIRST + gl.arange(0, ROWS_AT_ONCE, gl.SliceLayout(1, LAYOUT)), 0)
    rows = gl.multiple_of(picked.to(gl.pointer_type(DTYPE)), 16)[:, None]
    for part in gl.static_range(len(SIDE.parts)):
        for slab in gl.static_range(SIDE.widths[part] // SLAB):
            channels = SIDE.starts[part] + slab * SLAB + gl.arange(0, SLAB, gl.SliceLayout(0, LAYOUT))[None, :]
            wanted = (picked[:, None] != 0) | NO_ZERO
            if SIDE.starts[part] + (slab + 1) * SLAB > SIDE.size:
                wanted &= channels < SIDE.size
            destination = ring.block(turn, part, first_row // ROWS_AT_ONCE, slab, ROWS_AT_ONCE, SLAB)
            async_copy.async_load(destination, rows + channels, wanted)


@gluon.jit
def prefetch_rows(addresses: gl.tensor, BYTES: gl.constexpr) -> None:
    """Start rows on their way to L2 while their buffer is still in use. Address 0 is skipped."""
    ASSEMBLY: gl.constexpr = "{ .reg .pred p; setp.ne.b64 p, $1, 0; @p prefetch.global.L2 [$2]; mov.b32 $0, 0; }"
    for line in gl.static_range(0, BYTES, 128):
        gl.inline_asm_elementwise(ASSEMBLY, "=r,l,l", [addresses, addresses + line], gl.int32, is_pure=False, pack=1)
