"""Skip-softmax drops only what its threshold allows, and is exact over what it keeps.

The leading channels of each value say which key tile holds it, so an output shows which tiles its row kept.
"""

import math
import random

import pytest
import torch
import variants as v
from batches import Request, assert_lse_close, assert_rows_close
from caches import bits
from setups import capture
from variants import ON_GPU, VARIANTS, WIDE_ROWS, each

from paged_prefill import SkipSoftmax, reference

SKIPPERS = [variant for variant in VARIANTS if variant.skips]
TILES = 40 if ON_GPU else 6
COLD_KEY = -4.5  # Within the range of every cache.
each_height = pytest.mark.parametrize("rows", [1, 50, 3 * WIDE_ROWS] if ON_GPU else [WIDE_ROWS])


def banded_batch(variant, layer, device, requests, is_hot, factor, gap=12):
    """Scores are standard normal in the key tiles for which `is_hot(tile, tiles)`, and `gap` lower in the others."""
    size, tile = variant.geometry.head_size, layer.tiling.keys
    channel = size // 2 - 1  # RoPE hardly turns it, or the last one, which is its partner.

    def edit(keys, values):
        tiles = torch.arange(len(keys), device=device) // tile
        count = math.ceil(len(keys) / tile)
        levels = torch.tensor([0.0 if is_hot(index, count) else COLD_KEY for index in range(count)], device=device)
        keys[..., channel], keys[..., -1] = levels[tiles, None], 0
        values[..., :count] = torch.eye(count, device=device)[tiles, None]

    batch = variant.batch(requests, device, edit=edit)
    batch.query[..., channel] = round(gap / batch.scale / -COLD_KEY)
    batch.score_deviation = gap / 2
    batch.skip_softmax = SkipSoftmax(factor, torch.zeros(2, dtype=torch.int64, device=device))
    return batch


def check_and_measure(batch, layer, output, lse):
    """Checks the results, and returns the share of the visible scores that they leave out."""
    arguments, options = batch.for_reference()
    sinks, seen, left_out = options.pop("sinks", None), 0, 0
    error = batch.score_error
    for tokens, scores, values in reference.paged_logits(*arguments, **options):
        visible, keys = scores != -torch.inf, torch.arange(len(values), device=output.device)
        dropped = visible & (output[tokens][..., keys // layer.tiling.keys] == 0).transpose(0, 1)
        if dropped.any():
            extents = (visible * (keys + 1)).amax(-1, keepdim=True)
            limits = scores.amax(-1, keepdim=True) + (batch.skip_softmax.factor / extents).clamp(max=1).log()
            excess = (scores - limits)[dropped].max()
            assert excess < 1e-5 + 2 * error, f"a dropped score is {excess} above its threshold"
        expected, expected_lse = reference.weigh(scores.masked_fill(dropped, -torch.inf), values, sinks)
        assert_rows_close(output[tokens], expected, error)
        assert_lse_close(lse[tokens], expected_lse, error)
        seen, left_out = seen + int(visible.sum()), left_out + int(dropped.sum())
    return left_out / max(seen, 1)


def run_and_measure(batch, layer):
    return check_and_measure(batch, layer, *batch.run(layer))


def tallied_share(batch):
    met, skipped = batch.skip_softmax.tally.tolist()
    return skipped / met


@each_height
@each(v.SKIPPING, memcheck=[v.SKIPPING])
def test_tiles_before_the_hot_ones_are_skipped_and_tallied(variant, layer, device, rows):
    request = Request(variant.queries_for(rows), TILES * layer.tiling.keys, causal=False)
    batch = banded_batch(variant, layer, device, [request], lambda tile, tiles: tile >= tiles - 2, factor=10.0)
    share = run_and_measure(batch, layer)
    # The Hopper kernel also takes the first negligible tile that it meets, and a job's last.
    assert 1.99 < TILES * (1 - share) < (4.01 if layer.kernel == "hopper" else 2.01)
    assert tallied_share(batch) == pytest.approx(share)

    once = batch.skip_softmax.tally.clone()
    batch.run(layer)
    assert torch.equal(batch.skip_softmax.tally, 2 * once)


@each_height
@pytest.mark.parametrize("order", ["alternating", "runs", "random"] if ON_GPU else ["alternating"])
@each(v.SKIPPING, v.SKIPPING_FP8, on_gpu=SKIPPERS)
def test_skipped_and_kept_tiles_in_any_order(variant, layer, device, order, rows):
    rng = random.Random(0)
    is_hot = {
        "alternating": lambda tile, tiles: (tiles - tile) % 2,
        "runs": lambda tile, tiles: (tiles - tile) % 11 in (1, 2, 3, 8),
        "random": lambda tile, tiles: rng.random() < 0.3,
    }[order]
    tile, queries = layer.tiling.keys, variant.queries_for(rows)
    counts = range(TILES, 0, -3) if ON_GPU else [TILES]
    requests = [Request(queries, count * tile - count % 4 * 9, causal=count % 5 > 0) for count in counts]
    batch = banded_batch(variant, layer, device, requests, is_hot, factor=3.0)
    assert run_and_measure(batch, layer) > 0
    assert 0 < tallied_share(batch) < 1


@each(v.SKIPPING, on_gpu=SKIPPERS)
def test_a_tile_stays_if_one_row_needs_it(variant, layer, device):
    """Some rows want the tiles that are cold for the others. They fill one half of a row tile, or stand alone."""
    queries, length = variant.queries_for(2 * 128 if ON_GPU else WIDE_ROWS), TILES * layer.tiling.keys
    batch = banded_batch(variant, layer, device, [(queries, length)] * 2, lambda tile, _: tile % 3 == 2, factor=3.0)
    channel = variant.geometry.head_size // 2 - 1
    batch.query[queries // 4 : 3 * queries // 4, :, channel] *= -0.125
    batch.query[queries + 2, -1, channel] *= -0.125
    run_and_measure(batch, layer)


@pytest.mark.parametrize("hot_tile", [0, -1], ids=["hot first", "hot last"])
@each(v.SKIPPING)
def test_error_stays_within_the_factor(variant, layer, device, hot_tile):
    length, factor = 8192 if ON_GPU else 512, 1e-3
    batch = banded_batch(
        variant, layer, device, [(1, length)], lambda tile, tiles: tile == hot_tile % tiles, factor, gap=20
    )
    output, lse = batch.run(layer)
    assert (check_and_measure(batch, layer, output, lse) > 0) == (tallied_share(batch) > 0) == (hot_tile == -1)
    lost = 1 - (lse - batch.expected()[1]).exp()
    assert lost.max() < factor


@pytest.mark.parametrize("factor", [1e3, 1e30])
@each(v.SKIPPING, on_gpu=SKIPPERS)
def test_a_huge_factor_keeps_every_maximum_and_an_empty_request_survives(variant, layer, device, factor):
    requests = [(1, 500), (2, 0), (variant.queries_for(WIDE_ROWS), 300), (0, 0), *[(1, 2000)] * 9 * ON_GPU]
    batch = banded_batch(variant, layer, device, requests, lambda *_: True, factor)
    run_and_measure(batch, layer)


@each(v.SKIPPING, on_gpu=[v.SKIPPING_FP8])
def test_nothing_is_skipped_where_scores_are_alike(variant, layer, device):
    batch = banded_batch(variant, layer, device, [(3, 600)], lambda *_: True, factor=0.1)
    batch.check(*batch.run(layer))
    assert tallied_share(batch) == 0


@each(v.SKIPPING)
def test_scores_that_keep_rising_are_all_kept(variant, layer, device):
    """Each tile outweighs those met before it by more than the kernel lets weights grow without rescaling."""
    tile = layer.tiling.keys
    batch = banded_batch(variant, layer, device, [Request(5, 5 * tile, causal=False)], lambda *_: True, factor=1.0)
    steps = torch.arange(5 * tile, device=device) // tile * COLD_KEY
    batch.cache.keys[..., variant.geometry.head_size // 2 - 1][batch.locate(0)] = steps[:, None].to(batch.query)
    batch.check(*batch.run(layer))
    assert tallied_share(batch) == 0


@pytest.mark.gpu
@each(*SKIPPERS)
def test_a_full_load_repeats_bit_for_bit_in_a_graph(variant, layer, device):
    rng, longest = random.Random(0), TILES * layer.tiling.keys
    requests = [Request(rng.choice([1, 1, 4, rng.randint(5, 300)]), rng.randint(300, longest)) for _ in range(100)]
    requests += [Request(1, 1030 + index, {"system": 1024}) for index in range(12)]
    batch = banded_batch(variant, layer, device, requests, lambda *_: rng.random() < 0.3, factor=3.0)
    first, lse = batch.run(layer)
    assert check_and_measure(batch, layer, first, lse) > 0.1
    once, output = batch.skip_softmax.tally.clone(), torch.empty_like(first)
    replay = capture(lambda: batch.attend(layer, output, lse))
    for _ in range(10):
        replay()
        assert torch.equal(bits(output), bits(first))
    assert torch.equal(batch.skip_softmax.tally, 11 * once)
