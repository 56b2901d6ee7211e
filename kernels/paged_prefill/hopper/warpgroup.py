"""The role of a computing warpgroup: 64 rows of each job, from the query in shared memory to the stored result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from paged_prefill.core.jobs import Job
from paged_prefill.core.layer import Layer, Scoring, scoring_of
from paged_prefill.core.rotary import origin_of
from paged_prefill.core.views import HeadsView
from paged_prefill.core.visibility import load_rows
from paged_prefill.hopper.alarm import NEGLIGIBLE
from paged_prefill.hopper.buffers import Rings
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.epilogue import finish
from paged_prefill.hopper.mainloop import follow_tiles, weigh_tiles
from paged_prefill.hopper.query import take_query
from paged_prefill.hopper.registers import ROWS, WARPGROUPS, accumulator_layout
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.rotate import rotate_queries
from paged_prefill.hopper.scalars import write_scalar
from paged_prefill.hopper.task import Task
from paged_prefill.plan.tables import Work


@gluon.jit
def _sit_out(job: Job, rings: Rings, first_turn: gl.tensor, WARPGROUP: gl.constexpr, M: gl.constexpr) -> None:
    for turn in range(first_turn, first_turn + job.steps):
        rings.key.wait(turn)
        if M.awaits_votes:
            write_scalar(rings.alarms[WARPGROUP], NEGLIGIBLE, turn)
        rings.key.release(turn)
        rings.value.wait(turn)
        rings.value.release(turn)


@gluon.jit
def _attend(
    job: Job, share: gl.tensor, rings: Rings, query_turn: gl.tensor, turn: gl.tensor,
    output: HeadsView, layer: Layer, work: Work, WARPGROUP: gl.constexpr,
    M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    places = job.first_row + share * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(T.keys)))
    rows, last_turn = load_rows(work.rows, places, job, T), turn + job.steps - 1
    alarm = rings.alarms[WARPGROUP]
    if M.leading_parts > 0 and WARPGROUP == 1:
        task = Task(job, rows, (), query_turn, Scoring(0, 0, 0), layer, rings, alarm, last_turn, (), work.key_tiles)
        state = follow_tiles(task, M, T)
    else:
        if layer.rope_turns is not None:
            positions = work.rows.position + job.first_row + share * ROWS
            rotate_queries(rings.query, query_turn, positions, origin_of(job, work, T), layer.rope_turns, T)
        query, query_scales = take_query(rings.query, query_turn, M, T)
        scoring = scoring_of(layer, rows.query_row, job.kv_head, query_scales, T)
        task = Task(job, rows, query, query_turn, scoring, layer, rings, alarm, last_turn, rings.relay, work.key_tiles)
        state = weigh_tiles(task, M, T)
    if M.parts_in_registers < len(M.queries.parts):
        rings.query.release(query_turn)
    finish(state, task, output, WARPGROUP * M.leading_parts, work.partials, M, T)


@gluon.jit
def compute(
    rings: Rings, output: HeadsView, layer: Layer, work: Work, WARPGROUP: gl.constexpr, M: gl.constexpr,
    T: gl.constexpr,
) -> None:  # fmt: skip
    """Shares of 64 rows go to the warpgroups in turn, so one narrow job's epilogue overlaps the next one's start."""
    if M.leading_parts:
        parts = rings.value.parts[M.leading_parts :] if WARPGROUP else rings.value.parts[: M.leading_parts]
        ours = Ring(parts, rings.value.filled, rings.value.freed)  # type: ignore[call-arg]
        rings = Rings(rings.jobs, rings.query, rings.key, ours, rings.relay, rings.alarms)
    job_turn, query_turn, turn = 0, 0, 0
    job = receive(rings.jobs, job_turn, T)
    while job.rows > 0:
        share = 0 if M.leading_parts else (query_turn + WARPGROUP) % WARPGROUPS
        if share * ROWS < job.rows:
            _attend(job, share, rings, query_turn + share, turn, output, layer, work, WARPGROUP, M, T)
        elif not M.leading_parts:
            _sit_out(job, rings, turn, WARPGROUP, M)
        job_turn, query_turn, turn = job_turn + 1, query_turn + gl.cdiv(job.rows, ROWS), turn + job.steps
        job = receive(rings.jobs, job_turn, T)
