"""A step's two matrix products, and the waits around them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from paged_prefill.core.layer import change_scores
from paged_prefill.hopper.buffers import Rings
from paged_prefill.hopper.columns import Shift, column_keys
from paged_prefill.hopper.query import query_operand
from paged_prefill.hopper.registers import (
    ROWS,
    accumulator_layout,
    as_operand,
    scale_rows,
)
from paged_prefill.hopper.relay import pass_on
from paged_prefill.hopper.task import State, Task


@gluon.jit
def start_scores(task: Task, turn: gl.tensor, stage: gl.tensor, M: gl.constexpr, T: gl.constexpr) -> gl.base_value:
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
def changed(scores: gl.tensor, task: Task, first_key: gl.tensor, shift: Shift, T: gl.constexpr) -> gl.tensor:
    scores = gl.convert_layout(scores, accumulator_layout(T.keys), assert_trivial=True)
    columns, origin = column_keys(first_key, shift, T)
    return change_scores(scores, columns, origin, task.rows.position, task.scoring, task.layer)


@gluon.jit
def rescaled(sums: gl.tuple, totals: gl.tensor, factors: gl.tensor) -> gl.tuple:
    scaled: gl.tuple = ()
    for part in gl.static_range(len(sums)):
        scaled += (scale_rows(sums[part], factors),)
    return scaled, scale_rows(totals, factors)


@gluon.jit
def add_tile(state: State, task: Task, turn: gl.tensor, WAITS: gl.constexpr = True) -> gl.tuple:
    """The sums and totals with the state's tile in them."""
    sums = warpgroup_mma_wait(0, deps=start_values(state, task, turn, WAITS))[: len(state.sums)]
    task.rings.value.release(turn)
    return sums, state.totals + state.added


@gluon.jit
def fence_gathered(rings: Rings, turn: gl.tensor, M: gl.constexpr) -> None:
    """The tensor cores see what cp.async wrote only after a fence. Widened tiles have had theirs."""
    if not M.keys.staged:
        if not M.values.staged:
            rings.value.wait(turn)
        fence_async_shared()


@gluon.jit
def await_next_keys(task: Task, step: gl.tensor, M: gl.constexpr) -> None:
    task.rings.key.wait(task.last_turn - step + 1, pred=step > 0)
    if M.gathers_all:
        fence_gathered(task.rings, task.last_turn - step, M)


@gluon.jit
def start_products(
    state: State, task: Task, step: gl.tensor, stage: gl.tensor, M: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """The next tile's scores, while the last one's values are still being multiplied."""
    rings, turn = task.rings, task.last_turn - step
    scores = start_scores(task, turn, stage, M, T)
    # Measured: moving this release or the wait for values out from between the two products costs up to a quarter.
    rings.key.release(turn - 1)
    totals = state.totals + state.added
    products = start_values(state, task, turn - 1)
    return warpgroup_mma_wait(len(state.sums), deps=[scores]), totals, products


@gluon.jit
def end_products(
    weights: gl.tensor, added: gl.tensor, products: gl.tuple, task: Task, step: gl.tensor, M: gl.constexpr
) -> gl.tuple:
    # This wait is a loop, which ptxas will not move the next one across. Otherwise it would put the softmax last.
    await_next_keys(task, step, M)
    done = warpgroup_mma_wait(0, deps=(weights, added) + products)  # noqa: RUF005
    return done[0], done[1], done[2 : 2 + len(products) // 2]
