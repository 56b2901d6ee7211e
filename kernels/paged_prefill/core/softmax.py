"""The online softmax, in base 2.

A row's state is `top`, which is taken off every exponent to keep the weights in range, and `total`, their sum.
"""

import triton
import triton.language as tl

NOTHING_SEEN = tl.constexpr(-3.4028234663852886e38)
"""The first `top`. It is finite so that differences of tops are never NaN."""

HUGE = tl.constexpr(2.0**28)


@triton.jit
def exact_scale(exponents: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The scale to use for rows with these exponents.

    A weight costs one fused multiply-add, `score * scale - top`, which leaves the rounding error of `top` in the
    exponent. That cancels in the softmax, but past HUGE it would overflow. There any two distinct float32 scores
    are already a factor 2**16 apart in weight, so the scale is raised to a power of two, which does not round.
    """
    bits = scale.to(tl.int32, bitcast=True)
    power_of_two = tl.cast((bits + 0x7FFFFF) & 0x7F800000, tl.float32, bitcast=True)
    return tl.where(tl.abs(exponents) > HUGE, power_of_two, scale)


@triton.jit
def exponent_of(peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return peak * exact_scale(peak * scale, scale)


@triton.jit
def raise_top(scores: tl.tensor, top: tl.tensor, scale: tl.tensor, TOLERATED: tl.constexpr = None) -> tl.tensor:
    """With TOLERATED, a row keeps its top unless an exponent would exceed that."""
    peak = tl.max(scores, 1)
    raised = tl.maximum(top, exponent_of(peak, scale))
    if TOLERATED is not None:
        raised = tl.where(tl.fma(peak, exact_scale(top, scale), -top) > TOLERATED, raised, top)
    return raised


@triton.jit
def weigh(scores: tl.tensor, top: tl.tensor, exact_scales: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * exact_scales[:, None] - top[:, None])


@triton.jit
def decay(top: tl.tensor, new_top: tl.tensor) -> tl.tensor:
    """The factor that brings sums made under `top` into line with `new_top`."""
    return tl.exp2(top - new_top)


@triton.jit
def combine(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    """Join two partial results, each (weighted sums, top, total)."""
    top = tl.maximum(first[1], second[1])
    first_share, second_share = decay(first[1], top), decay(second[1], top)
    return first[0] * first_share + second[0] * second_share, top, first[2] * first_share + second[2] * second_share


@triton.jit
def normaliser(total: tl.tensor) -> tl.tensor:
    """What turns the weighted sums into the output. A row that saw nothing gives zeros."""
    return 1.0 / tl.where(total > 0, total, 1.0)


@triton.jit
def log_sum_exp(top: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """In natural log. A row that saw nothing gives minus infinity."""
    return (top * (scale / exact_scale(top, scale)) + tl.log2(total)) * 0.6931471805599453
