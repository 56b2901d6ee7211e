"""One warp claims the block's jobs and hands each to all the other warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_wait

from paged_prefill.core.jobs import Job, first_job, load_job, next_job, reach_fields
from paged_prefill.hopper.ring import Ring, make_ring
from paged_prefill.hopper.scalars import SCALARS, read_scalar, write_scalar
from paged_prefill.plan.tables import Reach, Work

PLAIN_FIELDS = gl.constexpr(len(Job._fields) - 1)
REACH_FIELDS = gl.constexpr(len(Reach._fields))
CELLS = gl.constexpr(16)
JOBS_IN_FLIGHT = gl.constexpr(4)


@gluon.jit
def make_job_ring(READERS: gl.constexpr) -> Ring:
    return make_ring((gl.allocate_shared_memory(gl.int32, [JOBS_IN_FLIGHT, CELLS], SCALARS),), 1, READERS)


@gluon.jit
def _announce(jobs: Ring, turn: gl.tensor, fields: gl.tuple) -> None:
    filled = jobs.reserve(turn)
    for field in gl.static_range(len(fields)):
        write_scalar(jobs.buffer(turn), field, fields[field])
    mbarrier.arrive(filled)


@gluon.jit
def receive(jobs: Ring, turn: gl.tensor, T: gl.constexpr) -> Job:
    """The block's next job. One with no rows means that there are no more."""
    jobs.wait(turn)
    fields: gl.tuple = ()
    for field in gl.static_range(PLAIN_FIELDS + REACH_FIELDS):
        fields += (
            read_scalar(jobs.buffer(turn), field) if field < PLAIN_FIELDS + reach_fields(T) else gl.to_tensor(0),
        )
    jobs.release(turn)
    return Job(*(fields[:PLAIN_FIELDS] + (Reach(*fields[PLAIN_FIELDS:]),)))  # noqa: RUF005


@gluon.jit
def dispatch_jobs(jobs: Ring, wanted: gl.shared_memory_descriptor, work: Work, T: gl.constexpr) -> None:
    """A job is claimed only when `wanted` says that the last is nearly loaded, so that none waits on a busy block."""
    queue, claimed = first_job(work.queues, T)
    if claimed < 0:
        gdc_wait()
        queue, claimed = next_job(work.queues, queue, T)
    turn = 0
    while claimed >= 0:
        job = load_job(work.items, claimed, T)
        _announce(jobs, turn, job[:PLAIN_FIELDS] + job.reach[: reach_fields(T)])
        gdc_wait()
        mbarrier.wait(wanted, turn & 1)
        queue, claimed = next_job(work.queues, queue, T)
        turn += 1
    _announce(jobs, turn, (0,) * PLAIN_FIELDS)
