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
    parcels = room._reinterpret(gl.int32, [STAGES, 2 * ROWS, 16], PLAIN)
    return make_ring((parcels, gl.allocate_shared_memory(gl.int32, [STAGES, 1], SCALARS)), WRITERS=1, READERS=1)


@gluon.jit
def _parcel(weights: gl.tensor, added: gl.tensor, top: gl.tensor) -> gl.tensor:
    """Eight numbers for each row and lane. They travel as one tensor, since every further store costs a barrier."""
    pairs, _ = gl.split(gl.reshape(weights, [ROWS, 4, 4, 2]))
    pairs = gl.reshape(gl.permute(pairs, (0, 2, 1)), [ROWS, 16])
    rest = gl.join(added, gl.broadcast(rows_like(top, added.type.layout), added)[0])
    rest = gl.reshape(gl.join(rest, rest), [ROWS, 16]).to(gl.int32, bitcast=True)
    both = gl.join(pairs, gl.convert_layout(rest, pairs.type.layout, assert_trivial=True))
    return gl.reshape(gl.permute(both, (2, 0, 1)), [2 * ROWS, 16])


@gluon.jit
def pass_on(
    weights: gl.tensor, added: gl.tensor, top: gl.tensor, raised: gl.tensor, relay: Ring, turn: gl.tensor
) -> None:
    """Call it once the turn's values are in. They have no more buffers than this ring, so its buffer is free too."""
    relay.buffer(turn).store(_parcel(weights, added, top))
    write_scalar(relay.buffer(turn, 1), 0, raised.to(gl.int32))
    mbarrier.arrive(relay.filled.index(relay.stage(turn)))


@gluon.jit
def take_over(weights: gl.tensor, added: gl.tensor, top: gl.tensor, relay: Ring, turn: gl.tensor) -> gl.tuple:
    """What was passed on, in the layouts of these earlier values, but with a top for each lane."""
    relay.wait(turn)
    parcel = relay.buffer(turn).load(_parcel(weights, added, top).type.layout)
    raised = read_scalar(relay.buffer(turn, 1), 0) != 0
    pairs, rest = gl.split(gl.permute(gl.reshape(parcel, [2, ROWS, 16]), (1, 2, 0)))
    pairs = gl.permute(gl.reshape(pairs, [ROWS, 4, 4]), (0, 2, 1))
    rest, _ = gl.split(gl.reshape(rest.to(gl.float32, bitcast=True), [ROWS, 4, 2, 2]))
    new_added, tops = gl.split(rest)
    return (
        gl.convert_layout(gl.reshape(gl.join(pairs, pairs), weights.shape), weights.type.layout, assert_trivial=True),
        gl.convert_layout(new_added, added.type.layout, assert_trivial=True),
        tops,
        raised,
    )
