"""The choices that make a plan fast, on batches where the right choice is plain."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from audit import audit
from batches import Request
from forests import below, segments
from planning import DEVICE, plan, tiling_of

from paged_prefill.core.jobs import first_job, next_job
from paged_prefill.plan import tables

each_kernel = pytest.mark.parametrize("setup", ["hopper", "portable"])


@each_kernel
def test_one_long_decode_among_short_ones_is_split_evenly(setup):
    tiling = tiling_of(setup)
    planned = audit(plan(tiling, [Request(1, 100)] * 3 + [Request(1, 60000)] + [Request(1, 100)] * 3))
    pieces = [end - first for first, end in planned.key_ranges(3)]
    assert len(pieces) >= 16
    assert max(pieces) - min(pieces) < 2 * tiling.keys
    assert len(planned.items) == len(pieces) + 6


def test_a_plain_long_prefill_is_not_split_and_starts_with_its_longest_tiles():
    tiling = tiling_of("hopper-8-heads-page128")
    planned = audit(plan(tiling, [Request(4096, 4096)]))
    assert planned.tables.counts.merges[0] == 0
    assert (np.diff(planned.items.steps) <= 0).all()
    assert all(planned.steps(item).masked.sum() <= 2 for item in planned.items), "only the diagonal needs a mask"


def test_pieces_that_read_the_same_keys_are_queued_together():
    tiling = tiling_of("hopper", splits=3)
    planned = audit(plan(tiling, [below(segments(48 * tiling.keys), tiling.rows // tiling.group // 2)] * 4))
    stacked = planned.items[planned.items.first_key < 48 * tiling.keys]
    assert (stacked.first_key // tiling.keys).tolist() == [0, 0, 16, 16, 32, 32]


def test_one_forced_split_turns_splitting_off():
    assert audit(plan(tiling_of("hopper", splits=1), [Request(1, 60000)])).key_ranges(0) == [(0, 60000)]


@each_kernel
def test_each_node_of_a_tree_is_read_once(setup):
    documents = [{"system": 4096, name: 2048} for name in "ab"]
    requests = [below(document) for _ in range(3) for document in documents] + [Request(1, 500), Request(0, 0)]
    planned = audit(plan(tiling_of(setup), requests))
    assert planned.held == sum(request.length for request in requests)
    assert planned.spared == 5 * 4096 + 2 * 2 * 2048
    assert planned.keys_read == planned.held - planned.spared


def test_strangers_ahead_in_the_batch_take_no_scratch_from_a_group(monkeypatch):
    tiling, strangers = tiling_of("hopper"), [Request(15, 260)] * 8
    monkeypatch.setattr(tables, "STACKED_SCRATCH_BYTES", 100 * tiling.group * 4 * tiling.kv_heads * tiling.head_size)
    assert audit(plan(tiling, strangers + [below(segments(8192))] * 4)).spared == 3 * 8192


def test_a_prefix_too_short_to_pay_is_not_shared():
    tiling = tiling_of("hopper")
    assert audit(plan(tiling, [below(segments(tiling.keys))] * 2)).spared == 0


def test_requests_that_fill_their_own_tiles_are_not_stacked():
    tiling = tiling_of("hopper")
    assert audit(plan(tiling, [below(segments(8192), tiling.rows // tiling.group)] * 3)).spared == 0


def test_sharing_off_shares_nothing():
    planned = audit(plan(tiling_of("hopper"), [below(segments(8192))] * 6, share_prefixes=False))
    assert planned.spared == 0
    assert planned.keys_read == planned.held


@triton.jit
def _count_claims(claims, queues, T: tl.constexpr):
    queue, job = first_job(queues, T)
    if job < 0:
        queue, job = next_job(queues, queue, T)
    while job >= 0:
        tl.atomic_add(claims + job, 1)
        queue, job = next_job(queues, queue, T)


@pytest.mark.parametrize(
    "requests",
    [[Request(1, 100)], [Request(700, 700)], [Request(600, 600), Request(1, 30000), Request(1, 100)]],
    ids=["fewer jobs than workers", "one queue", "both queues"],
)
def test_the_workers_claim_every_job_once(requests):
    tiling = tiling_of("hopper-8-heads-page128")
    planned = audit(plan(tiling, requests))
    jobs = len(planned.items) * tiling.kv_heads
    claims = torch.zeros(2 * jobs, dtype=torch.int32, device=DEVICE)
    _count_claims[(tiling.workers,)](claims, planned.device_tables.work.queues, tiling)
    assert claims.tolist() == [1] * jobs + [0] * jobs
