"""Attention in plain Triton, over the same plan as the Hopper kernel."""

import triton
import triton.language as tl

from paged_prefill.core.jobs import Job, first_job, load_job, next_job
from paged_prefill.core.layer import Layer, Scoring, change_scores, scoring_of
from paged_prefill.core.patterns import WORD, pattern_word
from paged_prefill.core.precision import fp8_scales, narrowed, product, weight_dtype, widened
from paged_prefill.core.results import conclude, locate_partials
from paged_prefill.core.rotary import origin_of, rotate, rotation
from paged_prefill.core.skipping import count_skipped, is_needed, least_weight
from paged_prefill.core.softmax import NOTHING_SEEN, decay, exact_scale, raise_top, weigh
from paged_prefill.core.views import CacheView, HeadsView, channels_of, locate_rows, locate_slots
from paged_prefill.core.visibility import KeyTile, key_tile, load_rows, locate_keys, visible_keys
from paged_prefill.launch import entry_point
from paged_prefill.plan.tables import Rows, Work

# Pipelining the loads was slower on an H100, and would not fit smaller GPUs' shared memory.
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1}
KEYS, VALUES = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _load_tile(
    cache: tl.tuple, SIDE: tl.constexpr, slots: tl.tensor, live: tl.tensor, job: Job, layer: Layer,
    DTYPE: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels, in_head = channels_of(T.head_size if SIDE == KEYS else T.value_size)
    stored = tl.load(locate_slots(cache[SIDE], slots, job.kv_head, T.page_size) + channels, live & in_head, 0.0)
    scales = None
    if layer.token_scales is not None:
        scales = tl.load(locate_slots(layer.token_scales[SIDE], slots, job.kv_head, T.page_size), live, 0.0)
    return widened(stored, scales, DTYPE)


@triton.jit
def _rotated(heads: tl.tensor, positions: tl.tensor, job: Job, work: Work, layer: Layer, T: tl.constexpr) -> tl.tensor:
    if layer.rope_turns is not None:
        HALF: tl.constexpr = heads.shape[1] // 2
        first, second = tl.split(tl.reshape(heads.to(tl.float32), [heads.shape[0], 2, HALF]).permute(0, 2, 1))
        turns = tl.load(layer.rope_turns + tl.arange(0, HALF)[None, :])
        first, second = rotate(first, second, rotation(positions[:, None] - origin_of(job, work, T), turns))
        heads = narrowed(tl.reshape(tl.join(first, second).permute(0, 2, 1), heads.shape), heads.dtype)
    return heads


@triton.jit
def _visible(rows: Rows, tile: KeyTile, T: tl.constexpr) -> tl.tensor:
    starts, ends = visible_keys(rows, tile, T)
    keys = tile.first_key + tl.arange(0, T.keys)[None, :]
    visible = (starts <= keys) & (keys < ends)
    if T.pattern is not None:
        first_keys = tile.first_key + WORD * tl.arange(0, T.keys // WORD)[None, :]
        words = pattern_word(rows.pattern[:, None], first_keys, ends, T)
        visible &= tl.reshape(words[:, :, None] >> tl.arange(0, WORD)[None, None, :] & 1, visible.shape) != 0
    return visible


@triton.jit
def _step(
    state: tl.tuple, query: tl.tensor, rows: Rows, cache: tl.tuple, job: Job, step: tl.tensor, work: Work,
    scoring: Scoring, layer: Layer, T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    sums, top, total, skipped = state
    tile, columns = key_tile(job, step, work.key_tiles, T), tl.arange(0, T.keys)
    slots, live = locate_keys(work.offsets, job, tile, columns[:, None], T)
    keys = _load_tile(cache, KEYS, slots, live, job, layer, query.dtype, T)
    keys = _rotated(keys, tile.first_key + columns, job, work, layer, T)
    scores = change_scores(product(query, keys.T), columns[None, :], tile.first_key, rows.position, scoring, layer)
    if tile.masked:
        scores = tl.where(_visible(rows, tile, T), scores, -float("inf"))
    needed = True
    if layer.skip_factor is not None:
        needs = is_needed(tl.max(scores, 1), top + tl.log2(least_weight(rows, layer)), scoring.scale)
        needed = tl.max((needs & (rows.visible_end > 0)).to(tl.int32)) > 0
    if needed:
        new_top = raise_top(scores, top, scoring.scale)
        weights, factor = weigh(scores, new_top, exact_scale(new_top, scoring.scale)), decay(top, new_top)
        STORED: tl.constexpr = cache[VALUES].base.dtype.element_ty
        DTYPE: tl.constexpr = weight_dtype(query.dtype, STORED, layer.token_scales is not None)
        values = _load_tile(cache, VALUES, slots, live, job, layer, DTYPE, T)
        sums = product(narrowed(weights, DTYPE), values, sums * factor[:, None])
        top, total = new_top, total * factor + tl.sum(weights, 1)
    else:
        skipped += 1
    return sums, top, total, skipped


@triton.jit
def _attend(
    job: Job, queries: HeadsView, cache: tl.tuple, output: HeadsView, layer: Layer, work: Work,
    ROWS: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    rows = load_rows(work.rows, job.first_row + tl.arange(0, ROWS), job, T)
    source, exists = locate_rows(queries, rows.query_row, job.kv_head, T.group)
    channels, in_head = channels_of(T.head_size)
    query = tl.load(source[:, None] + channels, exists[:, None] & in_head, 0.0)
    query = _rotated(query, rows.position, job, work, layer, T)
    query_scales = 1.0
    if T.fp8_queries:
        query_scales = fp8_scales(tl.max(tl.abs(query.to(tl.float32)), 1))
        rounded = narrowed(query.to(tl.float32) / query_scales[:, None], tl.float8e4nv)
        query = widened(rounded, None, query.dtype)
    scoring = scoring_of(layer, rows.query_row, job.kv_head, query_scales, T)

    channels, in_head = channels_of(T.value_size)
    state = (
        tl.zeros([ROWS, channels.shape[1]], tl.float32),
        tl.full([ROWS], NOTHING_SEEN, tl.float32),
        tl.zeros([ROWS], tl.float32),
        job.steps * 0,
    )
    # From last to first, so that it skips what the Hopper kernel does.
    for step in range(job.steps - 1, -1, -1):
        state = _step(state, query, rows, cache, job, step, work, scoring, layer, T)
    sums, top, total, skipped = state
    count_skipped(job.steps, skipped, layer)

    if job.piece < 0:
        destination, _ = locate_rows(output, rows.query_row, job.kv_head, T.group)
        factors = conclude(top, total, rows.query_row, exists, exists, job.kv_head, layer, T)
        result = narrowed(sums * factors[:, None], output.base.dtype.element_ty)
        tl.store(destination[:, None] + channels, result, exists[:, None] & in_head)
    else:
        partial = locate_partials(work.partials, rows.slot + job.piece, job.kv_head, T)
        tl.store(partial.sums[:, None] + channels, sums, exists[:, None] & in_head)
        tl.store(partial.top, top, exists)
        tl.store(partial.total, total, exists)


@entry_point(triton.jit)
def portable_attention(
    keys: tl.tensor, keys_page: tl.int64, keys_head: tl.int64, keys_token: tl.int64,
    values: tl.tensor, values_page: tl.int64, values_head: tl.int64, values_token: tl.int64,
    query: tl.tensor, query_token: tl.int64, query_head: tl.int64,
    output: tl.tensor, tokens: tl.int32, output_token: tl.int64, output_head: tl.int64,
    layer: Layer, work: Work, T: tl.constexpr,
) -> None:  # fmt: skip
    queries = HeadsView(query, tokens, query_token, query_head)
    outputs = HeadsView(output, tokens, output_token, output_head)
    cache = CacheView(keys, keys_page, keys_head, keys_token), CacheView(values, values_page, values_head, values_token)
    queue, claimed = first_job(work.queues, T)
    if claimed < 0:
        queue, claimed = next_job(work.queues, queue, T)
    while claimed >= 0:
        job = load_job(work.items, claimed, T)
        # A tile of another height adds in another order.
        if not T.batch_invariant and job.rows <= T.narrow_rows:
            _attend(job, queries, cache, outputs, layer, work, T.narrow_rows, T)
        else:
            _attend(job, queries, cache, outputs, layer, work, T.rows, T)
        queue, claimed = next_job(work.queues, queue, T)
