"""What a contender hands over to be timed, and the pieces that several contenders need."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from .batch import Batch, Layer
from .glue import quantise
from .results import E4M3_ROUNDING, TOLERANCE

QUERY_SCALE = 1 / 20


@dataclass(frozen=True)
class Launch:
    """One way to run a batch: a call for each layer, ready to go, and the planning call if that is to be timed."""

    layers: Sequence[Callable[..., object]]
    plan: Callable[[], object] | None = None
    notes: Sequence[str] = ()
    fp8_arithmetic: bool = False
    """Queries, and in a peer probabilities too, are rounded to e4m3 by design."""
    context_only: bool = False
    """The output leaves out the keys of the new tokens."""
    eager_plan: Callable[[], object] | None = None
    """A planning call that no graph can capture, and so is timed by the host's clock."""
    skipped: float | None = None
    """The share of its key tiles that skip-softmax left out."""

    def error_limit(self, batch: Batch) -> float:
        """Independent roundings add in quadrature. The query's reaches the weights in proportion to the scores."""
        gains = [batch.case.spread, 1] * self.fp8_arithmetic + [1] * batch.case.fp8_output
        return TOLERANCE + E4M3_ROUNDING * math.hypot(*gains)


# Takes the kind of `Batch` that its cases make. The fastest launch counts, and none means that it does not apply.
Contender = Callable[[Any], list[Launch]]

FP8_QUERY_NOTE = "fp8 query, its quantisation not timed"


def fp8_query(layer: Layer) -> tuple[Tensor, Tensor]:
    """The query in e4m3, and its scale. torch.compile fuses this into the ops before attention, so it is not timed."""
    return (layer.query / QUERY_SCALE).to(torch.float8_e4m3fn), torch.full((1,), QUERY_SCALE, device=layer.query.device)


def unfused_output(peer: Callable[..., list[Launch]]) -> Callable[..., list[Launch]]:
    """Give fp8 output to a peer that writes only 16 bits, as vLLM does: by one more kernel, which is timed."""

    def attend(call: Callable[[], object], wide: Layer, narrow: Layer, scale: Tensor) -> None:
        call()
        quantise(narrow.output, wide.output, scale)

    @wraps(peer)
    def contender(batch: Batch, **options: object) -> list[Launch]:
        if batch.output_scale is None:
            return peer(batch, **options)
        wide = copy(batch)
        wide.layers = [replace(x, output=torch.empty_like(x.output, dtype=batch.dtype)) for x in batch.layers]
        return [
            replace(
                launch,
                layers=[
                    partial(attend, *parts, batch.output_scale)
                    for parts in zip(launch.layers, wide.layers, batch.layers, strict=True)
                ],
                notes=[*launch.notes, "output quantised by a further kernel, timed"],
            )
            for launch in peer(wide, **options)
        ]

    return contender
