"""Head sizes, page sizes and groups, and lengths on either side of every tile's edge."""

import pytest
import setups
import torch
from batches import assert_rows_close, make_batch
from setups import BF16, LARGE_HEADS, SMALL_HEADS, UNGROUPED, describe

from paged_prefill import HEAD_SIZES, Geometry

ODD_GROUPS = [
    setups.GROUPS_OF_5,
    setups.GROUPS_OF_7,
    setups.ONE_KV_HEAD,
    setups.PAGES_OF_32,
    setups.GROUP_ABOVE_A_TILE,
]


@pytest.mark.parametrize(
    "geometry", [BF16, setups.FP16, SMALL_HEADS, LARGE_HEADS, setups.LARGE_PAGES, *ODD_GROUPS], ids=describe
)
def test_lengths_around_the_end_of_a_page(make_attention, device, geometry):
    page = geometry.page_size
    batch = make_batch(geometry, [(1, page - 1), (3, page), (2, page + 1)], device, "BLHNC", padding_tokens=1)
    batch.check(*batch.run(make_attention(geometry), with_lse=False))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the variants hold a sample of the sizes")
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_every_head_size(make_attention, device, head_size):
    value_size = 512 if head_size == 512 else 32 + 256 - head_size
    geometry = Geometry(2, 1, head_size, 16, torch.bfloat16, value_size)
    batch = make_batch(geometry, [(2, 20)], device)
    batch.check(*batch.run(make_attention(geometry, share_prefixes=False)))


@pytest.mark.parametrize("geometry", ODD_GROUPS, ids=describe)
def test_each_query_head_reads_its_own_kv_head(make_attention, device, geometry):
    batch = make_batch(geometry, [(1, 20), (3, 20), (17, 20)], device)
    constants = torch.arange(1.0, geometry.kv_heads + 1, device=device)
    batch.cache.values.mul_(0).add_(constants[:, None, None])
    output, _ = batch.run(make_attention(geometry), with_lse=False)
    expected = constants.repeat_interleave(geometry.query_heads // geometry.kv_heads)
    assert_rows_close(output, expected[:, None].expand_as(output).double())


@pytest.mark.parametrize("splits", [1, 4])
def test_tokens_whose_heads_straddle_two_row_tiles(make_attention, device, splits):
    batch = make_batch(SMALL_HEADS, [(1, 200), (10, 140), (56, 260)], device)
    batch.check(*batch.run(make_attention(SMALL_HEADS, splits)))


@pytest.mark.parametrize("rows", [1, 140])
@pytest.mark.parametrize("geometry", [BF16, SMALL_HEADS, LARGE_HEADS], ids=describe)
def test_every_count_of_key_tiles_up_to_eight(make_attention, device, geometry, rows):
    """Fills, wraps and drains the pipeline, with the last tile in turn full, one short, and down to one key."""
    attention = make_attention(geometry, splits=1)
    tile = attention.tiling.keys
    queries = -(-rows * geometry.kv_heads // geometry.query_heads)
    lengths = [tiles * tile - (0, 1, tile - 1)[tiles % 3] for tiles in range(9)]
    batch = make_batch(geometry, [(queries, length) for length in lengths], device)
    batch.check(*batch.run(attention, with_lse=False))


@pytest.mark.parametrize("rows", [16, 64, 128, 192, 256])
def test_row_counts_around_the_height_of_a_tile(make_attention, device, rows):
    batch = make_batch(UNGROUPED, [(rows - 1, rows - 1), (rows, rows + 7), (rows + 1, rows + 1)], device)
    batch.check(*batch.run(make_attention(UNGROUPED), with_lse=False))


def test_layers_with_different_head_counts_keep_separate_plans(make_attention, device):
    layers = [(make_attention(g), make_batch(g, [(1, 140), (9, 30)], device)) for g in (BF16, UNGROUPED)]
    for attention, batch in layers:
        attention.plan(*batch.metadata)
    for attention, batch in layers:
        output, _ = batch.blank_results()
        attention.run(batch.query, batch.cache, output, batch.scale)
        batch.check(output)
