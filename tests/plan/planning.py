"""Runs the planner alone, for either kernel's tiling on any device, and reads its tables back as NumPy arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from unittest import mock

import numpy as np
import torch
from batches import Request, expire_pages, make_block_table, make_rules
from torch.utils._pytree import tree_leaves, tree_map

from paged_prefill import Geometry, Limits, Mask, Tuning
from paged_prefill.core.jobs import reach_fields
from paged_prefill.core.visibility import KeyTile
from paged_prefill.mask import NO_RULES
from paged_prefill.plan.planner import Planner
from paged_prefill.plan.tables import Capacity, Partials, Plan, lay_out, plan_bytes
from paged_prefill.tiling import Tiling, choose_tiling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LIMITS = Limits(256, 4096, 65536)
GUARD, POISON = 4096, -7

# Geometries that tests/attention uses too, so that a GPU compiles the planner for each only once.
SETUPS = {
    "hopper": ("hopper", Geometry(8, 2, 128, 16, torch.bfloat16)),
    "hopper-tall-page48": ("hopper", Geometry(14, 2, 64, 48, torch.bfloat16)),
    "hopper-8-heads-page128": ("hopper", Geometry(40, 8, 128, 128, torch.bfloat16)),
    "portable": ("portable", Geometry(8, 2, 128, 16, torch.bfloat16)),
    "portable-page544": ("portable", Geometry(4, 1, 256, 544, torch.float16)),
}


def tiling_of(setup, splits=None, mask=NO_RULES, batch_invariant=False):
    """The tiling that the library chooses on an H100. A GPU has its own number of workers."""
    kernel, geometry = SETUPS[setup] if isinstance(setup, str) else setup
    tuning = Tuning(splits=splits, workers=132 if DEVICE.type == "cpu" else None)
    with mock.patch("paged_prefill.tiling.cuda_architecture", return_value=90):
        return choose_tiling(geometry, DEVICE, kernel, tuning, mask, batch_invariant)


@dataclass
class Planned:
    """A batch and its plan."""

    tiling: Tiling
    mask: Mask
    requests: list[Request]
    queries: np.ndarray
    lengths: np.ndarray
    block_table: np.ndarray
    tables: Plan
    device_tables: Plan
    scratch_slots: int
    held: int
    spared: int

    @cached_property
    def items(self):
        """The items of both queues, as one record array."""
        items, count = self.tables.work.items, self.tables.work.queues.items[:2].sum()
        assert 0 <= count <= len(items.rows)
        columns = items._asdict()
        for index, (name, column) in enumerate(columns.pop("reach")._asdict().items()):
            columns[name] = column * (index < reach_fields(self.tiling))
        return np.rec.fromarrays([column[:count] for column in columns.values()], names=list(columns))

    @cached_property
    def owners(self):
        """The request of each query row."""
        return np.repeat(np.arange(len(self.queries)), self.queries * self.tiling.group)

    def query_rows(self, item):
        return self.tables.work.rows.query_row[item.first_row + np.arange(item.rows)]

    def visibility(self):
        """For each request, bool [queries, keys that this rank holds]."""
        requests = zip(self.requests, self.queries.tolist(), self.lengths.tolist(), strict=True)
        return [
            replace(r, queries=queries, length=length).visibility(self.mask).numpy() for r, queries, length in requests
        ]

    def steps(self, item):
        """The item's key tiles, with an array in each field."""
        first_key = item.first_key + np.arange(item.steps) * self.tiling.keys
        in_prefix = first_key < item.lead_end
        first_key += np.where(in_prefix, 0, item.gap)
        live_start, clear_start = np.where(in_prefix, 0, [[item.live_start], [item.clear_start]])
        live_end = np.where(in_prefix, item.lead_end, item.live_end)
        masked = (first_key < clear_start) | (first_key + self.tiling.keys > np.minimum(item.clear_end, live_end))
        return KeyTile(first_key, live_start, live_end, clear_start, masked, in_prefix)

    def loaded_keys(self, item):
        steps = self.steps(item)
        keys = steps.first_key + np.arange(self.tiling.keys)[:, None]
        return keys.T[((steps.live_start <= keys) & (keys < steps.live_end)).T]

    @property
    def keys_read(self):
        return sum(len(self.loaded_keys(item)) for item in self.items)

    def key_ranges(self, request):
        """The (first key, end key) of each item that holds the request's last row, in order."""
        row = np.flatnonzero(self.owners == request)[-1]
        loads = [self.loaded_keys(item) for item in self.items if row in self.query_rows(item)]
        return sorted((keys[0], keys[-1] + 1) for keys in loads)


def plan(tiling, requests, block_table=None, limits=LIMITS, share_prefixes=True, mask=NO_RULES, **capacities):
    """Plans `requests` into poisoned tables with a guard on each side, and asserts that no guard was touched.

    `capacities` overrides fields of `Capacity`, so that a small batch can exhaust them.
    """
    capacity = Capacity.of(tiling, limits, share_prefixes)._replace(**capacities)
    buffer = torch.empty(plan_bytes(tiling, limits, capacity), dtype=torch.uint8, device="meta")
    layout = lay_out(buffer, tiling, limits, capacity)
    partials = layout.work.partials
    scratch_slots = min(len(partials.sums) // tiling.value_size, len(partials.top), len(partials.total))
    # The planner only hands out slots, so the partial results themselves need no memory.
    layout = layout._replace(work=layout.work._replace(partials=Partials(*(array[:1] for array in partials))))
    guarded = tree_map(lambda array: array.new_full([len(array) + 2 * GUARD], POISON, device=DEVICE), layout)
    tables = tree_map(lambda array: array[GUARD:-GUARD], guarded)

    queries, lengths = [request.queries for request in requests], [request.length for request in requests]
    if block_table is None:
        block_table = make_block_table([request.on_rank(mask.shard) for request in requests], tiling.page_size)
        expire_pages(block_table, requests, mask, tiling.page_size)
    cu_seqlens, seq_lens = (
        torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, *accumulate(queries)], lengths)
    )
    reads = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    planner = Planner(tables, tiling, limits, capacity, reads, mask)
    planner(cu_seqlens, seq_lens, block_table.to(DEVICE), **make_rules(requests, mask, DEVICE))

    for index, array in enumerate(tree_leaves(guarded)):
        assert (torch.cat([array[:GUARD], array[-GUARD:]]) == POISON).all(), f"array {index} of the plan overflowed"
    return Planned(
        tiling,
        mask,
        requests,
        np.array(queries, int),
        np.array(lengths, int),
        block_table.numpy(),
        tree_map(lambda array: array.cpu().numpy(), tables),
        tables,
        scratch_slots // tiling.kv_heads,
        *reads.tolist(),
    )
