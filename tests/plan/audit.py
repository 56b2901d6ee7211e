"""Expands a plan as the kernels would, and holds it against the reference's dense masks and the block table."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.testing import assert_array_equal
from planning import DEVICE

from paged_prefill.core.jobs import _job_at
from paged_prefill.core.visibility import clear_steps_before
from paged_prefill.tiling import UNPAGED

TICKETS_AT_ONCE = STEPS_AT_ONCE = tl.constexpr(4096)


def audit(planned):
    """Asserts everything that makes a plan correct, and returns it."""
    visible = planned.visibility()
    _check_rows(planned)
    _check_loads(planned, visible)
    _check_pairs(planned, visible)
    _check_clear_steps(planned)
    _check_results(planned)
    _check_tickets(planned)
    return planned


def _take(array, indices):
    """Indexing that does not wrap around."""
    assert np.all(indices >= 0)
    return array[indices]


def _check_rows(planned):
    for item in planned.items:
        assert 0 < item.rows <= planned.tiling.rows
        assert item.steps > 0
        padding = item.first_row + np.arange(item.rows, planned.tiling.rows)
        assert (_take(planned.tables.work.rows.query_row, padding) == -1).all()
    _, rows = _expand(planned)
    owners = _take(planned.owners, rows.query_row)
    tokens_to_the_end = planned.queries.cumsum()[owners] - rows.query_row // planned.tiling.group
    assert_array_equal(rows.position, planned.lengths[owners] - tokens_to_the_end)


def _expand(planned):
    """A record for each (item, row): the item's fields, and the row's."""
    items, rows = planned.items, planned.tables.work.rows
    places = np.array([item.first_row + row for item in items for row in range(item.rows)], int)
    return np.repeat(items, items.rows), type(rows)(*(_take(column, places) for column in rows[:-1]), pattern=None)


def _check_loads(planned, visible):
    """An item loads only keys that some row of each of its requests sees, and from the slots where they lie."""
    tiling, seen = planned.tiling, [matrix.any(0) for matrix in visible]
    for item in planned.items:
        keys = planned.loaded_keys(item)
        slots = _take(planned.tables.work.offsets, item.first_offset + keys // tiling.run) + keys % tiling.run
        for request in np.unique(planned.owners[planned.query_rows(item)]):
            assert _take(seen[request], keys).all(), f"request {request} loads a key that none of its rows sees"
            pages, (columns, rows) = planned.block_table[request], np.divmod(keys, tiling.page_size)
            assert_array_equal(slots, pages[columns] * (1 if tiling.page_size == UNPAGED else tiling.page_size) + rows)


def _attended(planned, item):
    """[row, step]: the start and end of the keys that get a weight. A step without a mask gives one to all of its."""
    steps, table, places = planned.steps(item), planned.tables.work.rows, item.first_row + np.arange(item.rows)[:, None]
    starts = np.where(steps.in_prefix | (not planned.tiling.windowed), 0, table.visible_start[places])
    ends = table.visible_end[places]
    if planned.tiling.open_prefix:
        ends = np.minimum(ends, steps.live_end)
    tile_end = steps.first_key + planned.tiling.keys
    starts = np.where(steps.masked, np.maximum(starts, steps.first_key), steps.first_key)
    ends = np.where(steps.masked, np.minimum(ends, tile_end), tile_end)

    weighed = starts < ends
    assert ((steps.live_start <= starts) & (ends <= steps.live_end))[weighed].all(), "a weight for a key not loaded"
    assert weighed.any(0).all() or (item.steps == 1 and item.piece <= 0), "a step in which no row sees a key"
    return starts, ends


def _check_pairs(planned, visible):
    """Each row attends once to each key that it sees, and to no other: the count changes where visibility does."""
    group, first_rows = planned.tiling.group, (planned.queries.cumsum() - planned.queries) * planned.tiling.group
    changes = [np.zeros((len(matrix) * group, matrix.shape[1] + 1), np.int8) for matrix in visible]
    for item in planned.items:
        starts, ends = _attended(planned, item)
        rows = np.broadcast_to(planned.query_rows(item)[:, None], starts.shape)
        owners = planned.owners[rows]
        for request in np.unique(owners[:, 0]):
            chosen = (owners == request) & (starts < ends)
            np.add.at(changes[request], (rows[chosen] - first_rows[request], starts[chosen]), 1)
            np.add.at(changes[request], (rows[chosen] - first_rows[request], ends[chosen]), -1)
    for request, matrix in enumerate(visible):
        expected = np.diff(np.pad(matrix.view(np.int8), [(0, 0), (1, 1)])).repeat(group, axis=0)
        assert np.array_equal(changes[request], expected), (
            f"request {request} goes wrong at (row, key) {np.argwhere(changes[request] != expected)[:4].tolist()}"
        )


class _Keys(NamedTuple):
    """As much of a job as decides its key tiles."""

    first_key: tl.tensor
    reach: tl.tuple


@triton.jit
def _count_clear_steps(table, T: tl.constexpr):
    """A row of the table holds a first key, a reach and a step, which the count replaces."""
    at = table + 8 * (tl.program_id(0) * STEPS_AT_ONCE + tl.arange(0, STEPS_AT_ONCE))
    reach = tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5), tl.load(at + 6)
    tl.store(at + 7, clear_steps_before(_Keys(tl.load(at), reach), tl.load(at + 7), None, T))


def _check_clear_steps(planned):
    """The steps that the Hopper kernel takes without a mask need none, and it takes one wherever it may."""
    fields = "first_key", *planned.tables.work.items.reach._fields
    rows, clear = [], []
    for item in planned.items:
        keys, in_a_row = [int(item[field]) for field in fields], 0
        for step, masked in enumerate(planned.steps(item).masked[:-1], start=1):
            rows.append([*keys, step])
            clear.append(in_a_row := 0 if masked else in_a_row + 1)
    programs = len(rows) // STEPS_AT_ONCE.value + 1
    table = torch.zeros(programs * STEPS_AT_ONCE.value, 8, dtype=torch.int32, device=DEVICE)
    table[: len(rows)] = torch.tensor(rows).view(-1, 8)
    _count_clear_steps[(programs,)](table, planned.tiling)
    counts = table[: len(rows), 7].cpu().numpy()
    assert ((np.minimum(clear, 1) <= counts) & (counts <= clear)).all()


def _check_results(planned):
    """Each row is written once, by an item or by a merge of exactly the partial results made for it."""
    items, rows = _expand(planned)
    counts, direct = planned.tables.counts, items.piece < 0
    merged_rows, first_slots, parts = (_take(column, np.arange(counts.merges[0])) for column in planned.tables.merges)
    assert counts.tokens[0] == planned.queries.sum()
    assert_array_equal(np.sort([*rows.query_row[direct], *merged_rows]), np.arange(len(planned.owners)))

    written = sorted(zip((rows.slot + items.piece)[~direct], rows.query_row[~direct], strict=True))
    merges = zip(merged_rows, first_slots, parts, strict=True)
    assert written == sorted((first + part, row) for row, first, count in merges for part in range(count))
    slots = [slot for slot, _ in written]
    assert len(set(slots)) == len(slots), "two partial results share a slot"
    assert all(0 <= slot < planned.scratch_slots for slot in slots)


@triton.jit
def _look_up_tickets(jobs, queues, T: tl.constexpr):
    queue, tickets = tl.program_id(1), tl.program_id(0) * TICKETS_AT_ONCE + tl.arange(0, TICKETS_AT_ONCE)
    tl.store(jobs + 2 * tickets + queue, _job_at(queues, queue, tickets, T))


def _check_tickets(planned):
    """The tickets of the two queues name every (item, KV head) once, and a queue that has run dry stays so."""
    count = len(planned.items) * planned.tiling.kv_heads
    programs = count // TICKETS_AT_ONCE.value + 1
    jobs = torch.empty(programs * TICKETS_AT_ONCE.value, 2, dtype=torch.int32, device=DEVICE)
    _look_up_tickets[programs, 2](jobs, planned.device_tables.work.queues, planned.tiling)
    jobs = jobs.cpu().numpy()
    assert_array_equal(np.sort(jobs[jobs != -1]), np.arange(count))
    assert (np.diff((jobs == -1).astype(int), axis=0) >= 0).all()
