"""Launches the planner's passes."""

from dataclasses import replace

import torch
import triton

from paged_prefill.core.jobs import reopen_queues
from paged_prefill.geometry import Limits
from paged_prefill.launch import Launcher, entry_point
from paged_prefill.mask import NO_RULES, BitPattern, ItemPattern, Mask
from paged_prefill.plan.listing import list_key_tiles
from paged_prefill.plan.rows import describe_rows
from paged_prefill.plan.schedule import find_overruns, queue_items
from paged_prefill.plan.spans import file_spans
from paged_prefill.plan.survey import PER_REQUEST, survey
from paged_prefill.plan.tables import Capacity, Plan, Queues
from paged_prefill.tiling import Tiling

TILE_PROGRAMS_PER_WORKER = 8


@entry_point(triton.jit)
def _open_queues(queues: Queues) -> None:
    reopen_queues(queues)


class Planner:
    """Writes `plan` on the device, with no synchronisation and no allocation."""

    def __init__(
        self, plan: Plan, tiling: Tiling, limits: Limits, capacity: Capacity, reads: torch.Tensor, mask: Mask = NO_RULES
    ) -> None:
        offsets_per_request, stacked_slots, split_jobs, entries_per_tile = capacity
        # What a pass does not read is blanked, so that layers which differ only in that compile it once.
        tiling = replace(tiling, head_size=0, value_size=0, fp8_queries=False)
        schedule = replace(tiling, group=0, page_size=0, run=0)
        self._tiling, self._limits, self._mask = tiling, limits, mask
        self._survey = Launcher(survey, limits.tokens, offsets_per_request, stacked_slots, plan, mask, tiling)
        self._file_spans = Launcher(file_spans, stacked_slots, reads, plan, mask, tiling)
        self._list_key_tiles = Launcher(list_key_tiles, entries_per_tile, plan, mask, tiling, num_warps=8)
        self._find_overruns = Launcher(find_overruns, plan, schedule)
        self._queue_items = Launcher(queue_items, offsets_per_request, split_jobs, plan, schedule, num_warps=8)
        self._describe_rows = Launcher(describe_rows, plan, mask, tiling)
        self._open_queues = Launcher(_open_queues, plan.work.queues, num_warps=1)
        # Never read: they keep the types of the kernels' arguments the same whatever a step leaves out.
        self._no_flags, self._no_numbers = reads.view(torch.bool), reads.view(torch.int32)

    def __call__(
        self,
        cu_seqlens_q: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        causal: bool | torch.Tensor = True,
        spans: torch.Tensor | None = None,
        prefix_lens: torch.Tensor | None = None,
        pattern: BitPattern | ItemPattern | None = None,
        query_shifts: torch.Tensor | None = None,
    ) -> None:
        requests, workers = seq_lens.shape[0], self._tiling.workers
        room = block_table.shape[1] * self._tiling.page_size
        longest = min(self._mask.shard.longest_within(room) if self._mask.shard else room, self._limits.context)
        causality = (int(causal), self._no_flags) if isinstance(causal, bool) else (PER_REQUEST.value, causal)
        two_way = (self._no_numbers, 0) if spans is None else (spans, spans.shape[1])
        shifts = (self._no_numbers, 0) if query_shifts is None else (query_shifts, 1)
        batch = cu_seqlens_q, seq_lens, block_table, block_table.stride(0), requests, longest
        self._survey(max(requests, 1), *batch, *causality, prefix_lens)
        self._file_spans(max(requests, 1), requests, *two_way)
        if pattern:
            self._list_key_tiles(
                TILE_PROGRAMS_PER_WORKER * workers, *pattern, pattern[1].stride(0), pattern[1].shape[-1]
            )
        self._find_overruns(2 * workers)
        self._queue_items(2 * workers)
        self._describe_rows(TILE_PROGRAMS_PER_WORKER * workers, *two_way, *shifts)
        # A launch of its own: the Hopper kernel reads the plan before it waits for the kernel ahead of it.
        self._open_queues(1)
