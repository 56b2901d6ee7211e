"""The cache, the queries and the block table are read in place, through their strides and within their bounds."""

from dataclasses import replace

import pytest
import torch
from batches import make_batch
from caches import LAYOUTS
from setups import BF16, LIMITS, ONE_KV_HEAD, PAGES_OF_32

from paged_prefill import KVCache

MIXED = [(1, 33), (20, 150)]
HUGE_PAGE_ID = 2**31 - 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_and_left_unchanged(attention, device, layout):
    batch = make_batch(BF16, MIXED, device, layout)
    memory = torch.empty(0, dtype=torch.uint8, device=device).set_(batch.cache.keys.untyped_storage())
    before = memory.clone()
    batch.check(*batch.run(attention))
    assert torch.equal(memory, before)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["LBNHC", "LHBNC", "BLHNC"])
def test_page_stride_need_not_be_a_multiple_of_the_token_stride(attention, device, layout):
    batch = make_batch(BF16, MIXED, device, layout, page_padding=48)
    assert batch.cache.keys.stride(0) % batch.cache.keys.stride(2)
    batch.check(*batch.run(attention))


@pytest.mark.parametrize("layout", ["LBNHC", "BHLNC"])
def test_single_kv_head(make_attention, device, layout):
    batch = make_batch(ONE_KV_HEAD, [(1, 33), (3, 150)], device, layout)
    batch.check(*batch.run(make_attention(ONE_KV_HEAD), with_lse=False))


def test_keys_and_values_in_separate_tensors_equal_the_packed_cache(attention, device):
    packed = make_batch(BF16, MIXED, device, "BLNHC")
    separate = replace(packed, cache=KVCache(packed.cache.keys.contiguous(), packed.cache.values.contiguous()))
    torch.testing.assert_close(separate.run(attention), packed.run(attention), rtol=0, atol=0)


def test_one_plan_serves_layers_with_different_strides(attention, device):
    layers = [make_batch(BF16, MIXED, device, layout) for layout in ("LBNHC", "BHLNC")]
    layers[1].query.neg_()
    attention.plan(*layers[0].metadata)
    for layer in layers:
        output, lse = layer.blank_results()
        attention.run(layer.query, layer.cache, output, layer.scale, lse)
        layer.check(output, lse)


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("order", ["fused", "heads outermost"])
def test_query_and_output_may_be_slices(make_attention, device, order, splits):
    batch = make_batch(BF16, MIXED, device, padding_tokens=2)
    wide = batch.query.new_full((2, len(batch.query), 12, BF16.head_size), torch.nan)
    if order == "heads outermost":
        wide = wide.transpose(1, 2).contiguous().transpose(1, 2)
    query, output = wide[0, :, :8].copy_(batch.query), wide[1, :, :8]
    _, lse = batch.blank_results()
    attention = make_attention(splits=splits)
    attention.plan(*batch.metadata)
    attention.run(query, batch.cache, output, batch.scale, lse)
    batch.check(output, lse)
    assert wide[:, :, 8:].isnan().all()


def test_allocator_blocks_may_be_cut_into_smaller_pages(make_attention, device):
    pieces = 17
    blocks = make_batch(replace(PAGES_OF_32, page_size=32 * pieces), [(1, 545)], device)
    keys, values = (
        pool.transpose(1, 2).view(-1, 32, PAGES_OF_32.kv_heads, PAGES_OF_32.head_size).transpose(1, 2)
        for pool in (blocks.cache.keys, blocks.cache.values)
    )
    table = (blocks.block_table[:, :, None] * pieces + torch.arange(pieces, device=device)).flatten(1).int()
    pages = replace(blocks, cache=KVCache(keys, values), block_table=table)
    blocks.check(*pages.run(make_attention(PAGES_OF_32), with_lse=False))


def followed_by_huge_ids(table):
    wide = table.new_full((len(table), table.shape[1] + 9), HUGE_PAGE_ID)
    return wide[:, : table.shape[1]].copy_(table)


@pytest.mark.memcheck
def test_block_table_is_not_read_past_its_rows(attention, device):
    batch = make_batch(BF16, [(1, 17), (17, 17)], device)
    batch.block_table = followed_by_huge_ids(batch.block_table)
    batch.check(*batch.run(attention))


@pytest.mark.memcheck
def test_length_beyond_the_block_table_is_cut_to_it(attention, device):
    batch = make_batch(BF16, [(2, 4096)], device)
    overlong = replace(batch, seq_lens=batch.seq_lens + 32, block_table=followed_by_huge_ids(batch.block_table))
    batch.check(*overlong.run(attention))


def test_length_beyond_the_context_limit_is_cut_to_it(attention, device):
    overlong = make_batch(BF16, [(1, LIMITS.context + 32)], device)
    replace(overlong, seq_lens=overlong.seq_lens - 32).check(*overlong.run(attention))
