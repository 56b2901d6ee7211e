"""A warpgroup's pass over a job's key tiles, from last to first. It chooses the kind of each step."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.core.skipping import count_skipped
from paged_prefill.core.softmax import decay, exact_scale
from paged_prefill.core.visibility import clear_steps_before
from paged_prefill.hopper.products import add_tile, await_next_keys, fence_gathered, rescaled
from paged_prefill.hopper.relay import take_over
from paged_prefill.hopper.sifting import SIFTED_STEPS, sift_tiles
from paged_prefill.hopper.steps import careful_step, quick_step, wary_step
from paged_prefill.hopper.task import State, Task, blank_state

WARY_STEPS = gl.constexpr(24)
"""Each tile of a job that is too heavy is followed by this many more wary steps than the last."""


@gluon.jit
def _take_tile(state: State, task: Task, turn: gl.tensor, M: gl.constexpr) -> State:
    task.rings.value.wait(turn)
    if M.gathers_edges:
        fence_gathered(task.rings, turn, M)
    weights, added, tops, raised = take_over(state.weights, state.added, state.top, task.rings.relay[0], turn)
    sums, totals, top = state.sums, state.totals, state.top
    if raised:
        top = gl.convert_layout(gl.max(tops, 1), top.type.layout, assert_trivial=True)
        sums, totals = rescaled(sums, totals, decay(state.top, top))
    return State(weights, added, sums, totals, top, raised)


@gluon.jit
def follow_tiles(task: Task, M: gl.constexpr, T: gl.constexpr) -> State:
    """Like `weigh_tiles`, but with the weights that the other warpgroup passes on.

    Each product must start at once, so as to run while that warpgroup is busy with its softmax.
    """
    state = blank_state(task, T)
    for turn in range(task.last_turn - task.job.steps + 1, task.last_turn):
        state = _take_tile(state, task, turn, M)
        sums, totals = add_tile(state, task, turn, WAITS=False)
        state = State(state.weights, state.added, sums, totals, state.top, state.raised)
    return _take_tile(state, task, task.last_turn, M)


@gluon.jit
def weigh_tiles(task: Task, M: gl.constexpr, T: gl.constexpr) -> State:
    """Run the job up to its last product. It still holds the last tile's values."""
    state, keys = blank_state(task, T), task.rings.key
    step, follows, holds_keys, skipped = task.job.steps - 1, gl.to_tensor(False), gl.to_tensor(True), 0
    wary_until, wary_steps = step, WARY_STEPS
    keys.wait(task.last_turn - step)
    unfinished = gl.to_tensor(True)
    while unfinished:
        state = careful_step(state, task, step, follows, holds_keys, M, T)
        scales = exact_scale(state.top, task.scoring.scale)
        await_next_keys(task, step, M)
        last_clear = step - clear_steps_before(task.job, step, task.key_tiles, T)
        last_quick = gl.where(step > wary_until, step, last_clear)
        # The stage of the next keys is carried round the loops, so that their product need not wait for a division.
        too_heavy, light, stage = gl.to_tensor(False), gl.to_tensor(False), keys.stage(task.last_turn - step + 1)
        while (step > last_quick) & ~too_heavy & ~light:
            step -= 1
            state, too_heavy, light = quick_step(state, task, step, stage, scales, M, T)
            stage = keys.stage(task.last_turn - step + 1)
        if task.layer.skip_factor is not None:
            until = gl.where(light, step - SIFTED_STEPS, wary_until)
            holds_keys = too_heavy | (step <= gl.maximum(until, last_clear))
            if ~holds_keys:
                state, step, dropped = sift_tiles(state, task, step, until, last_clear, M, T)
                skipped += dropped
        elif not (M.leading_parts or M.values.staged):  # There it slows the other steps, so careful ones do its work.
            while (step > gl.maximum(last_clear, wary_until)) & ~too_heavy:
                step -= 1
                state = wary_step(state, task, step, stage, M, T)
                stage = keys.stage(task.last_turn - step + 1)
        follows = ~too_heavy
        wary_until = gl.where(too_heavy, step - wary_steps, wary_until)
        wary_steps += gl.where(too_heavy, WARY_STEPS, 0)
        step -= follows.to(gl.int32)
        unfinished = step >= 0
    keys.release(task.last_turn, holds_keys)
    count_skipped(task.job.steps, skipped, task.layer)
    return state
