"""Skip-softmax: which tiles of keys are negligible."""

import triton
import triton.language as tl

from paged_prefill.core.layer import Layer
from paged_prefill.core.softmax import exponent_of
from paged_prefill.plan.tables import Rows


@triton.jit
def least_weight(rows: Rows, layer: Layer) -> tl.tensor:
    """For each row, the weight below which a key is negligible. It never exceeds that of the row's top."""
    return tl.minimum(tl.cast(layer.skip_factor, tl.float32) / rows.visible_end.to(tl.float32), 1.0)


@triton.jit
def is_needed(peaks: tl.tensor, least_exponents: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """It rounds as `raise_top` does, so a score that would raise the top always passes."""
    return exponent_of(peaks, scale) >= least_exponents


@triton.jit
def count_skipped(steps: tl.tensor, skipped: tl.tensor, layer: Layer) -> None:
    if layer.skip_tally is not None:
        tl.atomic_add(layer.skip_tally, steps.to(tl.int64), sem="relaxed")
        tl.atomic_add(layer.skip_tally + 1, skipped.to(tl.int64), sem="relaxed")
