"""What a warpgroup carries through a job."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.core.jobs import Job
from paged_prefill.core.layer import Layer, Scoring
from paged_prefill.core.softmax import NOTHING_SEEN
from paged_prefill.hopper.buffers import Rings
from paged_prefill.hopper.registers import (
    ROWS,
    accumulator_layout,
    lane_sums,
)
from paged_prefill.plan.tables import Rows


class Task(NamedTuple):
    """A warpgroup's share of a job. Step n is the rings' turn `last_turn - n`."""

    job: Job
    rows: Rows
    query: gl.tuple
    """What `take_query` keeps in registers."""
    query_turn: gl.tensor
    scoring: Scoring
    layer: Layer
    rings: Rings
    alarm: gl.shared_memory_descriptor
    last_turn: gl.tensor
    outlets: gl.tuple
    """The ring through which the other warpgroup gets the weights, if it needs them."""
    key_tiles: gl.tensor


class State(NamedTuple):
    """Where the pass stands after a tile's softmax. That tile is not yet part of `sums` or `totals`."""

    weights: gl.tensor
    """As `pack_pairs` leaves them."""
    added: gl.tensor
    """Their `lane_sums`."""
    sums: gl.tuple
    """For each part of the values."""
    totals: gl.tensor
    top: gl.tensor
    raised: gl.tensor
    """Whether `top` may differ from the last tile's."""


@gluon.jit
def blank_state(task: Task, T: gl.constexpr) -> State:
    values = task.rings.value.parts
    blank = gl.zeros([ROWS, T.keys], gl.float32, accumulator_layout(T.keys))
    sums: gl.tuple = ()
    for part in gl.static_range(len(values)):
        sums += (gl.zeros([ROWS, values[part].shape[2]], gl.float32, accumulator_layout(values[part].shape[2])),)
    top = gl.full([ROWS], NOTHING_SEEN, gl.float32, task.rows.visible_end.type.layout)
    return State(blank.to(gl.int32), lane_sums(blank), sums, lane_sums(blank), top, gl.to_tensor(False))
