"""How the workers of a persistent kernel take jobs from the plan's two queues.

A job is `item * KV heads + KV head`, or -1 when none is left.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from paged_prefill.plan.tables import NARROW, WIDE, Items, Queues, Reach
from paged_prefill.tiling import Tiling


class Job(NamedTuple):
    """An item of the plan, for one KV head. It has at least one step, even with no keys."""

    kv_head: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    first_offset: tl.tensor
    first_key: tl.tensor
    steps: tl.tensor
    piece: tl.tensor
    reach: Reach


@triton.constexpr_function
def reach_fields(tiling: Tiling) -> int:
    """How many of `Reach`'s fields the mask needs. The rest are 0."""
    return 6 if tiling.open_prefix else 4 if tiling.windowed else 2


@triton.jit
def load_job(items: Items, job: tl.tensor, T: tl.constexpr) -> Job:
    item = job // T.kv_heads
    reach: tl.tuple = ()
    for field in tl.static_range(len(items.reach)):
        reach += (tl.load(items.reach[field] + item) if field < reach_fields(T) else 0,)
    return Job(
        job % T.kv_heads,
        tl.load(items.first_row + item),
        tl.load(items.rows + item),
        tl.load(items.first_offset + item),
        tl.load(items.first_key + item),
        tl.load(items.steps + item),
        tl.load(items.piece + item),
        Reach(*reach),
    )


@triton.jit
def _job_at(queues: Queues, queue: tl.tensor, ticket: tl.tensor, T: tl.constexpr) -> tl.tensor:
    items, lone_heads = tl.load(queues.items + queue), tl.load(queues.lone_heads + queue)
    past_lone = ticket - lone_heads * items
    together, divisor = T.kv_heads - lone_heads, tl.maximum(items, 1)
    item = tl.load(queues.first_item + queue) + tl.where(past_lone < 0, ticket % divisor, past_lone // together)
    head = tl.where(past_lone < 0, ticket // divisor, lone_heads + past_lone % together)
    return tl.where(ticket < items * T.kv_heads, item * T.kv_heads + head, -1)


@triton.jit
def first_job(queues: Queues, T: tl.constexpr) -> tl.tuple:
    """This worker's queue and the job that is kept for it there, which takes no atomic operation."""
    past_wide = tl.program_id(0) - tl.load(queues.workers + WIDE)
    queue = tl.where(past_wide < 0, WIDE, NARROW)
    return queue, _job_at(queues, queue, tl.where(past_wide < 0, tl.program_id(0), past_wide), T)


@triton.jit
def _claim(queues: Queues, queue: tl.tensor, T: tl.constexpr) -> tl.tensor:
    ticket = tl.load(queues.workers + queue)
    if ticket < tl.load(queues.items + queue) * T.kv_heads:
        ticket += tl.atomic_add(queues.claimed + queue, 1, sem="relaxed")
    return _job_at(queues, queue, ticket, T)


@triton.jit
def next_job(queues: Queues, queue: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """A job from `queue`, or from the other queue once that is empty. Returns the queue too."""
    job = _claim(queues, queue, T)
    if job < 0:
        queue = 1 - queue
        job = _claim(queues, queue, T)
    return queue, job


@triton.jit
def reopen_queues(queues: Queues) -> None:
    tl.store(queues.claimed + tl.arange(0, 2), 0)
