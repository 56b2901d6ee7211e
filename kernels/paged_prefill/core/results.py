"""Where results go: the caller's output, or partial results in the plan's scratch."""

import triton
import triton.language as tl

from paged_prefill.core.layer import LOG2_E, Layer, head_scale, query_heads, scoring_of
from paged_prefill.core.softmax import NOTHING_SEEN, combine, exact_scale, log_sum_exp, normaliser
from paged_prefill.plan.tables import Partials


@triton.jit
def conclude(
    top: tl.tensor, total: tl.tensor, query_rows: tl.tensor, stored: tl.tensor, in_request: tl.tensor,
    kv_head: tl.tensor, layer: Layer, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """End the softmax of rows that have seen all their keys. Returns what turns their weighted sums into the output."""
    heads, factors = query_heads(query_rows, kv_head, T), 1.0
    scale = scoring_of(layer, query_rows, kv_head, 1.0, T).scale
    if layer.sinks is not None:
        sinks = tl.load(layer.sinks + heads, in_request, -float("inf")).to(tl.float32) * LOG2_E
        # The minimum also keeps this product from fusing with the subtraction of its own rounded value.
        sinks = tl.minimum(sinks * (exact_scale(sinks, scale) / scale), -NOTHING_SEEN)
        factors, top, total = combine((1.0, top, total), (0.0, sinks, 1.0))
    if layer.lse is not None:
        lse = log_sum_exp(top, total, scale)
        tl.store(layer.lse + (query_rows // T.group).to(tl.int64) * (T.kv_heads * T.group) + heads, lse, stored)
    factors = normaliser(total) * factors
    if layer.head_scales is not None:
        factors *= head_scale(layer.head_scales[1], kv_head)
    if layer.output_scale is not None:
        factors /= tl.load(layer.output_scale)
    return factors


@triton.jit
def locate_partials(partials: Partials, slots: tl.tensor, kv_head: tl.tensor, T: tl.constexpr) -> Partials:
    index = slots * T.kv_heads + kv_head
    return Partials(partials.sums + index * T.value_size, partials.top + index, partials.total + index)
