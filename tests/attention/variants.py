"""The combinations of features that these tests run. On a GPU each one costs seconds of compilation."""

from dataclasses import dataclass, field, replace
from itertools import cycle

import pytest
import torch
from batches import as_requests, make_batch
from setups import BF16, LIMITS, SMALL_HEADS
from torch import bfloat16, float16, int8
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

from paged_prefill import Geometry, Mask, PagedAttention, Rope, Shard, SkipSoftmax, Tuning

ON_GPU = torch.cuda.is_available()
WIDE_ROWS = 140 if ON_GPU else 20  # More than a row tile, or for the interpreter just more than a narrow item.
SHIFTS = (0, 37, -5, 260, 1, -130, 37)
HARMLESS_FACTOR = 1e-7
"""What skip-softmax may drop with it is below the rounding of float32."""


@dataclass(frozen=True)
class Variant:
    name: str
    geometry: Geometry = BF16
    mask: Mask = field(default_factory=Mask)
    scales: str | None = None
    soft_cap: float | None = None
    alibi: str | None = None
    sinks: torch.dtype | None = None
    fp8_output: bool = False
    batch_invariant: bool = False
    fp8_queries: bool = False
    splits: int | None = 2
    rope: Rope | None = None
    shifted: bool = False
    skips: bool = False

    @property
    def fp8_product(self):
        """Whether the Hopper kernel multiplies queries and keys on fp8 tensor cores."""
        static_fp8 = self.geometry.cache_dtype in (e4m3, e5m2) and self.scales != "token" and not self.rope
        return static_fp8 and (self.fp8_queries or self.geometry.dtype == bfloat16)

    def attention(self, device, kernel):
        options = {"tuning": Tuning(splits=self.splits), "mask": self.mask, "batch_invariant": self.batch_invariant}
        return PagedAttention(self.geometry, LIMITS, device, kernel, fp8_queries=self.fp8_queries, **options)

    def batch(self, requests, device, **options):
        options = {"mask": self.mask, "scales": self.scales, "coarse": self.fp8_product} | options
        if self.shifted:
            requests = [replace(r, shift=r.shift or shift) for r, shift in zip(as_requests(requests), cycle(SHIFTS))]
        batch = replace(make_batch(self.geometry, requests, device, **options), fp8_queries=self.fp8_queries)
        heads = self.geometry.query_heads
        if self.soft_cap:
            batch.score_changes["soft_cap"] = self.soft_cap
        if self.alibi:
            slopes = torch.logspace(-8 / heads, -8, heads, base=2, device=device)
            batch.score_changes |= {"alibi_slopes": slopes, "alibi_sqrt": self.alibi == "sqrt"}
        if self.sinks:
            batch.score_changes["sinks"] = torch.linspace(6, -1, heads, device=device).to(self.sinks)
        if self.rope:
            batch.score_changes["rope"] = self.rope
        if self.skips:
            batch.skip_softmax = SkipSoftmax(HARMLESS_FACTOR)
        if self.fp8_output:
            batch.output_scale = torch.tensor([0.003], device=device)  # Rows with few keys saturate.
        return batch

    def queries_for(self, rows):
        return -(-rows * self.geometry.kv_heads // self.geometry.query_heads)


PLAIN = Variant("plain")
WINDOW = Variant("window", mask=Mask(300))
SPANS = Variant("spans", mask=Mask(spans=True))
SPANS_OVER_WINDOW = Variant("spans-over-window", mask=Mask(16, spans=True))
WINDOW_OVER_SPANS = Variant("window-over-spans", mask=Mask(16, spans=True, window_limits_spans=True))
OPEN_PREFIX = Variant("open-prefix", mask=Mask(100, open_prefix=True))
SHARD = Variant("shard", mask=Mask(shard=Shard(1, 2)))
SOFT_CAP = Variant("soft-cap", soft_cap=2.5)  # Low enough to bend standard normal scores.
ALIBI = Variant("alibi", alibi="linear")
ALIBI_SQRT = Variant("alibi-sqrt", alibi="sqrt")
SINKS = Variant("sinks", sinks=torch.float32)
E4M3 = Variant("e4m3", replace(BF16, cache_dtype=e4m3), scales="tensor")
FP8_QUERIES = replace(E4M3, name="fp8-queries", fp8_queries=True)
INT8_TOKENS = Variant("int8-tokens", replace(BF16, cache_dtype=int8), scales="token")
FP8_OUTPUT = Variant("fp8-output", fp8_output=True)
INVARIANT = Variant("invariant", SMALL_HEADS, batch_invariant=True, splits=None)
UNPAGED = Variant("unpaged-72", Geometry(2, 2, 72, None, bfloat16))
BITS = Variant("bits", mask=Mask(pattern="bits"))
ITEMS = Variant("items", mask=Mask(pattern="items"))
ROPE = Variant("rope", replace(BF16, dtype=float16, cache_dtype=float16), rope=Rope(), shifted=True)
SKIPPING = Variant("skipping", skips=True, splits=1)
ALONE = [
    *(PLAIN, WINDOW, SPANS, SPANS_OVER_WINDOW, WINDOW_OVER_SPANS, OPEN_PREFIX, SHARD),
    *(SOFT_CAP, ALIBI, ALIBI_SQRT, SINKS, E4M3, FP8_QUERIES, INT8_TOKENS, FP8_OUTPUT, INVARIANT, UNPAGED),
    *(BITS, ITEMS, ROPE, SKIPPING),
]

# These are named for their head sizes and for what sets them apart.
LOCAL_ENCODER = Variant("32-unpaged-window", Geometry(2, 2, 32, None, float16), Mask(24), splits=1)
ODD_INT8 = Variant("40-int8-alibi", Geometry(6, 2, 40, 48, float16, 0, int8), scales="head", alibi="linear")
FP8_WINDOW = Variant(
    "64-e4m3-window-sinks", Geometry(16, 2, 64, 32, bfloat16, 0, e4m3), Mask(512), "tensor", sinks=bfloat16, splits=1
)
WIDER_VALUES = Variant(
    "64to128-shard-open-prefix", Geometry(4, 1, 64, 16, float16, 128), Mask(150, open_prefix=True, shard=Shard(0, 3, 4))
)
PAGES_OF_544 = Variant("80-page544-alibi-window", Geometry(3, 1, 80, 544, bfloat16), Mask(1000), alibi="sqrt", splits=1)
PAGES_OF_1056 = Variant("96-page1056-e4m3-tokens", Geometry(4, 2, 96, 1056, float16, 0, e4m3), Mask(200), "token")
ODD_E5M2 = Variant("120-e5m2-soft-cap", Geometry(4, 2, 120, 16, bfloat16, 0, e5m2), scales="head", soft_cap=2.5)
FP8_IN_AND_OUT = Variant(
    "128to64-fp8-in-and-out", Geometry(8, 2, 128, 64, float16, 64, e4m3), scales="head", sinks=float16, fp8_output=True
)
EVERY_SCORE_CHANGE = Variant(
    "160-every-score-change", Geometry(4, 1, 160, 32, bfloat16), Mask(130, open_prefix=True),
    soft_cap=2.5, alibi="linear", sinks=torch.float32,
)  # fmt: skip
SHARDED_SPANS = Variant(
    "192-shard-spans", Geometry(2, 1, 192, 16, bfloat16), Mask(200, spans=True, shard=Shard(2, 3, 16)), splits=1
)
NARROWER_VALUES = Variant("192to128-window-sinks", Geometry(8, 1, 192, 128, bfloat16, 128), Mask(128), sinks=bfloat16)
INVARIANT_WINDOW = Variant(
    "224-invariant-window", Geometry(4, 1, 224, 16, bfloat16, 0, e4m3), Mask(200), "token",
    alibi="linear", batch_invariant=True, splits=None,
)  # fmt: skip
CAPPED_SPANS = Variant(
    "256-spans-soft-cap", Geometry(2, 1, 256, 16, bfloat16), Mask(260, spans=True, window_limits_spans=True),
    soft_cap=2.5, splits=None,
)  # fmt: skip
INVARIANT_FP8 = Variant(
    "256-e4m3-invariant", Geometry(4, 2, 256, 16, bfloat16, 0, e4m3), scales="head", batch_invariant=True, splits=None
)
LARGE_FP8_QUERIES = Variant(
    "256-fp8-queries-alibi", Geometry(4, 2, 256, 16, float16, 0, e4m3), scales="head", alibi="linear", fp8_queries=True
)
LARGEST_HEADS = Variant("512-spans", Geometry(4, 1, 512, 16, bfloat16), Mask(spans=True))
LARGEST_FP8_HEADS = Variant("512-e4m3", Geometry(4, 1, 512, 64, bfloat16, 0, e4m3), scales="tensor", splits=1)
WINDOWED_BITS = Variant(
    "64-page5-bits-window", Geometry(6, 2, 64, 5, float16), Mask(300, window_ahead=False, pattern="bits"),
    soft_cap=2.5, splits=None,
)  # fmt: skip
UNPAGED_BITS = Variant(
    "256-unpaged-bits-alibi", Geometry(2, 2, 256, None, bfloat16), BITS.mask, alibi="linear", shifted=True, splits=1
)
INVARIANT_BITS = Variant(
    "128-e4m3-bits-invariant", Geometry(8, 2, 128, 64, bfloat16, 0, e4m3), BITS.mask, "head",
    sinks=bfloat16, batch_invariant=True, splits=None,
)  # fmt: skip
LARGEST_BITS = Variant("512-bits", LARGEST_HEADS.geometry, BITS.mask)
WINDOWED_ITEMS = Variant(
    "64-page1-int8-items-window", Geometry(3, 1, 64, 1, bfloat16, 0, int8), Mask(200, pattern="items"), "token",
    sinks=torch.float32,
)  # fmt: skip
LARGEST_ITEMS = Variant("512-items", Geometry(2, 1, 512, 64, float16), ITEMS.mask, splits=None)
ROTATED_WINDOW = Variant(
    "64-page5-rope-window", Geometry(4, 4, 64, 5, bfloat16), Mask(150), sinks=bfloat16, rope=Rope(5e5, 8.0), splits=1
)
ROTATED_FP8 = Variant(
    "128-e4m3-rope", Geometry(8, 2, 128, 64, bfloat16, 0, e4m3), scales="head", soft_cap=2.5, rope=Rope(), shifted=True
)
ROTATED_ITEMS = Variant(
    "256-unpaged-rope-items", Geometry(4, 1, 256, None, float16), ITEMS.mask, rope=Rope(1e6, 0.5), shifted=True
)
INVARIANT_ROPE = Variant(
    "256-int8-rope-invariant", Geometry(2, 1, 256, 16, float16, 0, int8), scales="token",
    rope=Rope(), batch_invariant=True, splits=None,
)  # fmt: skip
SKIPPING_FP8 = Variant(
    "64-e4m3-skipping-window", Geometry(8, 2, 64, 64, bfloat16, 0, e4m3), Mask(1500), "tensor",
    sinks=torch.float32, skips=True,
)  # fmt: skip
SKIPPING_ALIBI = Variant(
    "256-skipping-alibi", Geometry(4, 2, 256, 16, bfloat16), soft_cap=30.0, alibi="linear", shifted=True, skips=True,
    splits=3,
)  # fmt: skip
SKIPPING_ROTATED_BITS = Variant(
    "128-page1-skipping-rope-bits", Geometry(4, 1, 128, 1, float16), BITS.mask, rope=Rope(), skips=True, splits=1
)
COMBINED = [
    *(LOCAL_ENCODER, ODD_INT8, FP8_WINDOW, WIDER_VALUES, PAGES_OF_544, PAGES_OF_1056, ODD_E5M2, FP8_IN_AND_OUT),
    *(EVERY_SCORE_CHANGE, SHARDED_SPANS, NARROWER_VALUES, INVARIANT_WINDOW, CAPPED_SPANS),
    *(INVARIANT_FP8, LARGE_FP8_QUERIES, LARGEST_HEADS, LARGEST_FP8_HEADS),
    *(WINDOWED_BITS, UNPAGED_BITS, INVARIANT_BITS, LARGEST_BITS, WINDOWED_ITEMS, LARGEST_ITEMS),
    *(ROTATED_WINDOW, ROTATED_FP8, ROTATED_ITEMS, INVARIANT_ROPE, SKIPPING_FP8, SKIPPING_ALIBI, SKIPPING_ROTATED_BITS),
]
VARIANTS = [*ALONE, *COMBINED]

# Beside the Hopper kernel, the portable one runs only these. They hold every feature between them.
PORTABLE_ON_HOPPER = [
    *(LOCAL_ENCODER, ODD_E5M2, FP8_IN_AND_OUT, EVERY_SCORE_CHANGE, SHARDED_SPANS, INVARIANT_WINDOW, LARGEST_HEADS),
    *(FP8_QUERIES, ROTATED_ITEMS, SKIPPING_ROTATED_BITS, LARGEST_BITS),
]


def each(*variants, on_gpu=(), memcheck=()):
    """Runs a test for `variants`, and for those in `on_gpu` too where it does not take the interpreter's time."""
    chosen = dict.fromkeys([*variants, *(on_gpu if ON_GPU else ())])
    marks = {variant: [pytest.mark.memcheck] for variant in memcheck}
    return pytest.mark.parametrize("variant", [pytest.param(v, id=v.name, marks=marks.get(v, ())) for v in chosen])
