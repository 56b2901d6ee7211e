"""Each mask's edges, on inputs whose results are known without the reference."""

import math
from dataclasses import replace

import pytest
import torch
import variants as v
from batches import Request, assert_lse_close, assert_rows_close
from variants import Variant, each

from paged_prefill import Mask, Shard


def number_the_values(keys, values):
    values.copy_(torch.arange(len(values), device=values.device)[:, None, None])


@each(Variant("window-4", mask=Mask(4)), Variant("window-1", mask=Mask(1)))
def test_window_counts_the_querys_own_token(variant, layer, device):
    batch = variant.batch([(1, 8)], device, edit=number_the_values)
    batch.query.zero_()
    assert (batch.run(layer)[0] == {4: 5.5, 1: 7.0}[variant.mask.window]).all()


@each(v.NARROWER_VALUES)
def test_keys_behind_the_window_may_be_nan_or_on_the_null_page(variant, layer, device):
    batch = variant.batch([(1, 300)], device)
    assert batch.block_table[0, 0] == 0
    assert batch.cache.values[batch.locate(0)].isnan().any(-1).flatten().tolist() == [True] * 172 + [False] * 128
    batch.check(*batch.run(layer))


@each(v.WINDOW, on_gpu=[v.FP8_WINDOW, v.PAGES_OF_1056, v.NARROWER_VALUES, v.CAPPED_SPANS])
def test_window_that_starts_on_either_side_of_a_page_or_a_tile(variant, layer, device):
    starts = range(260) if v.ON_GPU else (0, 1, 15, 16, 127, 128, 129)
    batch = variant.batch([(1, variant.mask.window + start) for start in starts], device)
    batch.check(*batch.run(layer))


@each(v.OPEN_PREFIX, on_gpu=[v.EVERY_SCORE_CHANGE, v.WIDER_VALUES])
def test_gap_after_an_open_prefix_of_any_width(variant, layer, device):
    """The gap is absent, one key, within a page, within a tile, across two tiles, and several whole tiles."""
    gaps = [(60, 0), (60, 1), (50, 9), (20, 90), (120, 20), (128, 256), (1, 400)]
    requests = [Request(2, prefix + gap + variant.mask.window + 1, open_prefix=prefix) for prefix, gap in gaps]
    batch = variant.batch(requests, device)
    batch.check(*batch.run(layer))


@each(v.OPEN_PREFIX, on_gpu=[v.EVERY_SCORE_CHANGE])
def test_prefill_that_runs_out_of_its_open_prefix(variant, layer, device):
    batch = variant.batch([Request(150 if v.ON_GPU else 40, 140, open_prefix=20)], device)
    batch.check(*batch.run(layer))


@each(v.SPANS_OVER_WINDOW, v.WINDOW_OVER_SPANS)
def test_span_and_window_combine_by_whole_positions_in_any_chunk(variant, layer, device):
    chunks = [(64, 64), (16, 16), (48, 64), (10, 30)]
    requests = [Request(queries, length, spans=((20, 43),)) for queries, length in chunks]
    batch = variant.batch(requests, device, edit=number_the_values)
    batch.query.zero_()
    output, lse = batch.run(layer)
    batch.check(output, lse)
    first_key_of_row_43 = 28 if variant.mask.window_limits_spans else 20
    for rows in (output[:64], output[64:128]):
        assert rows[[19, 20, 43, 44], 0, 0].tolist() == [11.5, 24, (first_key_of_row_43 + 43) / 2, 36.5]


@each(v.SPANS)
def test_step_without_spans_forgets_the_last_steps(variant, layer, device):
    batch = variant.batch([Request(20, 20, spans=((2, 17),))], device)
    output, lse = batch.run(layer)
    batch.rules["spans"] = None
    batch.plan(layer)
    batch.attend(layer, output, lse)
    batch.check(output, lse)


@each(v.SPANS_OVER_WINDOW)
def test_spans_that_do_not_end_after_they_start_are_padding(variant, layer, device):
    batch = variant.batch([Request(40, 40, spans=((30, 5), (-1, -1), (9, 9), (12, 35), (0, 0)))], device)
    batch.check(*batch.run(layer))


@each(v.UNPAGED, v.LOCAL_ENCODER, v.WINDOW_OVER_SPANS)
def test_encoder_sees_both_ways(variant, layer, device):
    lengths = (1, 7, 300 if v.ON_GPU else 0, 129) if variant.geometry.page_size is None else (1, 50)
    batch = variant.batch([Request(length, length, causal=False) for length in lengths], device)
    batch.check(*batch.run(layer))


@each(v.PLAIN, on_gpu=[v.UNPAGED, v.E4M3])
def test_cross_attention_may_have_more_queries_than_keys(variant, layer, device):
    shapes = [(1, 300), (40, 3), (20, 140), (2, 0)]
    batch = variant.batch([Request(*shape, causal=False) for shape in shapes], device)
    batch.check(*batch.run(layer))


@each(v.PAGES_OF_544)
def test_members_whose_window_has_left_key_0_do_not_share(variant, layer, device):
    inside = [Request(1, 1000 - index, {"system": 544}) for index in range(12)]
    leaving = [Request(1, 1001, {"system": 544}), Request(3, 1001, {"system": 544})]
    batch = variant.batch([leaving[0], *inside, leaving[1]], device)
    batch.check(*batch.run(layer))
    assert 0 < layer.reads[1] <= 11 * 544


@each(v.SHARD)
def test_ranks_combined_by_their_lse_give_the_whole_attention(variant, device, kernel):
    """The request of one key leaves rank 1 with nothing."""
    requests = [Request(1, 1), Request(1, 401), Request(20, 20), Request(3, 270), Request(4, 31, causal=False)]
    ranks = [replace(variant, mask=Mask(shard=Shard(rank, 2))) for rank in range(2)]
    results = [rank.batch(requests, device).run(rank.attention(device, kernel)) for rank in ranks]
    outputs, lses = (torch.stack(parts).double() for parts in zip(*results, strict=True))
    assert lses[1, 0].tolist() == [-math.inf] * variant.geometry.query_heads

    expected_output, expected_lse = v.PLAIN.batch(requests, device).expected()
    assert_rows_close((lses.softmax(0)[..., None] * outputs).sum(0).bfloat16(), expected_output)
    assert_lse_close(lses.logsumexp(0), expected_lse)


@each(v.FP8_WINDOW)
@pytest.mark.parametrize("tokens", [256, 257] if v.ON_GPU else [17])
def test_fp8_prefill_within_its_window_finishes(variant, layer, device, tokens):
    batch = variant.batch([(tokens, tokens)], device)
    batch.check(*batch.run(layer))
