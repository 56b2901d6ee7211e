"""With skip-softmax, tells the loader which tiles' values no warpgroup wants. Loading them would set the pace."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from paged_prefill.hopper.buffers import Rings
from paged_prefill.hopper.registers import WARPGROUPS
from paged_prefill.hopper.scalars import SCALARS, read_scalar, write_scalar

REMEMBERED_TURNS = gl.constexpr(8)
"""More than the loader can be ahead by."""
SIFTED_STEPS = gl.constexpr(6)
"""After a negligible tile, this many are expected to be negligible too."""


@gluon.jit
def make_verdicts() -> gl.shared_memory_descriptor:
    """[turn, warpgroup]: the turn, if that warpgroup skips it."""
    cells = gl.allocate_shared_memory(gl.int32, [REMEMBERED_TURNS * WARPGROUPS], SCALARS)
    cells.store(gl.full(cells.shape, -1, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    return cells._reinterpret(shape=[REMEMBERED_TURNS, WARPGROUPS])


@gluon.jit
def decline(rings: Rings, turn: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    """Call it before the turn's keys are released."""
    if len(rings.verdicts) > 0:
        write_scalar(rings.verdicts[0].index(turn % REMEMBERED_TURNS), WARPGROUP, turn)


@gluon.jit
def all_declined(rings: Rings, turn: gl.tensor) -> gl.tensor:
    cells = rings.verdicts[0].index(turn & (REMEMBERED_TURNS - 1))
    return (read_scalar(cells, 0) == turn) & (read_scalar(cells, 1) == turn)


@gluon.jit
def await_verdicts(rings: Rings, turn: gl.tensor) -> None:
    mbarrier.wait(rings.key.freed.index(rings.key.stage(turn)), rings.key.lap(turn))
