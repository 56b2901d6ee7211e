"""The cheapest vote within a warpgroup: every lane writes the turn to a cell, and the next barrier makes it seen."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.hopper.registers import WARPGROUPS
from paged_prefill.hopper.scalars import SCALARS, read_scalar

TOO_HEAVY, ABSTAINS, NEEDED, NEGLIGIBLE = map(gl.constexpr, range(4))


@gluon.jit
def make_alarms() -> gl.tuple:
    alarms: gl.tuple = ()
    for _ in gl.static_range(WARPGROUPS):
        never = gl.full([4], -1, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        alarms += (gl.allocate_shared_memory(gl.int32, [4], SCALARS, never),)
    return alarms


@gluon.jit
def vote(alarm: gl.shared_memory_descriptor, turn: gl.tensor, cells: gl.tensor) -> None:
    alarm.scatter(gl.zeros_like(cells) + turn, cells, 0)


@gluon.jit
def any_voted(alarm: gl.shared_memory_descriptor, turn: gl.tensor, CELL: gl.constexpr) -> gl.tensor:
    return read_scalar(alarm, CELL) == turn
