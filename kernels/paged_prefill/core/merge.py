"""The kernel that follows attention: joins partial results, and zeroes the rows past the last request."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paged_prefill.core.jobs import reopen_queues
from paged_prefill.core.layer import Layer
from paged_prefill.core.precision import narrowed
from paged_prefill.core.results import conclude, locate_partials
from paged_prefill.core.softmax import NOTHING_SEEN, combine
from paged_prefill.core.views import HeadsView, channels_of, locate_rows
from paged_prefill.launch import entry_point
from paged_prefill.plan.tables import Counts, Merges, Partials, Queues
from paged_prefill.tiling import Tiling

MOST_PARTS_AT_ONCE = tl.constexpr(16)
RESIDENT_PROGRAMS = 3
"""For each worker. On Hopper no more fit on a multiprocessor, and the rest would start only as these ended."""


@triton.constexpr_function
def _rows_in_flight(tiling: Tiling) -> int:
    """The merge is bound by latency, so a program loads many parts of a few rows at once, or a few parts of many."""
    return 64 if tiling.value_size <= 128 else 32 if tiling.value_size <= 256 else 16


def merge_programs(tokens: int, tiling: Tiling) -> int:
    rows = tokens * tiling.group * tiling.kv_heads
    return min(RESIDENT_PROGRAMS * tiling.workers, rows * MOST_PARTS_AT_ONCE.value // _rows_in_flight.fn(tiling) + 1)


@triton.jit
def _merge_rows(
    output: HeadsView, layer: Layer, counts: Counts, merges: Merges, partials: Partials,
    PARTS: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = _rows_in_flight(T) // PARTS
    merged, tokens = tl.load(counts.merges), tl.load(counts.tokens)
    end = (merged + tl.maximum(output.tokens - tokens, 0) * T.group) * T.kv_heads
    channels, in_head = channels_of(T.value_size)
    for start in range(tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        jobs = start + tl.arange(0, ROWS)[:, None]
        merge, kv_head = jobs // T.kv_heads, jobs % T.kv_heads
        # A padding row is a merge of no parts.
        query_rows = tl.load(merges.query_row + merge, merge < merged, 0)
        query_rows = tl.where(merge < merged, query_rows, tokens * T.group + merge - merged)
        first_slot = tl.load(merges.first_slot + merge, merge < merged, 0)
        parts = tl.load(merges.parts + merge, merge < merged, 0)
        most_parts = tl.max(parts)
        if T.kernel == "hopper":
            gdc_wait()
        result = (
            tl.zeros([ROWS, channels.shape[1]], tl.float32),
            tl.full([ROWS, 1], NOTHING_SEEN, tl.float32),
            tl.zeros([ROWS, 1], tl.float32),
        )
        for first_part in range(0, most_parts, PARTS):
            loaded: tl.tuple = ()
            for part in tl.static_range(PARTS):
                source = locate_partials(partials, first_slot + first_part + part, kv_head, T)
                exists = first_part + part < parts
                sums = tl.load(source.sums + channels, exists & in_head, 0.0, eviction_policy="evict_first")
                loaded += ((sums, tl.load(source.top, exists, NOTHING_SEEN), tl.load(source.total, exists, 0.0)),)
            for part in tl.static_range(PARTS):
                result = combine(result, loaded[part])
        sums, top, total = result
        destination, exists = locate_rows(output, query_rows, kv_head, T.group)
        factors = conclude(top, total, query_rows, exists, merge < merged, kv_head, layer, T)
        tl.store(destination + channels, narrowed(sums * factors, output.base.dtype.element_ty), exists & in_head)


@entry_point(triton.jit)
def merge(
    output: tl.tensor, tokens: tl.int32, token_stride: tl.int64, head_stride: tl.int64, layer: Layer,
    counts: Counts, merges: Merges, partials: Partials, queues: Queues, T: tl.constexpr,
) -> None:  # fmt: skip
    if T.kernel == "hopper":
        gdc_launch_dependents()
    view = HeadsView(output, tokens, token_stride, head_stride)
    most_parts = tl.load(counts.most_parts)
    if most_parts <= 2:
        _merge_rows(view, layer, counts, merges, partials, 2, T)
    elif most_parts <= 8:
        _merge_rows(view, layer, counts, merges, partials, 8, T)
    else:
        _merge_rows(view, layer, counts, merges, partials, MOST_PARTS_AT_ONCE, T)
    if tl.program_id(0) == 0:
        # This wait also keeps the kernel alive until attention is done, which the next kernel relies on.
        if T.kernel == "hopper":
            gdc_wait()
        reopen_queues(queues)
