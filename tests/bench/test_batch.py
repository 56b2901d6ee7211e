import math

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_paged_prefill_plugin.cli.bench import contenders
from vllm_paged_prefill_plugin.cli.bench.batch import Batch
from vllm_paged_prefill_plugin.cli.bench.cases import Case, Layout
from vllm_paged_prefill_plugin.cli.bench.glue import merge
from vllm_paged_prefill_plugin.cli.bench.results import TOLERANCE, Peaks

# A document under a system prompt, listed child first, and one request that shares nothing.
NESTED = Case("shared/nested", (4, 2, 64), [(3, 1, 90), (1, 9, 40)], [(1, 2, 70), (0, 3, 32)])


def attend(batch, lose_keys=0):
    """Fills the outputs with PyTorch's attention, which owes nothing to the reference that checks them."""
    for layer in batch.layers:
        for request, (new, length) in enumerate(zip(batch.case.query_lens, batch.case.kv_lens, strict=True)):
            rows = slice(batch.starts[request], batch.starts[request + 1])
            keys, values = (
                pool[batch.block_table[request]].flatten(0, 1)[:length].transpose(0, 1).float()
                for pool in layer.keys_and_values
            )
            mask = torch.ones(new, length, dtype=torch.bool).tril(length - new)
            mask[:, :lose_keys] = False
            query = layer.query[rows].transpose(0, 1).float()
            layer.output[rows] = scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True).transpose(
                0, 1
            )


@pytest.mark.parametrize(
    ("layout", "strides"),  # 3 layers, 13 pages, 2 heads, 16 tokens; in rows: layer, page, head, token
    [
        ("LBNHC", (416, 32, 1, 2)),
        ("LBHNC", (416, 32, 16, 1)),
        ("LHBNC", (416, 16, 208, 1)),
        ("BLNHC", (32, 96, 1, 2)),
        ("BLHNC", (32, 96, 16, 1)),
        ("BHLNC", (16, 96, 48, 1)),
    ],
)
def test_the_cache_has_the_strides_of_its_layout(layout, strides):
    case = Case("decode/two", (4, 2, 64), [(2, 1, 90)])
    first, second, _ = (layer.cache.keys for layer in Batch(case, 16, Layout(layout), "cpu", layers=3).layers)
    assert second.shape == (13, 2, 16, 64)
    assert (second.storage_offset() - first.storage_offset(), *second.stride()) == (*(128 * s for s in strides), 1)


def test_requests_share_exactly_the_whole_pages_of_their_groups():
    pages = Batch(NESTED, 16, device="cpu").pages
    common = [[len(set(a) & set(b) - {0}) for b in pages] for a in pages]
    assert common == [[6, 2, 2, 0], [2, 6, 4, 0], [2, 4, 6, 0], [0, 0, 0, 3]]
    assert (pages[1, :4] == pages[2, :4]).all()
    assert (pages[3, 3:] == 0).all()
    assert np.unique(pages).tolist() == list(range(16))


def test_the_floor_counts_visible_pairs_or_distinct_bytes():
    batch = Batch(NESTED, 16, device="cpu")
    pairs = 3 * 90 + sum(range(32, 41))
    assert batch.floor_us(Peaks(tflops=1, terabytes_per_s=math.inf)) == pytest.approx(pairs * 4 * 4 * 64 / 1e6)
    distinct_tokens = 32 + (90 - 32) + 32 + 2 * (90 - 64) + 40
    moved = distinct_tokens * 2 * 2 * 64 * 2 + 12 * 2 * 4 * 64 * 2
    assert batch.floor_us(Peaks(tflops=math.inf, terabytes_per_s=1)) == pytest.approx(moved / 1e6)


@pytest.mark.parametrize("layout", Layout)
def test_the_check_passes_a_right_answer_and_catches_one_lost_key(layout):
    batch = Batch(NESTED, 16, layout, "cpu", layers=2)
    attend(batch)
    assert 0 < batch.error() < TOLERANCE
    attend(batch, lose_keys=1)
    assert batch.error() > TOLERANCE


def test_the_check_catches_one_unwritten_value_in_any_layer():
    batch = Batch(NESTED, 16, device="cpu", layers=2)
    attend(batch)
    batch.layers[0].output[4, 1, 7] = torch.nan
    assert batch.error() == math.inf


def test_our_contender_is_right_on_a_shared_batch(device):
    batch = Batch(NESTED, 16, device=device, layers=1)
    [launch] = contenders.ours(batch)
    batch.poison_outputs()
    launch.layers[0]()
    assert batch.error() < TOLERANCE


@pytest.mark.parametrize("shared", [[], [(0, 3, 32)], [(0, 2, 16), (2, 2, 32)], [(0, 4, 32), (0, 2, 32)], [(0, 4, 8)]])
def test_the_cascade_declines_all_but_one_level_of_equal_prefixes(shared):
    case = Case("shared/odd", (4, 2, 64), [(4, 1, 50)], shared)
    assert contenders.cascade(Batch(case, 16, device="cpu", layers=1)) == []


def test_the_cascades_merge_weighs_each_part_by_its_sum_of_exponentials(device):
    parts, sums = torch.randn(2, 5, 3, 64, device=device), torch.rand(2, 3, 5, device=device) + 0.1
    output = torch.full_like(parts[0], torch.nan)
    merge(output, parts[0], sums[0].log(), parts[1], sums[1].log())
    torch.testing.assert_close(output, torch.einsum("pthd,pht->thd", parts, sums / sums.sum(0)))
