"""Under every mask, the plan covers what each row sees, and spends nothing on what it does not."""

from random import Random

import pytest
import torch
from audit import audit
from batches import Request
from forests import below, random_forest, segments, with_random_rules
from planning import DEVICE, plan, tiling_of

from paged_prefill import Geometry, Mask, Shard

SEEDS, LARGEST_BATCH = (range(2), 14) if DEVICE.type == "cpu" else (range(12), 60)
WINDOW, OPEN_PREFIX = Mask(300), Mask(100, open_prefix=True)

# The geometries and splits with which tests/attention compiles the planner for these masks.
CASES = {
    "causal or not": ("hopper", 2, Mask()),
    "window": ("hopper", 2, WINDOW),
    "spans": ("hopper", 2, Mask(spans=True)),
    "spans over window": ("hopper", 2, Mask(16, spans=True)),
    "window over spans": ("hopper", 2, Mask(16, spans=True, window_limits_spans=True)),
    "open prefix": ("hopper", 2, OPEN_PREFIX),
    "shard": ("hopper", 2, Mask(shard=Shard(1, 2))),
    "shard, open prefix": (
        ("hopper", Geometry(4, 1, 64, 16, torch.float16, 128)), 2, Mask(150, open_prefix=True, shard=Shard(0, 3, 4)),
    ),
    "shard, spans, window": (
        ("portable", Geometry(2, 1, 192, 16, torch.bfloat16)), 1, Mask(200, spans=True, shard=Shard(2, 3, 16)),
    ),
    # These two are compiled here alone.
    "long window": ("portable-page544", None, Mask(4096)),
    "window narrower than a round of ranks": ("hopper-tall-page48", None, Mask(5, shard=Shard(1, 4, 16))),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_random_forests_with_random_rules(case):
    setup, splits, mask = CASES[case]
    tiling = tiling_of(setup, splits, mask)
    for seed in SEEDS:
        print(f"seed {seed}")
        random = Random(f"{seed} {case}")
        forest = random_forest(random, tiling, random.randint(6, LARGEST_BATCH))
        first_prompt = Request(*[random.randint(1, 400)] * 2)
        audit(plan(tiling, [with_random_rules(random, request) for request in (*forest, first_prompt)], mask=mask))


def test_keys_that_are_not_paged_may_start_at_any_row():
    mask, requests = Mask(24), [Request(length, length, causal=False) for length in (1, 300, 0, 129)]
    tiling = tiling_of(("hopper", Geometry(2, 2, 32, None, torch.float16)), 1, mask)
    audit(plan(tiling, requests, torch.tensor([[7], [8], [308], [311]], dtype=torch.int32), mask=mask))


def test_a_long_decode_reads_only_its_window_and_masks_only_its_ends():
    planned = audit(plan(tiling_of("hopper", 2, WINDOW), [Request(1, 60000)], mask=WINDOW))
    assert planned.keys_read == WINDOW.window
    assert [planned.steps(item).masked.tolist() for item in planned.items] == [[True], [False, True]]


def test_an_open_prefix_is_shared_and_the_gap_after_it_is_skipped():
    requests = [Request(1, 9000 + 700 * index, segments(4096), open_prefix=4096) for index in range(6)]
    planned = audit(plan(tiling_of("hopper", 2, OPEN_PREFIX), requests, mask=OPEN_PREFIX))
    assert planned.spared == 5 * 4096
    assert planned.keys_read == 4096 + 6 * OPEN_PREFIX.window


def test_null_pages_behind_a_window_are_not_a_shared_prefix():
    assert audit(plan(tiling_of("hopper", 2, WINDOW), [Request(1, 9000)] * 6, mask=WINDOW)).spared == 0


def test_a_batch_invariant_plan_neither_splits_nor_shares():
    tiling = tiling_of("hopper-tall-page48", batch_invariant=True)
    planned = audit(plan(tiling, [Request(1, 60000), *[below(segments(8192))] * 6]))
    assert (planned.items.piece < 0).all()
    assert planned.spared == 0


@pytest.mark.parametrize(
    ("field", "change", "complaint"),
    [
        ("live_start", -1, "none of its rows sees"),
        ("live_start", 1, "not loaded"),
        ("clear_start", -128, "not loaded"),
        ("steps", 1, "goes wrong|no row sees"),
        ("first_key", 128, "goes wrong|no row sees"),
    ],
)
def test_the_audit_notices_a_spoiled_item(field, change, complaint):
    planned = plan(tiling_of("hopper", 2, WINDOW), [Request(1, 1000)], mask=WINDOW)
    planned.items[field][0] += change
    with pytest.raises(AssertionError, match=complaint):
        audit(planned)
