"""The tables that make up a plan. Each field is an array of fixed size and address.

A *span* is a set of rows over a range of keys: a request over the keys that are its own, or the members of a shared
prefix stacked together. A span is cut into *tiles* of rows, and a tile's keys into *items*. A *job* is an item for one
KV head, so that the plan's size does not grow with the number of heads.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from paged_prefill.geometry import Limits
from paged_prefill.tiling import UNPAGED, Tiling

Array = Any  # a torch tensor on the host and a pointer in a kernel

WIDE, NARROW = tl.constexpr(0), tl.constexpr(1)
"""The two queues: items bound by arithmetic, and items bound by memory."""

CHAIN_LINKS = tl.constexpr(8)
SHARED_LEVELS = tl.constexpr(6)
"""The most nested prefixes that a request takes part in."""
SEARCHED_REQUESTS = tl.constexpr(1024)
"""Sharing is sought among this many requests at the front of the batch."""

STACKED_SCRATCH_BYTES = 64 << 20
SPLIT_JOBS_PER_WORKER = 4
FEWEST_SPLIT_JOBS = 512


class Counts(NamedTuple):
    tokens: Array
    tiles: Array
    merges: Array
    slots: Array
    most_parts: Array


class Requests(NamedTuple):
    first_row: Array
    rows: Array
    first_position: Array
    ahead: Array
    """How many positions past its own a row sees."""
    prefix: Array
    """The length of its open prefix."""
    levels: Array
    """How many shared prefixes it is stacked into."""
    stack: Array
    """[request, level]: the request in whose name that prefix's span is filed."""
    row_in_stack: Array
    """[request, level]"""
    stack_tile: Array
    """The first tile of the span filed in this request's name."""


class Chains(NamedTuple):
    """[link, request]: up to key tile `depth`, the request reads the same pages as the earlier request `leader`."""

    leader: Array
    depth: Array
    branch: Array
    """[request]: the depth of its last link to another request, or -1 if no other begins as it does."""


class Reach(NamedTuple):
    """The keys of a tile of rows. Some row sees each *live* key, and every row sees the *clear* ones."""

    live_end: Array
    clear_end: Array
    live_start: Array
    """Like `clear_start`, it is kept only under a window."""
    clear_start: Array
    lead_end: Array
    """With an open prefix, the steps begin with the keys below this, and then skip `gap` keys to the window."""
    gap: Array


class Tiles(NamedTuple):
    request: Array
    stacked: Array
    first_row: Array
    """Counted from the start of the span."""
    rows: Array
    first_key: Array
    """With a pattern, here and in `Items`: the first entry in `Work.key_tiles`."""
    reach: Reach
    order: Array
    """Sorts tiles by queue, then longest first. It is 64-bit and unique, so the plan does not depend on timing."""
    overruns: Array
    pieces: Array


class Rows(NamedTuple):
    """[tile, row]"""

    query_row: Array
    """`token * group + head in the group`, or -1 past the tile's last row."""
    visible_start: Array
    visible_end: Array
    position: Array
    slot: Array
    """Where piece 0 leaves its partial result. Piece n uses the nth slot after it."""
    pattern: Array


class Items(NamedTuple):
    first_row: Array
    """An index into `Rows`."""
    rows: Array
    first_offset: Array
    """That of its request's key 0."""
    first_key: Array
    steps: Array
    piece: Array
    """-1 if the item writes the output itself."""
    reach: Reach


class Queues(NamedTuple):
    first_item: Array
    items: Array
    workers: Array
    """How many workers start on this queue."""
    lone_heads: Array
    """How many KV heads run one after another, before the rest run together."""
    claimed: Array


class Merges(NamedTuple):
    query_row: Array
    first_slot: Array
    parts: Array


class Partials(NamedTuple):
    """[slot, KV head], in float32."""

    sums: Array
    top: Array
    total: Array


class Work(NamedTuple):
    """What the attention kernels read."""

    offsets: Array
    """[request, run]: the run's first slot in the cache, `page * page size + row in the page`."""
    key_tiles: Array
    """[tile, entry]. `core.patterns` describes them, and `Rows.pattern`."""
    rows: Rows
    items: Items
    queues: Queues
    partials: Partials


class Plan(NamedTuple):
    counts: Counts
    requests: Requests
    chains: Chains
    tiles: Tiles
    merges: Merges
    work: Work


class Capacity(NamedTuple):
    """Bounds that the planner keeps to, so that no batch within the limits overflows a table."""

    offsets_per_request: int
    stacked_slots: int
    split_jobs: int
    """For each queue."""
    entries_per_tile: int

    @classmethod
    def of(cls, tiling: Tiling, limits: Limits, share_prefixes: bool) -> "Capacity":
        offsets_per_request = math.ceil(limits.context / tiling.run)
        if limits.requests * offsets_per_request >= 1 << 31:
            raise ValueError(f"{limits.requests} requests of {limits.context} tokens need over 2**31 offsets")
        if limits.tokens * tiling.group * tiling.kv_heads >= 1 << 30:
            raise ValueError(f"limits.tokens ({limits.tokens}) times the query heads must stay below 2**30")
        stacked_slots = min(
            STACKED_SCRATCH_BYTES // (4 * tiling.kv_heads * tiling.value_size),
            limits.tokens * tiling.group * (SHARED_LEVELS.value + 1),
        )
        split_jobs = max(SPLIT_JOBS_PER_WORKER * tiling.workers, FEWEST_SPLIT_JOBS)
        entries = math.ceil(limits.context / tiling.keys) if tiling.pattern else 0
        if _count_tiles(tiling, limits, 0) * entries >= 1 << 31:
            raise ValueError(f"a pattern of {limits.tokens} tokens by {limits.context} keys has over 2**31 tiles")
        if tiling.batch_invariant:
            return cls(offsets_per_request, 0, 0, entries)
        shares = share_prefixes and tiling.page_size != UNPAGED and not tiling.pattern
        return cls(offsets_per_request, stacked_slots if shares else 0, split_jobs, entries)


def _count_tiles(tiling: Tiling, limits: Limits, stacked_slots: int) -> int:
    spans = limits.requests + min(limits.requests, SEARCHED_REQUESTS.value)
    return spans + (limits.tokens * tiling.group + stacked_slots) // tiling.rows


def _sizes(tiling: Tiling, limits: Limits, capacity: Capacity) -> Plan:
    """The plan with each array's length, in 32-bit words, in its place."""

    def all_of(table: Any, length: int) -> Any:
        return table(*[length] * len(table._fields))

    requests, rows = limits.requests, limits.tokens * tiling.group
    searched = min(requests, SEARCHED_REQUESTS.value)
    tiles = _count_tiles(tiling, limits, capacity.stacked_slots)
    pieces = capacity.split_jobs // tiling.kv_heads
    items = tiles + 2 * pieces
    slots = capacity.stacked_slots + pieces * (tiling.rows + tiling.narrow_rows)
    levels, links = searched * SHARED_LEVELS.value, SEARCHED_REQUESTS.value * (CHAIN_LINKS.value + 1)
    return Plan(
        counts=all_of(Counts, 1),
        requests=all_of(Requests, requests)._replace(stack=levels, row_in_stack=levels),
        chains=Chains(links, links, searched),
        tiles=all_of(Tiles, tiles)._replace(order=2 * tiles, reach=all_of(Reach, tiles)),
        merges=all_of(Merges, min(rows, slots)),
        work=Work(
            offsets=requests * capacity.offsets_per_request,
            key_tiles=tiles * capacity.entries_per_tile,
            rows=all_of(Rows, tiles * tiling.rows)._replace(pattern=2 * tiles * tiling.rows * bool(tiling.pattern)),
            items=all_of(Items, items)._replace(reach=all_of(Reach, items)),
            queues=all_of(Queues, 2),
            partials=all_of(Partials, slots * tiling.kv_heads)._replace(
                sums=slots * tiling.kv_heads * tiling.value_size
            ),
        ),
    )


def _padded_bytes(words: int) -> int:
    return (words // 32 + 1) * 128


def plan_bytes(tiling: Tiling, limits: Limits, capacity: Capacity) -> int:
    return sum(map(_padded_bytes, tree_leaves(_sizes(tiling, limits, capacity))))


def scratch_bytes(tiling: Tiling, limits: Limits, capacity: Capacity) -> int:
    """The part of `plan_bytes` that holds partial results."""
    return sum(map(_padded_bytes, _sizes(tiling, limits, capacity).work.partials))


def lay_out(
    buffer: torch.Tensor, tiling: Tiling, limits: Limits, capacity: Capacity, scratch: torch.Tensor | None = None
) -> Plan:
    """Divide `buffer`, of `plan_bytes` bytes, into the plan's arrays. The last `scratch_bytes` may lie in `scratch`."""
    words, structure = tree_flatten(_sizes(tiling, limits, capacity))
    sizes, tables = [_padded_bytes(count) for count in words], len(words) - len(Partials._fields)
    scratch = buffer[sum(sizes[:tables]) :] if scratch is None else scratch
    arrays = [array.view(torch.int32) for array in _split(buffer, sizes[:tables])]
    partials = [array.view(torch.float32) for array in _split(scratch, sizes[tables:])]
    plan: Plan = tree_unflatten(arrays + partials, structure)
    tiles = plan.tiles._replace(order=plan.tiles.order.view(torch.int64))
    rows = plan.work.rows._replace(pattern=plan.work.rows.pattern.view(torch.int64))
    return plan._replace(tiles=tiles, work=plan.work._replace(rows=rows))


def _split(buffer: torch.Tensor, sizes: list[int]) -> tuple[torch.Tensor, ...]:
    return buffer[: sum(sizes)].split(sizes)
