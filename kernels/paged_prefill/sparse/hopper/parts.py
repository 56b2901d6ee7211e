"""Partial results in memory: normalised sums in the queries' type, with a float32 top and total.

Channels are stored in the order in which a lane's registers hold them, so that a warp moves 512 consecutive bytes at a
time with no shuffle. A part is `[head size / 32, group, 32]`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.core.softmax import NOTHING_SEEN, normaliser
from paged_prefill.hopper.registers import ROWS, accumulator_layout, rows_like, scale_rows


class Parts(NamedTuple):
    sums: gl.tensor
    statistics: gl.tensor
    """int64: the bits of a total above those of a top."""


@gluon.constexpr_function
def stored_layout(head_size: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]] + [[0, 64]] * (head_size > 64)
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, head_size])


@gluon.jit
def _reordered(tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """From the accumulator's order of channels to the stored one, or back. It moves no data."""
    swapped = gl.permute(gl.reshape(tile, [ROWS, tile.shape[1] // 32, 4, 4, 2]), (0, 1, 3, 2, 4))
    return gl.convert_layout(gl.reshape(swapped, tile.shape), LAYOUT, assert_trivial=True)


@gluon.jit
def _locate_sums(parts: Parts, part: gl.tensor, members: gl.tensor, S: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = stored_layout(S.head_size)
    channels = gl.arange(0, S.head_size, gl.SliceLayout(0, LAYOUT))[None, :]
    rows = parts.sums + rows_like(part * (S.group * S.head_size) + members * 32, LAYOUT)
    return rows + (channels // 32 * (S.group * 32) + channels % 32)


@gluon.jit
def store_part(
    parts: Parts, part: gl.tensor, members: gl.tensor, exists: gl.tensor, sums: gl.tensor, top: gl.tensor,
    total: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = stored_layout(S.head_size)
    result = _reordered(scale_rows(sums, normaliser(total)).to(parts.sums.dtype.element_ty), LAYOUT)
    gl.store(_locate_sums(parts, part, members, S), result, rows_like(exists, LAYOUT), eviction_policy="evict_first")
    both = total.to(gl.uint32, bitcast=True).to(gl.int64) << 32 | top.to(gl.uint32, bitcast=True).to(gl.int64)
    gl.store(parts.statistics + (part * S.group + members), both, exists)


@gluon.jit
def load_part(parts: Parts, part: gl.tensor, members: gl.tensor, exists: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Normalised sums, top and total. A part that does not exist has no weight."""
    both = gl.load(parts.statistics + (part * S.group + members), exists, 0)
    wanted = rows_like(exists, stored_layout(S.head_size))
    stored = gl.load(_locate_sums(parts, part, members, S), wanted, 0.0, eviction_policy="evict_first")
    top = gl.where(exists, both.to(gl.int32).to(gl.float32, bitcast=True), NOTHING_SEEN)
    total = (both >> 32).to(gl.int32).to(gl.float32, bitcast=True)
    return _reordered(stored, accumulator_layout(S.head_size)), top, total


@gluon.jit
def prefetch_parts(parts: Parts, first: gl.tensor, members: gl.tensor, counts: gl.tensor, S: gl.constexpr) -> None:
    """Start `counts` parts of each token on their way to L2. One of the four lanes that hold its first row does it."""
    ASSEMBLY: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 lane; mov.u32 lane, %laneid; and.b32 lane, lane, 3; setp.eq.b32 p, lane, 0; "
        "setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
    )
    SIZE: gl.constexpr = S.group * S.head_size
    arguments = [(parts.sums + first * SIZE).to(gl.int64), gl.where(members == 0, counts * (2 * SIZE), 0)]
    gl.inline_asm_elementwise(ASSEMBLY, "=r,l,r", arguments, gl.int32, is_pure=False, pack=1)
