"""The cheapest vote within a warpgroup: every lane writes the turn to a cell, and the next barrier makes it seen."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.hopper.scalars import SCALARS, read_scalar, write_scalar

TOO_HEAVY, NEEDED, ABSTAINS = gl.constexpr(0), gl.constexpr(2), gl.constexpr(1)


@gluon.jit
def make_alarm() -> gl.shared_memory_descriptor:
    alarm = gl.allocate_shared_memory(gl.int32, [4], SCALARS)
    write_scalar(alarm, TOO_HEAVY, -1)
    write_scalar(alarm, NEEDED, -1)
    return alarm


@gluon.jit
def vote(alarm: gl.shared_memory_descriptor, turn: gl.tensor, cells: gl.tensor) -> None:
    alarm.scatter(gl.zeros_like(cells) + turn, cells, 0)


@gluon.jit
def any_voted(alarm: gl.shared_memory_descriptor, turn: gl.tensor, CELL: gl.constexpr) -> gl.tensor:
    return read_scalar(alarm, CELL) == turn
