"""The role of a computing warpgroup: 64 rows of each job, from the query in shared memory to the stored result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from paged_prefill.core.jobs import Job
from paged_prefill.core.layer import Layer, scoring_of
from paged_prefill.core.views import HeadsView
from paged_prefill.core.visibility import load_rows
from paged_prefill.hopper.dispatch import receive
from paged_prefill.hopper.epilogue import finish
from paged_prefill.hopper.mainloop import Task, weigh_tiles
from paged_prefill.hopper.memory import Rings
from paged_prefill.hopper.registers import ROWS, WARPGROUPS, accumulator_layout
from paged_prefill.hopper.ring import Ring
from paged_prefill.hopper.scalars import SCALARS, write_scalar
from paged_prefill.plan.tables import Work

LARGEST_QUERY_IN_REGISTERS = gl.constexpr(128)
"""Where it fits, that spares shared memory a third of its reads in the first product: 5% on long prompts."""


@gluon.jit
def _sit_out(job: Job, rings: Rings, first_turn: gl.tensor) -> None:
    for turn in range(first_turn, first_turn + job.steps):
        rings.key.wait(turn)
        rings.key.release(turn)
        rings.value.wait(turn)
        rings.value.release(turn)


@gluon.jit
def _attend(
    job: Job, share: gl.tensor, rings: Rings, query_turn: gl.tensor, turn: gl.tensor,
    alarm: gl.shared_memory_descriptor, output: HeadsView, FIRST_CHANNEL: gl.constexpr, layer: Layer, work: Work,
    M: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    SCORES: gl.constexpr = accumulator_layout(T.keys)
    IN_REGISTERS: gl.constexpr = T.head_size <= LARGEST_QUERY_IN_REGISTERS and not T.x_qsmem
    rows = load_rows(work.rows, job.first_row + share * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), job, T)
    rings.query.wait(query_turn)
    scoring = scoring_of(layer, rows.query_row, job.kv_head, T)
    query: gl.tuple = ()
    for part in gl.static_range(len(M.queries.parts)):
        buffer = rings.query.buffer(query_turn, part).slice(0, M.queries.parts[part], 1)
        query += (buffer.load(gl.DotOperandLayout(0, SCORES, 2)) if IN_REGISTERS else buffer,)
    if IN_REGISTERS:
        rings.query.release(query_turn)
    else:
        fence_async_shared()
    task = Task(job, rows, query, scoring, layer, rings, alarm, turn + job.steps - 1)
    state = weigh_tiles(task, M, T)
    if not IN_REGISTERS:
        rings.query.release(query_turn)
    finish(state, task, output, FIRST_CHANNEL, work.partials, M, T)


@gluon.jit
def compute(
    rings: Rings, output: HeadsView, layer: Layer, work: Work, WARPGROUP: gl.constexpr, M: gl.constexpr,
    T: gl.constexpr,
) -> None:  # fmt: skip
    """Shares of 64 rows go to the warpgroups in turn, so one narrow job's epilogue overlaps the next one's start."""
    FIRST_CHANNEL: gl.constexpr = M.values.starts[WARPGROUP] if M.halves else 0
    if M.halves:
        half = Ring((rings.value.parts[WARPGROUP],), rings.value.filled, rings.value.freed)  # type: ignore[call-arg]
        rings = Rings(rings.jobs, rings.query, rings.key, half)
    alarm = gl.allocate_shared_memory(gl.int32, [2], SCALARS)
    write_scalar(alarm, 0, -1)
    job_turn, query_turn, turn = 0, 0, 0
    job = receive(rings.jobs, job_turn, T)
    while job.rows > 0:
        share = 0 if M.halves else (query_turn + WARPGROUP) % WARPGROUPS
        if share * ROWS < job.rows:
            _attend(job, share, rings, query_turn + share, turn, alarm, output, FIRST_CHANNEL, layer, work, M, T)
        else:
            _sit_out(job, rings, turn)
        job_turn, query_turn, turn = job_turn + 1, query_turn + gl.cdiv(job.rows, ROWS), turn + job.steps
        job = receive(rings.jobs, job_turn, T)
