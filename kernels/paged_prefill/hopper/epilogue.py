"""Stores a warpgroup's rows straight from registers, which leaves shared memory free to load the next job."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from paged_prefill.core.precision import narrowed
from paged_prefill.core.results import conclude, locate_partials
from paged_prefill.core.views import ALIGNMENT, HeadsView, locate_rows
from paged_prefill.hopper.products import start_values
from paged_prefill.hopper.registers import rows_like, scale_rows, sector_layout
from paged_prefill.hopper.task import State, Task
from paged_prefill.plan.tables import Partials


@gluon.jit
def _store_rows(
    destinations: gl.tensor, tile: gl.tensor, exists: gl.tensor, FIRST_CHANNEL: gl.constexpr, POLICY: gl.constexpr,
    T: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = tile.type.layout
    channels = FIRST_CHANNEL + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    wanted = rows_like(exists, LAYOUT)
    if FIRST_CHANNEL + tile.shape[1] > T.value_size:
        wanted &= channels < T.value_size
    gl.store(rows_like(destinations, LAYOUT) + channels, tile, wanted, eviction_policy=POLICY)


@gluon.jit
def finish(
    state: State, task: Task, output: HeadsView, FIRST_PART: gl.constexpr, partials: Partials, M: gl.constexpr,
    T: gl.constexpr,
) -> None:  # fmt: skip
    """Run the job's last product, give back its values and store its rows."""
    DTYPE: gl.constexpr = output.base.dtype.element_ty
    job, rows, rings, last_turn = task.job, task.rows, task.rings, task.last_turn
    products = start_values(state, task, last_turn)
    total = gl.convert_layout(gl.sum(state.totals + state.added, 1), state.top.type.layout, assert_trivial=True)
    destinations, exists = locate_rows(output, rows.query_row, job.kv_head, T.group)
    LEADS: gl.constexpr = FIRST_PART == 0  # Two warpgroups with the same rows need not round their totals alike.
    stores_lse = exists & (job.piece < 0) & LEADS
    factors = conclude(state.top, total, rows.query_row, stores_lse, exists, job.kv_head, task.layer, T)
    addresses = destinations.to(gl.int64)
    rings.value.wait(last_turn)  # Already true, but it keeps the lines above under the product.
    done = warpgroup_mma_wait(0, deps=(addresses, factors) + products)  # noqa: RUF005
    addresses, factors, sums = done[0], done[1], done[2:]
    rings.value.release(last_turn)
    if job.piece < 0:
        destinations = gl.multiple_of(addresses.to(destinations.dtype), ALIGNMENT * DTYPE.primitive_bitwidth // 8)
        for part in gl.static_range(len(state.sums)):
            result = narrowed(scale_rows(sums[part], factors), DTYPE)
            result = gl.convert_layout(result, sector_layout(result.shape[1]))
            _store_rows(destinations, result, exists, M.values.starts[FIRST_PART + part], "", T)
    else:
        # Held in L2 until the merge has read them, which the keys streaming through would otherwise not allow.
        partial = locate_partials(partials, rows.slot + job.piece, job.kv_head, T)
        for part in gl.static_range(len(state.sums)):
            _store_rows(partial.sums, sums[part], exists, M.values.starts[FIRST_PART + part], "evict_last", T)
        if LEADS:
            gl.store(partial.top, state.top, exists, eviction_policy="evict_last")
            gl.store(partial.total, total, exists, eviction_policy="evict_last")
