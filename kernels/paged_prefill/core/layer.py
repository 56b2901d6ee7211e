"""What may differ between the layers that share a plan, and how it changes their scores."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from paged_prefill.core.precision import tanh

LOG2_E = tl.constexpr(math.log2(math.e))


class Layer(NamedTuple):
    """A field that is None is compiled out."""

    scale: Any
    soft_cap: Any
    slopes: Any
    root_slopes: Any
    """The slopes of ALiBi's square-root form."""
    sinks: Any
    head_scales: Any
    """For keys and for values: the scales of a quantised cache, and their stride from head to head."""
    token_scales: Any
    """For keys and for values: a `CacheView` of scales."""
    output_scale: Any
    lse: Any
    rope_turns: Any
    skip_factor: Any
    skip_tally: Any


class Scoring(NamedTuple):
    """A logit in base 2 is `scale` times what `change_scores` makes of a dot product."""

    scale: tl.tensor
    cap_scale: tl.tensor
    slopes: tl.tensor


@triton.jit
def query_heads(query_rows: tl.tensor, kv_head: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return kv_head * T.group + tl.maximum(query_rows, 0) % T.group


@triton.jit
def head_scale(scales: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    return tl.load(scales[0] + kv_head * scales[1])


@triton.jit
def scoring_of(
    layer: Layer, query_rows: tl.tensor, kv_head: tl.tensor, query_scales: tl.tensor, T: tl.constexpr
) -> Scoring:
    scale = tl.cast(layer.scale, tl.float32)
    if layer.head_scales is not None:
        scale *= head_scale(layer.head_scales[0], kv_head)
    scale *= query_scales
    cap_scale, slopes = (query_rows * 0).to(tl.float32) + scale, scale
    if layer.soft_cap is not None:
        cap_scale, scale = cap_scale / layer.soft_cap, tl.cast(layer.soft_cap, tl.float32)
    if layer.slopes is not None:
        slopes = tl.load(layer.slopes + query_heads(query_rows, kv_head, T)) / scale
    if layer.root_slopes is not None:
        slopes = tl.load(layer.root_slopes + query_heads(query_rows, kv_head, T)) / scale
    return Scoring(scale * LOG2_E, cap_scale, slopes)


@triton.jit
def change_scores(
    scores: tl.tensor, columns: tl.tensor, origin: tl.tensor, positions: tl.tensor, scoring: Scoring, layer: Layer
) -> tl.tensor:
    """The scores are those of the keys `origin + columns`."""
    if layer.soft_cap is not None:
        scores = tanh(scores * scoring.cap_scale[:, None])
    distances = (positions[:, None] - origin).to(tl.float32) - columns.to(tl.float32)
    if layer.slopes is not None:
        scores -= distances * scoring.slopes[:, None]
    if layer.root_slopes is not None:
        scores -= tl.sqrt(tl.maximum(distances, 0.0)) * scoring.slopes[:, None]
    return scores
