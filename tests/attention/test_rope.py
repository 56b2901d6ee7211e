"""Fused RoPE, and the shifts of the queries' positions that it and ALiBi follow."""

import pytest
import torch
import variants as v
from batches import Request
from caches import bits
from variants import ON_GPU, VARIANTS, WIDE_ROWS, each

from paged_prefill import Rope, reference

WITH_ROPE = [variant for variant in VARIANTS if variant.rope]


@each(v.ROPE, on_gpu=WITH_ROPE, memcheck=[v.ROPE])
def test_the_cache_and_the_queries_stay_unrotated(variant, layer, device):
    batch = variant.batch([(variant.queries_for(WIDE_ROWS), 200), (1, 70)], device)
    inputs = [bits(tensor) for tensor in (batch.query, batch.cache.keys, batch.cache.values)]
    before = [tensor.clone() for tensor in inputs]
    batch.check(*batch.run(layer))
    assert all(map(torch.equal, inputs, before))


@each(v.ROPE, on_gpu=WITH_ROPE)
def test_large_scores_lose_no_more_than_if_queries_and_keys_came_rotated(variant, layer, device, monkeypatch):
    """Either way they are rounded after the rotation, and with such scores that outweighs all other errors."""
    batch = variant.batch([(variant.queries_for(WIDE_ROWS), 300)] * (40 if ON_GPU else 3), device)
    batch.score_deviation = 16
    batch.query *= batch.score_deviation
    output, lse = batch.run(layer)
    batch.check(output, lse)
    expected, rotate = batch.expected()[0], reference.rotate
    monkeypatch.setattr(reference, "rotate", lambda *arguments: rotate(*arguments).to(output.dtype))
    unfused = batch.expected()[0].to(output.dtype)
    assert (output - expected).norm() <= 1.25 * (unfused - expected).norm()


@each(v.ROPE)
def test_theta_and_scale_may_change_from_run_to_run(variant, layer, device):
    batch = variant.batch([(2, 150)], device)
    for rope in Rope(5e5), Rope(scale=8.0), Rope(100, 1), Rope():
        batch.score_changes["rope"] = rope
        batch.check(*batch.run(layer))


@each(v.ROPE, on_gpu=[v.ROTATED_FP8])
def test_queries_shifted_far_from_their_keys(variant, layer, device):
    batch = variant.batch([Request(2, 300, shift=100_000), Request(9, 140, shift=-100_000)], device)
    batch.check(*batch.run(layer))


@pytest.mark.gpu
@each(v.ROPE, v.ROTATED_WINDOW, v.ROTATED_ITEMS)
def test_keys_at_positions_past_100_000(variant, layer, device):
    batch = variant.batch([(1, 100_001), (variant.queries_for(WIDE_ROWS), 120_000)], device)
    batch.check(*batch.run(layer))


@each(v.ROPE, on_gpu=[v.ROTATED_FP8, v.SKIPPING_ALIBI])
def test_members_of_a_shared_prefix_keep_their_own_positions(variant, layer, device):
    common, count = (1024, 24) if ON_GPU else (512, 4)
    members = [Request(1 + index % 3, common + (3, 9)[index % 2], {"system": common}) for index in range(count)]
    batch = variant.batch(members, device)
    batch.check(*batch.run(layer))
    assert layer.reads[1] > 0


@each(v.ROPE, v.ALIBI)
def test_shifts_last_for_one_plan(variant, layer, device):
    batch = variant.batch([Request(3, 40, shift=11), Request(1, 9, shift=-4)], device)
    batch.check(*batch.run(layer))
    del batch.rules["query_shifts"]
    batch.check(*batch.run(layer))


@each(v.WINDOW)
def test_shifts_move_no_mask(variant, layer, device):
    batch = variant.batch([Request(5, 400, shift=50), Request(5, 20, shift=-50)], device)
    shifted, _ = batch.run(layer)
    del batch.rules["query_shifts"]
    assert torch.equal(batch.run(layer)[0], shifted)
