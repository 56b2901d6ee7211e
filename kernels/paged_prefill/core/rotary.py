"""Rotary position embedding."""

import math

import triton
import triton.language as tl

from paged_prefill.core.jobs import Job
from paged_prefill.core.precision import cos_and_sin
from paged_prefill.plan.tables import Work

TURN = tl.constexpr(math.tau)
HALF_A_TURN = tl.constexpr(1 << 31)


@triton.jit
def origin_of(job: Job, work: Work, T: tl.constexpr) -> tl.tensor:
    """Where positions count from. Only distances matter, and what hardly turns loses nothing when it is rounded."""
    return 0 if T.batch_invariant else tl.load(work.rows.position + job.first_row)


@triton.jit
def rotation(positions: tl.tensor, turns: tl.tensor) -> tl.tuple:
    """The cosine and sine at these positions. `scoring.turns_of` says what `turns` are."""
    angle = tl.cast(positions, tl.uint32) * turns.to(tl.uint32) + HALF_A_TURN
    # As the mantissa of a float between 1 and 2, which takes no conversion. Sines are most exact around zero.
    return cos_and_sin((angle >> 9 | 0x3F800000).to(tl.float32, bitcast=True) * TURN - 1.5 * TURN)


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, by: tl.tuple) -> tl.tuple:
    return first * by[0] - second * by[1], second * by[0] + first * by[1]
