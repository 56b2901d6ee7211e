"""Scores of any finite size give the right softmax."""

import pytest
import torch
from batches import Request, make_batch
from setups import BF16, FP16, describe, set_scores

LENGTH = 260
HOT_KEYS = {
    "first": [0],
    "last, and hidden from the earlier rows": [LENGTH - 1],
    "tied, unevenly, across tiles": [3, 5, 100, 130, LENGTH - 2],
    "all tied": slice(None),
}


def two_levels(length, hot_keys, sign):
    hot, cold = (1.0, 0.5) if sign > 0 else (-0.5, -1.0)
    level = torch.full((length,), cold)
    level[hot_keys] = hot
    return level


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("score", [1e4, -1e4, 1e8, -1e9, 1e37, -1e37], ids="{:g}".format)
@pytest.mark.parametrize("geometry", [BF16, FP16], ids=describe)
def test_the_hottest_keys_share_all_the_weight(make_attention, device, geometry, score, splits):
    batch = make_batch(geometry, [(queries, LENGTH) for queries in (1, 2, 20, 1)], device)
    set_scores(batch, abs(score), [two_levels(LENGTH, hot_keys, score) for hot_keys in HOT_KEYS.values()])
    batch.check(*batch.run(make_attention(geometry, splits)))


@pytest.mark.parametrize("splits", [1, 4])
def test_scores_at_both_ends_of_the_range_in_one_row(make_attention, device, splits):
    batch = make_batch(BF16, [(2, LENGTH), (2, LENGTH)], device)
    rising = torch.linspace(-1, 1, LENGTH)
    set_scores(batch, 2e37, [rising, -rising])
    batch.check(*batch.run(make_attention(splits=splits)))


@pytest.mark.parametrize("score", [1e37, -1e37], ids="{:g}".format)
def test_ties_between_a_shared_prefix_and_a_suffix(attention, device, score):
    batch = make_batch(BF16, [Request(1, 1030, {"system": 1024})] * 16, device)
    set_scores(batch, abs(score), [two_levels(1030, [1, 2, 700, 1027], score)] * 16)
    batch.check(*batch.run(attention))
    assert attention.reads[1] > 0


@pytest.mark.parametrize("hot_key", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("geometry", [BF16, FP16], ids=describe)
def test_many_cold_keys_outweigh_one_hot_key(make_attention, device, geometry, hot_key):
    batch = make_batch(geometry, [(1, 4097)], device)
    level = torch.zeros(4097)
    level[hot_key] = 1
    set_scores(batch, 8, [level])
    batch.cache.values[batch.locate(0)] = (1 - level)[:, None, None].to(batch.query)
    batch.check(*batch.run(make_attention(geometry, splits=1)))


@pytest.mark.parametrize("splits", [1, 4])
def test_values_near_the_largest_fp16_do_not_overflow(make_attention, device, splits):
    batch = make_batch(FP16, [(2, 520)], device)
    batch.cache.values.mul_(1000).add_(58_000)
    batch.check(*batch.run(make_attention(FP16, splits)))
