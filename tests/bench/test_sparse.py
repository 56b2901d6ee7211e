"""The block-sparse batches. vLLM's kernels owe nothing to our reference, so the two check each other."""

import math
import os
from dataclasses import replace

import pytest
import torch

from vllm_paged_prefill_plugin.cli.bench.cases import Case
from vllm_paged_prefill_plugin.cli.bench.results import TOLERANCE, Peaks
from vllm_paged_prefill_plugin.cli.bench.sparse_batch import SparseBatch
from vllm_paged_prefill_plugin.cli.bench.sparse_contenders import SPARSE_CONTENDERS

if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise vLLM finds no driver on import, and turns Triton off.

MIXED = Case("sparse/small", (32, 2, 64), [(1, 1, 1000), (1, 3, 642), (1, 2, 130)], top_k=3)
DECODE = {"requests": [(1, 2, 1000), (1, 2, 129)]}


def build(device="cpu", **fields):
    """In float16, since the interpreter cannot multiply bfloat16."""
    return SparseBatch(replace(MIXED, **fields), 64, device=device, layers=1, dtype=torch.float16)


def error(contender, batch):
    [launch] = SPARSE_CONTENDERS[contender](batch)
    batch.poison_outputs()
    launch.layers[0]()
    return batch.error()


@pytest.mark.parametrize("picks", ["independent", "correlated"])
def test_a_token_picks_its_own_block_and_distinct_earlier_ones(picks):
    batch = build(requests=[(1, 600, 600)], picks=picks)
    for position, heads in enumerate(batch.picks.transpose(0, 1).tolist()):
        for own, *others in heads:
            earlier = min(position // 128, 2)
            assert own == position // 128
            assert len(set(others[:earlier]) & set(range(own))) == earlier
            assert others[earlier:] == [-1] * (2 - earlier)


@pytest.mark.parametrize(("picks", "fewest", "most"), [("independent", 180, 220), ("correlated", 45, 75)])
def test_how_many_blocks_sixteen_neighbours_pick(picks, fewest, most):
    batch = build(heads=(1, 1, 64), requests=[(1, 256, 65536)], top_k=16, picks=picks)
    unions = [len(tile.unique()) for tile in batch.picks[0].split(16)]
    assert fewest < sum(unions) / len(unions) < most


def test_the_floor_counts_only_picked_keys():
    batch = build(requests=[(1, 1, 1000)])
    keys = 2 * 128 + 1000 % 128
    assert batch.floor_us(Peaks(1, math.inf)) == pytest.approx(4 * keys * 32 * 64 / 1e6)
    assert batch.floor_us(Peaks(math.inf, 1)) == pytest.approx((2 * keys + 32) * 256 / 1e6)
    assert len(batch.layers[0].cache.keys) == 1 + len(batch.picks.unique())


@pytest.mark.parametrize("cache", [None, "fp8_e4m3"])
@pytest.mark.parametrize(("contender", "fields"), [("ours", {}), ("m3-token", {}), ("m3-decode", DECODE)])
def test_a_contender_is_right(contender, fields, cache, device):
    assert error(contender, build(device, cache=cache, **fields)) < TOLERANCE


def test_the_check_catches_one_heads_picks_used_for_another(device):
    batch = build(device)
    assert error("ours", batch) < TOLERANCE
    batch.picks[1] = batch.picks[0]
    assert error("ours", batch) > 10 * TOLERANCE


def test_peers_decline_what_vllm_would_not_give_them():
    mixed, decodes = build(), build(**DECODE)
    assert SPARSE_CONTENDERS["m3-decode"](mixed) == SPARSE_CONTENDERS["msa"](mixed) == []
    assert SPARSE_CONTENDERS["m3-token"](decodes) == SPARSE_CONTENDERS["m3-tiled"](decodes) == []
