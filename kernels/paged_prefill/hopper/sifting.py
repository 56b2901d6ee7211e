"""Skip-softmax on Hopper. Once a quick step has met a negligible tile, *sifting* steps look before they weigh.

To load the values of skipped tiles would set the pace. So a sifting step votes, and at once releases its keys, which
tells the loader that the votes are in.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from paged_prefill.core.skipping import is_needed, least_weight
from paged_prefill.core.softmax import decay, exact_scale, raise_top, weigh
from paged_prefill.core.visibility import key_tile
from paged_prefill.hopper.alarm import NEEDED, NEGLIGIBLE, any_voted, vote
from paged_prefill.hopper.buffers import Rings
from paged_prefill.hopper.columns import NO_SHIFT
from paged_prefill.hopper.products import add_tile, await_next_keys, changed, rescaled, start_scores
from paged_prefill.hopper.registers import ROWS, as_rows_of, lane_peaks, lane_sums, pack_pairs, rows_like
from paged_prefill.hopper.scalars import read_scalar
from paged_prefill.hopper.task import State, Task

SIFTED_STEPS = gl.constexpr(8)
"""Quick steps resume after this many tiles in a row that were needed."""
SELDOM_STEPS = gl.constexpr(12)


@gluon.jit
def sift_tiles(
    state: State, task: Task, step: gl.tensor, until: gl.tensor, last_step: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Go on from `step`, and end on a tile that is kept. Also returns that tile's step, and how many were skipped."""
    rings, scale, least = task.rings, task.scoring.scale, gl.log2(least_weight(task.rows, task.layer))
    packed, added, sums, totals, top, _ = state
    row_scales, _ = gl.broadcast(scale, top)  # Each row has its own scale if its query is in fp8.
    needed, skipped = gl.to_tensor(True), 0
    rings.key.release(task.last_turn - step)
    stage = rings.key.stage(task.last_turn - step + 1)
    while step > gl.maximum(until, last_step):
        step -= 1
        turn = task.last_turn - step
        scores = start_scores(task, turn, stage, M, T)
        if needed:
            sums, totals = add_tile(State(packed, added, sums, totals, top, needed), task, turn - 1)
        else:
            rings.value.wait(turn - 1)
            rings.value.release(turn - 1)
        stage = rings.key.stage(turn + 1)
        scores = warpgroup_mma_wait(0, deps=[scores])
        scores = changed(scores, task, key_tile(task.job, step, task.key_tiles, T).first_key, NO_SHIFT, T)
        peaks = lane_peaks(scores)
        LAYOUT: gl.constexpr = peaks.type.layout
        needs = is_needed(peaks, rows_like(top + least, LAYOUT), rows_like(row_scales, LAYOUT))
        needs &= rows_like(task.rows.visible_end > 0, LAYOUT)
        vote(task.alarm, turn, gl.reshape(gl.where(needs | (step == last_step), NEEDED, NEGLIGIBLE), [4 * ROWS]))
        rings.key.release(turn)
        needed = any_voted(task.alarm, turn, NEEDED)
        if needed:
            raised = raise_top(peaks, as_rows_of(top, LAYOUT), as_rows_of(row_scales, LAYOUT))
            raised = gl.convert_layout(raised, top.type.layout, assert_trivial=True)
            weights = weigh(scores, raised, exact_scale(raised, scale))
            sums, totals = rescaled(sums, totals, decay(top, raised))
            packed, added, top = pack_pairs(weights, rings.value.parts[0].dtype), lane_sums(weights), raised
        else:
            until, skipped = gl.minimum(until, step - SIFTED_STEPS), skipped + 1
        await_next_keys(task, step, M)
    return State(packed, added, sums, totals, top, needed), step, skipped


@gluon.jit
def values_declined(rings: Rings, turn: gl.tensor, first_turn: gl.tensor, narrow: gl.tensor) -> gl.tensor:
    """For the loader. While both warpgroups are sifting, it may wait for their votes on this turn of the job.

    Values that are needed after all then come late. That pays only if they seldom are, or if memory sets the pace.
    """
    first, second = rings.alarms
    last_sifted = gl.minimum(read_scalar(first, NEGLIGIBLE), read_scalar(second, NEGLIGIBLE))
    seldom = gl.maximum(read_scalar(first, NEEDED), read_scalar(second, NEEDED)) < turn - SELDOM_STEPS
    declined = gl.to_tensor(False)
    if (last_sifted >= gl.maximum(turn - SIFTED_STEPS, first_turn)) & (seldom | narrow):
        mbarrier.wait(rings.key.freed.index(rings.key.stage(turn)), rings.key.lap(turn))
        declined = any_voted(first, turn, NEGLIGIBLE) & any_voted(second, turn, NEGLIGIBLE)
        declined &= ~(any_voted(first, turn, NEEDED) | any_voted(second, turn, NEEDED))
    return declined
