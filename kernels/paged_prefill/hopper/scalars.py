"""Integers in shared memory, through which warps tell each other things."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SCALARS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _in_every_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def write_scalar(cells: gl.shared_memory_descriptor, CELL: gl.constexpr, value: gl.tensor) -> None:
    cells.slice(CELL, 1).store(gl.full([1], value, gl.int32, _in_every_thread(gl.num_warps())))


@gluon.jit
def read_scalar(cells: gl.shared_memory_descriptor, CELL: gl.constexpr) -> gl.tensor:
    return gl.sum(cells.slice(CELL, 1).load(_in_every_thread(gl.num_warps())), 0)


@gluon.jit
def hidden_zero(count: gl.tensor) -> gl.tensor:
    """Zero, but the compiler cannot tell: it neither unrolls a loop that this bounds, nor hoists what depends on it."""
    return count >> 31
