"""A warpgroup's pass over a job's key tiles, from last to first.

The usual online softmax finds every tile's maximum and rescales its sums, which is a third of a step's instructions.
In a *quick* step a row keeps its `top`, and the step only checks that the weights stayed below a limit. A tile that
breaks the limit is taken again, and the next ones by *wary* steps, which are the usual kind. Both overlap a tile's
softmax with the last one's values. A *careful* step does not, but can mask a tile, and with skip-softmax pass over it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from paged_prefill.core.jobs import Job
from paged_prefill.core.layer import Layer, Scoring, change_scores
from paged_prefill.core.skipping import count_skipped, least_weight, rows_that_need
from paged_prefill.core.softmax import NOTHING_SEEN, decay, exact_scale, raise_top, weigh
from paged_prefill.core.visibility import clear_steps_before, key_tile
from paged_prefill.hopper.alarm import ABSTAINS, NEEDED, TOO_HEAVY, any_voted, vote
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
from paged_prefill.hopper.verdicts import SIFTED_STEPS, decline
from paged_prefill.plan.tables import Rows

HEAVIEST = gl.constexpr(2.0**15)
"""float16 ends at 2**16. bfloat16 could go on, but a key that outweighs all others is exact only with weight 1."""
TOLERATED_EXPONENT = gl.constexpr(15.5)
"""If a row keeps its top up to this in careful steps too, its result does not depend on which steps were careful."""
WARY_STEPS = gl.constexpr(24)
"""Each tile of a job that is too heavy is followed by this many more wary steps than the last."""
LIGHT_KEYS = gl.constexpr(4.0)
"""A quick step knows only each lane's sum of weights. It takes that for this many times the largest."""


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
def _weigh_exactly(scores: gl.tensor, top: gl.tensor, task: Task, T: gl.constexpr) -> gl.tuple:
    scale = task.scoring.scale
    top = raise_top(scores, top, scale, TOLERATED_EXPONENT if T.batch_invariant else None)
    return weigh(scores, top, exact_scale(top, scale)), top


@gluon.jit
def _careful_step(
    state: State, task: Task, step: gl.tensor, follows: gl.tensor, passed: gl.tensor, WARPGROUP: gl.constexpr,
    M: gl.constexpr, T: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """It `follows` the state's tile, or one that it `passed` over, or neither. Also returns whether it passes."""
    SKIPS: gl.constexpr = task.layer.skip_factor is not None
    rings, turn = task.rings, task.last_turn - step
    if M.gathers_edges:
        _fence_gathered(rings, turn, M)
    scores = _start_scores(task, turn, rings.key.stage(turn), M, T)
    sums, totals, tile = state.sums, state.totals, key_tile(task.job, step, task.key_tiles, T)
    shift = NO_SHIFT if M.gathers_edges else shift_of(tile, T)
    seen = seen_columns(task.rows, tile, shift, T)
    if follows:
        rings.key.release(turn - 1, _holds_keys(state, task))
        sums, totals = _add_tile(state, task, turn - 1)
    if SKIPS:
        rings.value.wait(turn - 1, passed)
        rings.value.release(turn - 1, passed)
    rings.key.wait(turn)  # Already true, but it keeps the work on `seen` under the product.
    scores, seen = warpgroup_mma_wait(0, deps=[scores, seen])
    scores = hide_columns(_changed(scores, task, tile.first_key, shift, T), seen)
    needed = True
    if SKIPS:
        needs = rows_that_need(scores, state.top, task.scoring.scale, task.rows, task.layer)
        vote(task.alarm, turn, gl.where(needs, NEEDED, ABSTAINS))
        needed = any_voted(task.alarm, turn, NEEDED) | (step == 0)  # The epilogue expects a product to make.
        if ~needed:
            decline(rings, turn, WARPGROUP)
        rings.key.release(turn)
    packed, added, top = gl.zeros_like(state.weights), gl.zeros_like(state.added), state.top
    if needed:
        weights, top = _weigh_exactly(scores, top, task, T)
        if step < task.job.steps - 1:
            sums, totals = _rescaled(sums, totals, decay(state.top, top))
        packed, added = pack_pairs(weights, rings.value.parts[0].dtype), lane_sums(weights)
    return State(packed, added, sums, totals, top, gl.to_tensor(True)), ~gl.to_tensor(needed)


@gluon.jit
def _holds_keys(state: State, task: Task) -> gl.tensor:
    """With skip-softmax, a careful step gives its keys back at once. That tells the loader that its verdict is in."""
    return True if task.layer.skip_factor is None else ~state.raised


@gluon.jit
def _start_products(
    state: State, task: Task, step: gl.tensor, stage: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """The next tile's scores, while the last one's values are still being multiplied."""
    rings, turn = task.rings, task.last_turn - step
    scores = _start_scores(task, turn, stage, M, T)
    # Measured: moving this release or the wait for values out from between the two products costs up to a quarter.
    rings.key.release(turn - 1, _holds_keys(state, task))
    totals = state.totals + state.added
    products = start_values(state, task, turn - 1)
    scores = warpgroup_mma_wait(len(state.sums), deps=[scores])
    return _changed(scores, task, key_tile(task.job, step, task.key_tiles, T).first_key, NO_SHIFT, T), totals, products


@gluon.jit
def _await_next_keys(task: Task, step: gl.tensor, M: gl.constexpr) -> None:
    task.rings.key.wait(task.last_turn - step + 1, pred=step > 0)
    if M.gathers_all:
        _fence_gathered(task.rings, task.last_turn - step, M)


@gluon.jit
def _end_products(
    weights: gl.tensor, added: gl.tensor, products: gl.tuple, task: Task, step: gl.tensor, M: gl.constexpr
) -> gl.tuple:
    # This wait is a loop, which ptxas will not move the next one across. Otherwise it would put the softmax last.
    _await_next_keys(task, step, M)
    done = warpgroup_mma_wait(0, deps=(weights, added) + products)  # noqa: RUF005
    return done[0], done[1], done[2 : 2 + len(products) // 2]


@gluon.jit
def _wary_step(state: State, task: Task, step: gl.tensor, stage: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> State:
    scores, totals, products = _start_products(state, task, step, stage, M, T)
    weights, top = _weigh_exactly(scores, state.top, task, T)
    weights, added, sums = _end_products(weights, lane_sums(weights), products, task, step, M)
    task.rings.value.release(task.last_turn - step - 1)
    sums, totals = _rescaled(sums, totals, decay(state.top, top))
    return State(pack_pairs(weights, task.rings.value.parts[0].dtype), added, sums, totals, top, gl.to_tensor(True))


@gluon.jit
def _quick_step(
    state: State, task: Task, step: gl.tensor, stage: gl.tensor, scales: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Also returns whether the tile was too heavy, and whether it was so light that the next may be skipped."""
    SKIPS: gl.constexpr = task.layer.skip_factor is not None
    rings, turn = task.rings, task.last_turn - step
    scores, totals, products = _start_products(state, task, step, stage, M, T)
    weights = weigh(scores, state.top, scales)
    added = lane_sums(weights)
    # Rows that see nothing may hold any query, and must not send the others down the slow path.
    counts, cells = rows_like(task.rows.visible_end > 0, added.type.layout), ABSTAINS
    if SKIPS:
        least = rows_like(LIGHT_KEYS * least_weight(task.rows, task.layer), added.type.layout)
        cells = gl.where((added >= least) & counts, NEEDED, cells)
    cells = gl.reshape(gl.where(~(added <= HEAVIEST) & counts, TOO_HEAVY, cells), [4 * ROWS])
    weights, added, sums = _end_products(weights, added, products, task, step, M)
    vote(task.alarm, turn, cells)
    rings.value.release(turn - 1)
    too_heavy = any_voted(task.alarm, turn, TOO_HEAVY)
    light = ~any_voted(task.alarm, turn, NEEDED) & ~too_heavy if SKIPS else gl.to_tensor(False)
    packed = pack_pairs(weights, rings.value.parts[0].dtype)
    return State(packed, added, sums, totals, state.top, gl.to_tensor(False)), too_heavy, light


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
def weigh_tiles(task: Task, WARPGROUP: gl.constexpr, M: gl.constexpr, T: gl.constexpr) -> State:
    """Run the job up to its last product. It still holds the last tile's values."""
    SKIPS: gl.constexpr = task.layer.skip_factor is not None
    state, keys = _blank_state(task, T), task.rings.key
    step, follows, passed, skipped = task.job.steps - 1, gl.to_tensor(False), gl.to_tensor(False), 0
    wary_until, wary_steps, careful_until = step, WARY_STEPS, step
    keys.wait(task.last_turn - step)
    unfinished = gl.to_tensor(True)
    while unfinished:
        state, passed = _careful_step(state, task, step, follows, passed, WARPGROUP, M, T)
        _await_next_keys(task, step, M)
        last_clear = step - clear_steps_before(task.job, step, task.key_tiles, T)
        if SKIPS:
            skipped += passed.to(gl.int32)
            careful_until = gl.where(passed, step - SIFTED_STEPS, careful_until)
            last_clear = gl.where(step > gl.minimum(careful_until, wary_until), step, last_clear)
        # The stage of the next keys is carried round the loops, so that their product need not wait for a division.
        stage = keys.stage(task.last_turn - step + 1)
        if not SKIPS:
            while step > gl.maximum(last_clear, wary_until):
                step -= 1
                state = _wary_step(state, task, step, stage, M, T)
                stage = keys.stage(task.last_turn - step + 1)
        too_heavy, light, scales = gl.to_tensor(False), gl.to_tensor(False), exact_scale(state.top, task.scoring.scale)
        while (step > last_clear) & ~too_heavy & ~light:
            step -= 1
            state, too_heavy, light = _quick_step(state, task, step, stage, scales, M, T)
            stage = keys.stage(task.last_turn - step + 1)
        follows = ~too_heavy & ~passed
        careful_until = gl.where(light, step - SIFTED_STEPS, careful_until)
        wary_until = gl.where(too_heavy, step - wary_steps, wary_until)
        wary_steps += gl.where(too_heavy, WARY_STEPS, 0)
        step -= (~too_heavy).to(gl.int32)
        unfinished = step >= 0
    keys.release(task.last_turn, _holds_keys(state, task))
    count_skipped(task.job.steps, skipped, task.layer)
    return state
