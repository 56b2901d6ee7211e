"""A warpgroup's pass over a job's key tiles, from last to first.

The usual online softmax finds every tile's maximum and rescales its sums, which is a third of a step's instructions.
In a *quick* step a row keeps its `top`, and the step only checks that the weights stayed below a limit. A tile that
breaks the limit is taken again. Nothing is dropped or clipped either way.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from paged_prefill.core.jobs import Job
from paged_prefill.core.layer import Layer, Scoring, change_scores
from paged_prefill.core.softmax import NOTHING_SEEN, decay, exact_scale, raise_top, weigh
from paged_prefill.core.visibility import KeyTile, hide_unseen, key_tile
from paged_prefill.hopper.boxes import keys_in_boxes
from paged_prefill.hopper.memory import Rings
from paged_prefill.hopper.registers import (
    ROWS,
    accumulator_layout,
    as_operand,
    column_parts,
    lane_sums,
    pack_pairs,
    rows_like,
    scale_rows,
)
from paged_prefill.hopper.scalars import read_scalar
from paged_prefill.plan.tables import Rows

HEAVIEST = gl.constexpr(2.0**15)
"""float16 ends at 2**16. bfloat16 could go on, but a key that outweighs all others is exact only with weight 1."""
WARY_STEPS = gl.constexpr(8)
"""The steps that are not quick after a tile was too heavy. They cost about as much as taking one more tile again."""


class Task(NamedTuple):
    """A warpgroup's share of a job. Step n is the rings' turn `last_turn - n`."""

    job: Job
    rows: Rows
    query: gl.tuple
    scoring: Scoring
    layer: Layer
    rings: Rings
    alarm: gl.shared_memory_descriptor
    last_turn: gl.tensor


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


@gluon.jit
def _order_copies(M: gl.constexpr) -> None:
    """The tensor cores read what cp.async wrote only after a fence."""
    if M.keys.gathered and M.keys.staged == 0:
        fence_async_shared()


@gluon.jit
def _start_scores(task: Task, turn: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> gl.base_value:
    _order_copies(M)
    scores = gl.zeros([ROWS, T.keys], gl.float32, accumulator_layout(T.keys))
    for part in gl.static_range(len(task.query)):
        keys = task.rings.key.buffer(turn, part).slice(0, M.keys.parts[part], 1).permute((1, 0))
        scores = warpgroup_mma(task.query[part], keys, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def start_values(state: State, task: Task, turn: gl.tensor, M: gl.constexpr) -> gl.tuple:
    """Start adding the tile's weighted values to the sums. Returns them and the operands, all to be waited for."""
    values = task.rings.value
    operands: gl.tuple = ()
    for part in gl.static_range(len(state.sums)):
        operands += (as_operand(state.weights, state.sums[part], values.parts[0].dtype),)
    values.wait(turn)
    _order_copies(M)
    sums: gl.tuple = ()
    for part in gl.static_range(len(state.sums)):
        sums += (warpgroup_mma(operands[part], values.buffer(turn, part), state.sums[part], is_async=True),)
    return sums + operands


@gluon.jit
def _columns(tile: KeyTile, MAY_END_EARLY: gl.constexpr, M: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Two numbers that add up to each column's key."""
    if MAY_END_EARLY and not M.keys.gathered:
        columns, origin = keys_in_boxes(tile, T)[None, :], 0
    else:
        fixed, of_lane = column_parts(T.keys)
        columns, origin = fixed[None, :], tile.first_key + of_lane[None, :]
    return columns, origin


@gluon.jit
def _rescaled(state: State, sums: gl.tuple, totals: gl.tensor, top: gl.tensor) -> gl.tuple:
    factor = decay(state.top, top)
    scaled: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        scaled += (scale_rows(sums[part], factor),)
    return scaled, scale_rows(totals, factor)


@gluon.jit
def _take_alone(state: State, task: Task, step: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> State:
    """Replace the state's tile, if any, by this one, with no other product under way."""
    tile, scale = key_tile(task.job, step, T), task.scoring.scale
    scores = _start_scores(task, task.last_turn - step, M, T)
    columns, origin = _columns(tile, True, M, T)
    if M.keys.gathered:
        scores = warpgroup_mma_wait(0, deps=[scores])
    else:
        scores, columns = warpgroup_mma_wait(0, deps=[scores, columns])
    scores = change_scores(scores, columns, origin, task.rows.position, task.scoring, task.layer)
    scores = hide_unseen(scores, columns, origin, task.rows, tile, T)
    top = raise_top(scores, state.top, scale)
    weights = weigh(scores, top, exact_scale(top, scale))
    sums, totals = _rescaled(state, state.sums, state.totals, top)
    return State(pack_pairs(weights, task.rings.value.parts[0].dtype), lane_sums(weights), sums, totals, top)


@gluon.jit
def _step(
    state: State, task: Task, step: gl.tensor, scales: gl.tensor, QUICK: gl.constexpr, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Weigh the next tile while the last one's values are multiplied. Also returns whether it was too heavy."""
    PARTS: gl.constexpr = len(state.sums)
    rings, turn, tile, top = task.rings, task.last_turn - step, key_tile(task.job, step, T), state.top
    scores = _start_scores(task, turn, M, T)
    # A release costs a barrier, which is free here: the second product has to wait for the first in any case.
    rings.key.release(turn - 1)
    totals = state.totals + state.added
    products = start_values(state, task, turn - 1, M)
    scores = warpgroup_mma_wait(PARTS, deps=[scores])
    columns, origin = _columns(tile, T.open_prefix and not QUICK, M, T)
    scores = change_scores(scores, columns, origin, task.rows.position, task.scoring, task.layer)
    if not QUICK:
        if tile.masked:
            scores = hide_unseen(scores, columns, origin, task.rows, tile, T)
        top = raise_top(scores, top, task.scoring.scale)
        scales = exact_scale(top, task.scoring.scale)
    weights = weigh(scores, top, scales)
    added = lane_sums(weights)
    # Rows that see nothing may hold any query, and must not send the others down the slow path.
    too_heavy = ~(added <= HEAVIEST) & rows_like(task.rows.visible_end > 0, added.type.layout)
    cells = gl.reshape(gl.where(too_heavy, 0, 1), [4 * ROWS])
    # This wait is a loop, which ptxas will not move the next one across. Otherwise it would put the softmax last.
    rings.key.wait(turn + 1, pred=step > 0)
    done = warpgroup_mma_wait(0, deps=(weights, added) + products)  # noqa: RUF005
    weights, added, sums, alarmed = done[0], done[1], done[2 : 2 + PARTS], False
    if QUICK:
        # Every lane writes the turn to one of two cells: the cheapest vote, since it shares the release's barrier.
        task.alarm.scatter(gl.zeros_like(cells) + turn, cells, 0)
    rings.value.release(turn - 1)
    if QUICK:
        alarmed = read_scalar(task.alarm, 0) == turn
    else:
        sums, totals = _rescaled(state, sums, totals, top)
    return State(pack_pairs(weights, rings.value.parts[0].dtype), added, sums, totals, top), alarmed


@gluon.jit
def weigh_tiles(task: Task, M: gl.constexpr, T: gl.constexpr) -> State:
    """Run the job up to its last product. It still holds the last tile's keys and values."""
    job, keys, values = task.job, task.rings.key, task.rings.value.parts
    blank = gl.zeros([ROWS, T.keys], gl.float32, accumulator_layout(T.keys))
    sums: gl.tuple = ()
    for part in gl.static_range(len(values)):
        sums += (gl.zeros([ROWS, values[part].shape[2]], gl.float32, accumulator_layout(values[part].shape[2])),)
    top = gl.full([ROWS], NOTHING_SEEN, gl.float32, task.rows.visible_end.type.layout)
    state = State(blank.to(gl.int32), lane_sums(blank), sums, lane_sums(blank), top)

    step, wary_steps = job.steps - 1, 0
    keys.wait(task.last_turn - step)
    untaken = gl.to_tensor(True)
    while untaken:
        state = _take_alone(state, task, step, M, T)
        keys.wait(task.last_turn - step + 1, pred=step > 0)
        untaken = gl.to_tensor(False)
        # A quick step's result depends on the other rows of the tile.
        wary_until = 0 if T.batch_invariant else step - wary_steps
        wary_steps = gl.minimum(gl.maximum(4 * wary_steps, WARY_STEPS), job.steps)
        while (step > 0) & ~untaken:
            if T.batch_invariant or (step > wary_until) | key_tile(job, step - 1, T).masked:
                step -= 1
                state, _ = _step(state, task, step, None, False, M, T)
            else:
                scales, clear = exact_scale(state.top, task.scoring.scale), gl.to_tensor(True)
                while (step > 0) & ~untaken & clear:
                    step -= 1
                    state, untaken = _step(state, task, step, scales, True, M, T)
                    if T.windowed:
                        clear = ~key_tile(job, step - 1, T).masked
    return state
