"""The three ways to take a key tile.

The usual online softmax finds every tile's maximum and rescales its sums, which is a third of a step's instructions.
In a *quick* step a row keeps its `top`, and the step only checks that the weights stayed below a limit. A tile that
breaks the limit is taken again, and the next ones by *wary* steps, which are the usual kind. Both overlap a tile's
softmax with the last one's values. A *careful* step does not, but can mask a tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from paged_prefill.core.layer import change_scores
from paged_prefill.core.skipping import least_weight
from paged_prefill.core.softmax import decay, exact_scale, raise_top, weigh
from paged_prefill.core.visibility import key_tile
from paged_prefill.hopper.alarm import ABSTAINS, NEEDED, TOO_HEAVY, any_voted, vote
from paged_prefill.hopper.columns import NO_SHIFT, column_keys, hide_columns, seen_columns, shift_of
from paged_prefill.hopper.products import (
    add_tile,
    changed,
    end_products,
    fence_gathered,
    rescaled,
    start_products,
    start_scores,
)
from paged_prefill.hopper.registers import (
    ROWS,
    accumulator_layout,
    lane_sums,
    pack_pairs,
    rows_like,
)
from paged_prefill.hopper.task import State, Task

HEAVIEST = gl.constexpr(2.0**15)
"""float16 ends at 2**16. bfloat16 could go on, but a key that outweighs all others is exact only with weight 1."""
TOLERATED_EXPONENT = gl.constexpr(15.5)
"""If a row keeps its top up to this in careful steps too, its result does not depend on which steps were careful."""
LIGHT_KEYS = gl.constexpr(4.0)
"""A quick step knows only each lane's sum of weights. It takes that for this many times the largest."""


@gluon.jit
def _weigh_exactly(scores: gl.tensor, top: gl.tensor, task: Task, T: gl.constexpr) -> gl.tuple:
    scale = task.scoring.scale
    top = raise_top(scores, top, scale, TOLERATED_EXPONENT if T.batch_invariant else None)
    return weigh(scores, top, exact_scale(top, scale)), top


@gluon.jit
def _weigh_quickly(
    scores: gl.tensor, top: gl.tensor, scales: gl.tensor, task: Task, first_key: gl.tensor, T: gl.constexpr
) -> gl.tensor:
    if task.layer.slopes is not None and not T.batch_invariant:
        # The bias is linear, so what a lane's keys have in common can join the top: one instruction less for each.
        scores = gl.convert_layout(scores, accumulator_layout(T.keys), assert_trivial=True)
        columns, origin = column_keys(first_key, NO_SHIFT, T)
        scores = change_scores(scores, columns, 0, task.rows.position * 0, task.scoring, task.layer)
        behind = (task.rows.position[:, None] - origin).to(gl.float32)
        weights = gl.exp2(scores * scales[:, None] - (top[:, None] + behind * (task.scoring.slopes * scales)[:, None]))
    else:
        weights = weigh(changed(scores, task, first_key, NO_SHIFT, T), top, scales)
    return weights


@gluon.jit
def careful_step(
    state: State, task: Task, step: gl.tensor, follows: gl.tensor, holds_keys: gl.tensor, M: gl.constexpr,
    T: gl.constexpr,
) -> State:  # fmt: skip
    """Mask a tile and raise each row's top to its maximum. It `follows` the state's tile, or else replaces it."""
    rings, turn = task.rings, task.last_turn - step
    if M.gathers_edges:
        fence_gathered(rings, turn, M)
    scores = start_scores(task, turn, rings.key.stage(turn), M, T)
    sums, totals, tile = state.sums, state.totals, key_tile(task.job, step, task.key_tiles, T)
    shift = NO_SHIFT if M.gathers_edges else shift_of(tile, T)
    seen = seen_columns(task.rows, tile, shift, T)
    if follows:
        rings.key.release(turn - 1, holds_keys)
        sums, totals = add_tile(state, task, turn - 1)
    rings.key.wait(turn)  # Already true, but it keeps the work on `seen` under the product.
    scores, seen = warpgroup_mma_wait(0, deps=[scores, seen])
    scores = hide_columns(changed(scores, task, tile.first_key, shift, T), seen)
    weights, top = _weigh_exactly(scores, state.top, task, T)
    if step < task.job.steps - 1:
        sums, totals = rescaled(sums, totals, decay(state.top, top))
    packed = pack_pairs(weights, rings.value.parts[0].dtype)
    return State(packed, lane_sums(weights), sums, totals, top, gl.to_tensor(True))


@gluon.jit
def wary_step(state: State, task: Task, step: gl.tensor, stage: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> State:
    scores, totals, products = start_products(state, task, step, stage, M, T)
    scores = changed(scores, task, key_tile(task.job, step, task.key_tiles, T).first_key, NO_SHIFT, T)
    weights, top = _weigh_exactly(scores, state.top, task, T)
    weights, added, sums = end_products(weights, lane_sums(weights), products, task, step, M)
    task.rings.value.release(task.last_turn - step - 1)
    sums, totals = rescaled(sums, totals, decay(state.top, top))
    return State(pack_pairs(weights, task.rings.value.parts[0].dtype), added, sums, totals, top, gl.to_tensor(True))


@gluon.jit
def quick_step(
    state: State, task: Task, step: gl.tensor, stage: gl.tensor, scales: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Also returns whether the tile was too heavy, and whether it was so light that the next may be skipped."""
    SKIPS: gl.constexpr = task.layer.skip_factor is not None
    rings, turn = task.rings, task.last_turn - step
    scores, totals, products = start_products(state, task, step, stage, M, T)
    weights = _weigh_quickly(scores, state.top, scales, task, key_tile(task.job, step, task.key_tiles, T).first_key, T)
    added = lane_sums(weights)
    # Rows that see nothing may hold any query, and must not send the others down the slow path.
    counts, cells = rows_like(task.rows.visible_end > 0, added.type.layout), ABSTAINS
    if SKIPS:
        least = rows_like(LIGHT_KEYS * least_weight(task.rows, task.layer), added.type.layout)
        cells = gl.where((added >= least) & counts, NEEDED, cells)
    cells = gl.reshape(gl.where(~(added <= HEAVIEST) & counts, TOO_HEAVY, cells), [4 * ROWS])
    weights, added, sums = end_products(weights, added, products, task, step, M)
    vote(task.alarm, turn, cells)
    rings.value.release(turn - 1)
    too_heavy = any_voted(task.alarm, turn, TOO_HEAVY)
    light = ~any_voted(task.alarm, turn, NEEDED) & ~too_heavy if SKIPS else gl.to_tensor(False)
    packed = pack_pairs(weights, rings.value.parts[0].dtype)
    return State(packed, added, sums, totals, state.top, gl.to_tensor(False)), too_heavy, light
