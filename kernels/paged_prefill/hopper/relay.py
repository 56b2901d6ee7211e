"""Passes a tile's weights from the warpgroup that found them to the other, lane for lane."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from paged_prefill.hopper.registers import ROWS, rows_like
from paged_prefill.hopper.ring import Ring, make_ring
from paged_prefill.hopper.scalars import SCALARS, read_scalar, write_scalar

STAGES = gl.constexpr(2)
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def make_relay(room: gl.shared_memory_descriptor) -> Ring:
    """Shared memory is full, so it lies in the `room` of the queries that move to registers when a job begins."""
    cells = room._reinterpret(gl.float32, [STAGES, 8 * ROWS, 4], PLAIN)
    return make_ring((cells, gl.allocate_shared_memory(gl.int32, [STAGES, 1], SCALARS)), WRITERS=1, READERS=1)


@gluon.jit
def _cell(relay: Ring, turn: gl.tensor, CELL: gl.constexpr) -> gl.shared_memory_descriptor:
    """`[rows, 4]`: a number for each row and lane."""
    return relay.parts[0]._reinterpret(shape=[8 * STAGES, ROWS, 4]).index(8 * relay.stage(turn) + CELL)


@gluon.jit
def _weights_cell(relay: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return relay.parts[0]._reinterpret(gl.int32, [2 * STAGES, ROWS, 16], PLAIN).index(2 * relay.stage(turn) + 1)


@gluon.jit
def _pairs(weights: gl.tensor) -> gl.tensor:
    """The used half of what `pack_pairs` makes, with each lane's numbers side by side."""
    used, _ = gl.split(gl.reshape(weights, [ROWS, 4, 4, 2]))
    return gl.reshape(gl.permute(used, (0, 2, 1)), [ROWS, 16])


@gluon.jit
def pass_on(
    weights: gl.tensor, added: gl.tensor, top: gl.tensor, raised: gl.tensor, relay: Ring, turn: gl.tensor
) -> None:
    filled = relay.reserve(turn)
    _weights_cell(relay, turn).store(_pairs(weights))
    _cell(relay, turn, 0).store(added)
    _cell(relay, turn, 1).store(rows_like(top, added.type.layout) + gl.zeros_like(added))
    write_scalar(relay.buffer(turn, 1), 0, raised.to(gl.int32))
    mbarrier.arrive(filled)


@gluon.jit
def take_over(weights: gl.tensor, added: gl.tensor, top: gl.tensor, relay: Ring, turn: gl.tensor) -> gl.tuple:
    """What was passed on, in the layouts of these earlier values."""
    relay.wait(turn)
    pairs = _weights_cell(relay, turn).load(_pairs(weights).type.layout)
    new_added = _cell(relay, turn, 0).load(added.type.layout)
    new_top = gl.max(_cell(relay, turn, 1).load(added.type.layout), 1)
    raised = read_scalar(relay.buffer(turn, 1), 0) != 0
    relay.release(turn)
    used = gl.permute(gl.reshape(pairs, [ROWS, 4, 4]), (0, 2, 1))
    new_weights = gl.convert_layout(gl.reshape(gl.join(used, used), weights.shape), weights.type.layout, True)
    return new_weights, new_added, gl.convert_layout(new_top, top.type.layout, True), raised
