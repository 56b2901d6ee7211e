"""A warpgroup's pass over a job's key tiles, from last to first.

The usual online softmax finds every tile's maximum and rescales its sums, which is a third of a step's instructions.
Only a *careful* step does so here. In a *quick* step a row keeps its `top`, and the step only checks that the weights
stayed below a limit. A tile that breaks the limit is taken again with care. Nothing is dropped or clipped either way.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from paged_prefill.core.jobs import Job
from paged_prefill.core.layer import Layer, Scoring, change_scores
from paged_prefill.core.softmax import NOTHING_SEEN, decay, exact_scale, raise_top, weigh
from paged_prefill.core.visibility import clear_steps_before, key_tile
from paged_prefill.hopper.buffers import Rings
from paged_prefill.hopper.columns import NO_SHIFT, Shift, column_keys, hide_columns, seen_columns, shift_of
from paged_prefill.hopper.query import query_operand
from paged_prefill.hopper.registers import (
    ROWS,
    accumulator_layout,
    as_operand,
    lane_sums,
    pack_pairs,
    rows_like,
    scale_rows,
)
from paged_prefill.hopper.relay import pass_on, take_over
from paged_prefill.hopper.scalars import read_scalar
from paged_prefill.plan.tables import Rows

HEAVIEST = gl.constexpr(2.0**15)
"""float16 ends at 2**16. bfloat16 could go on, but a key that outweighs all others is exact only with weight 1."""
TOLERATED_EXPONENT = gl.constexpr(15.5)
"""If a row keeps its top up to this in careful steps too, its result does not depend on which steps were careful."""
WARY_STEPS = gl.constexpr(16)
"""One tile that is too heavy is chance. After each further one, this many more steps are careful from the start."""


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
def _start_scores(task: Task, turn: gl.tensor, stage: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> gl.base_value:
    scores = gl.zeros([ROWS, T.keys], gl.float32, accumulator_layout(T.keys, 8 if M.fp8_terms else 16))
    # The small term goes first, since in fp8 the tensor cores drop what lies 14 bits below the sum so far.
    for term in gl.static_range(2 if M.fp8_terms == 2 else 1):
        for part in gl.static_range(len(M.keys.parts)):
            query = query_operand(task.query, task.rings.query, task.query_turn, turn, part, term, M)
            keys = task.rings.key.parts[part].index(stage).slice(0, M.keys.parts[part], 1).permute((1, 0))
            scores = warpgroup_mma(query, keys, scores, use_acc=term + part > 0, is_async=True)
    return scores


@gluon.jit
def start_values(state: State, task: Task, turn: gl.tensor, WAITS: gl.constexpr = True) -> gl.tuple:
    """Start adding the tile's weighted values to the sums. Returns them and the operands, all to be waited for."""
    if WAITS:
        task.rings.value.wait(turn)
    if len(task.outlets) > 0:
        pass_on(state.weights, state.added, state.top, state.raised, task.outlets[0], turn)
    values = task.rings.value
    operands: gl.tuple = ()
    for part in gl.static_range(len(state.sums)):
        operands += (as_operand(state.weights, state.sums[part], values.parts[0].dtype),)
    sums: gl.tuple = ()
    for part in gl.static_range(len(state.sums)):
        sums += (warpgroup_mma(operands[part], values.buffer(turn, part), state.sums[part], is_async=True),)
    return sums + operands


@gluon.jit
def _changed(scores: gl.tensor, task: Task, first_key: gl.tensor, shift: Shift, T: gl.constexpr) -> gl.tensor:
    scores = gl.convert_layout(scores, accumulator_layout(T.keys), assert_trivial=True)
    columns, origin = column_keys(first_key, shift, T)
    return change_scores(scores, columns, origin, task.rows.position, task.scoring, task.layer)


@gluon.jit
def _rescaled(sums: gl.tuple, totals: gl.tensor, factors: gl.tensor) -> gl.tuple:
    scaled: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        scaled += (scale_rows(sums[part], factors),)
    return scaled, scale_rows(totals, factors)


@gluon.jit
def _add_tile(state: State, task: Task, turn: gl.tensor, WAITS: gl.constexpr = True) -> gl.tuple:
    """The sums and totals with the state's tile in them."""
    sums = warpgroup_mma_wait(0, deps=start_values(state, task, turn, WAITS))[: len(state.sums)]
    task.rings.value.release(turn)
    return sums, state.totals + state.added


@gluon.jit
def _fence_gathered(rings: Rings, turn: gl.tensor, M: gl.constexpr) -> None:
    """The tensor cores see what cp.async wrote only after a fence. Widened tiles have had theirs."""
    if not M.keys.staged:
        if not M.values.staged:
            rings.value.wait(turn)
        fence_async_shared()


@gluon.jit
def _careful_step(
    state: State, task: Task, step: gl.tensor, follows: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> State:
    """Mask a tile and raise each row's top to its maximum. It `follows` the state's tile, or else replaces it."""
    rings, turn, scale = task.rings, task.last_turn - step, task.scoring.scale
    if M.gathers_edges:
        _fence_gathered(rings, turn, M)
    scores = _start_scores(task, turn, rings.key.stage(turn), M, T)
    sums, totals, tile = state.sums, state.totals, key_tile(task.job, step, T)
    shift = NO_SHIFT if M.gathers_edges else shift_of(tile, T)
    seen = seen_columns(task.rows, tile, shift, T)
    if follows:
        rings.key.release(turn - 1)
        sums, totals = _add_tile(state, task, turn - 1)
    rings.key.wait(turn)  # Already true, but it keeps the work on `seen` under the product.
    scores, seen = warpgroup_mma_wait(0, deps=[scores, seen])
    scores = hide_columns(_changed(scores, task, tile.first_key, shift, T), seen)
    top = raise_top(scores, state.top, scale, TOLERATED_EXPONENT if T.batch_invariant else None)
    weights = weigh(scores, top, exact_scale(top, scale))
    if step < task.job.steps - 1:
        sums, totals = _rescaled(sums, totals, decay(state.top, top))
    return State(
        pack_pairs(weights, rings.value.parts[0].dtype), lane_sums(weights), sums, totals, top, gl.to_tensor(True)
    )


@gluon.jit
def _quick_step(
    state: State, task: Task, step: gl.tensor, stage: gl.tensor, scales: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Weigh the next tile while the last one's values are multiplied. Also returns whether it was too heavy."""
    PARTS: gl.constexpr = len(state.sums)
    rings, turn = task.rings, task.last_turn - step
    if M.gathers_all:
        _fence_gathered(rings, turn, M)
    scores = _start_scores(task, turn, stage, M, T)
    # Measured: moving this release or the wait for values out from between the two products costs up to a quarter.
    rings.key.release(turn - 1)
    totals = state.totals + state.added
    products = start_values(state, task, turn - 1)
    scores = warpgroup_mma_wait(PARTS, deps=[scores])
    weights = weigh(_changed(scores, task, key_tile(task.job, step, T).first_key, NO_SHIFT, T), state.top, scales)
    added = lane_sums(weights)
    # Rows that see nothing may hold any query, and must not send the others down the slow path.
    too_heavy = ~(added <= HEAVIEST) & rows_like(task.rows.visible_end > 0, added.type.layout)
    cells = gl.reshape(gl.where(too_heavy, 0, 1), [4 * ROWS])
    # This wait is a loop, which ptxas will not move the next one across. Otherwise it would put the softmax last.
    rings.key.wait(turn + 1, pred=step > 0)
    done = warpgroup_mma_wait(0, deps=(weights, added) + products)  # noqa: RUF005
    weights, added, sums = done[0], done[1], done[2 : 2 + PARTS]
    # Every lane writes the turn to one of two cells: the cheapest vote, since it shares the release's barrier.
    task.alarm.scatter(gl.zeros_like(cells) + turn, cells, 0)
    rings.value.release(turn - 1)
    alarmed = read_scalar(task.alarm, 0)
    packed = pack_pairs(weights, rings.value.parts[0].dtype)
    return State(packed, added, sums, totals, state.top, gl.to_tensor(False)), alarmed == turn


@gluon.jit
def _blank_state(task: Task, T: gl.constexpr) -> State:
    values = task.rings.value.parts
    blank = gl.zeros([ROWS, T.keys], gl.float32, accumulator_layout(T.keys))
    sums: gl.tuple = ()
    for part in gl.static_range(len(values)):
        sums += (gl.zeros([ROWS, values[part].shape[2]], gl.float32, accumulator_layout(values[part].shape[2])),)
    top = gl.full([ROWS], NOTHING_SEEN, gl.float32, task.rows.visible_end.type.layout)
    return State(blank.to(gl.int32), lane_sums(blank), sums, lane_sums(blank), top, gl.to_tensor(False))


@gluon.jit
def _take_tile(state: State, task: Task, turn: gl.tensor) -> State:
    task.rings.value.wait(turn)
    weights, added, tops, raised = take_over(state.weights, state.added, state.top, task.rings.relay[0], turn)
    sums, totals, top = state.sums, state.totals, state.top
    if raised:
        top = gl.convert_layout(gl.max(tops, 1), top.type.layout, assert_trivial=True)
        sums, totals = _rescaled(sums, totals, decay(state.top, top))
    return State(weights, added, sums, totals, top, raised)


@gluon.jit
def follow_tiles(task: Task, T: gl.constexpr) -> State:
    """Like `weigh_tiles`, but with the weights that the other warpgroup passes on.

    Each product must start at once, so as to run while that warpgroup is busy with its softmax.
    """
    state = _blank_state(task, T)
    for turn in range(task.last_turn - task.job.steps + 1, task.last_turn):
        state = _take_tile(state, task, turn)
        sums, totals = _add_tile(state, task, turn, WAITS=False)
        state = State(state.weights, state.added, sums, totals, state.top, state.raised)
    return _take_tile(state, task, task.last_turn)


@gluon.jit
def weigh_tiles(task: Task, M: gl.constexpr, T: gl.constexpr) -> State:
    """Run the job up to its last product. It still holds the last tile's values."""
    state, keys = _blank_state(task, T), task.rings.key
    step, follows = task.job.steps - 1, gl.to_tensor(False)
    wary_until, wary_steps = step, 0
    keys.wait(task.last_turn - step)
    unfinished = gl.to_tensor(True)
    while unfinished:
        state = _careful_step(state, task, step, follows, M, T)
        scales = exact_scale(state.top, task.scoring.scale)
        keys.wait(task.last_turn - step + 1, pred=step > 0)
        last_quick = gl.where(step > wary_until, step, step - clear_steps_before(task.job, step, T))
        # The stage of the next keys is carried round the loop, so that their product need not wait for a division.
        too_heavy, stage = gl.to_tensor(False), keys.stage(task.last_turn - step + 1)
        while (step > last_quick) & ~too_heavy:
            step -= 1
            state, too_heavy = _quick_step(state, task, step, stage, scales, M, T)
            stage = keys.stage(task.last_turn - step + 1)
        follows = ~too_heavy
        wary_until = gl.where(too_heavy, step - wary_steps, wary_until)
        wary_steps += gl.where(too_heavy, WARY_STEPS, 0)
        step -= follows.to(gl.int32)
        unfinished = step >= 0
    keys.release(task.last_turn)
    return state
