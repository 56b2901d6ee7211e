"""Bit matrices and multi-item scoring: tiles that are empty, full or partial, and rows that see nothing."""

from dataclasses import replace

import pytest
import torch
import variants as v
from batches import Request, assert_rows_close, make_rules
from caches import bits
from patterns import patchwork, places_of
from setups import capture
from variants import ON_GPU, VARIANTS, WIDE_ROWS, each

from paged_prefill import reference

WITH_BITS, WITH_ITEMS = ([each for each in VARIANTS if each.mask.pattern == kind] for kind in ("bits", "items"))
each_height = pytest.mark.parametrize("rows", [1, 50, 3 * WIDE_ROWS] if ON_GPU else [WIDE_ROWS])


def shapes(queries, length, tile):
    """Matrices by name. Causality is off for them, so that they alone decide."""
    row, key = torch.meshgrid(torch.arange(queries), torch.arange(length), indexing="ij")
    position, last_row = row + length - queries, row == queries - 1
    return {
        "nothing": key < 0,
        "everything": key >= 0,
        "causal": key <= position,
        "ahead only": key > position,
        "documents": (key // 90 == position // 90) & (key <= position),
        "every other tile": key // tile % 2 == 1,
        "first and last key": (key == 0) | (key == length - 1),
        "one flag": last_row & (key == tile),
        "one hole": ~(last_row & (key == 2 * tile - 1)),
        "blind rows": (row % 3 == 1) & (key % 7 < 3),
        "a tile for each row": key // tile == row % (length // tile + 1),
        "blind upper half": (row >= queries // 2) & (key < tile),
        "blind lower half": (row < queries // 2) & (key >= tile),
    }


@each_height
@each(v.BITS, on_gpu=WITH_BITS, memcheck=[v.BITS])
def test_matrices_of_many_shapes(variant, layer, device, rows):
    """An odd length starts the rows at every bit of a word."""
    tile, queries = layer.tiling.keys, variant.queries_for(rows)
    length = (7 if ON_GPU else 2) * tile + 37
    matrices = list(shapes(queries, length, tile).values())[:: 1 if ON_GPU else 2]
    requests = [Request(queries, length, causal=False, matrix=matrix) for matrix in matrices]
    batch = variant.batch(requests, device, padding_tokens=1)
    batch.check(*batch.run(layer))


@each(v.BITS, on_gpu=WITH_BITS)
def test_rows_of_a_matrix_that_are_shorter_than_a_word(variant, layer, device):
    generator = torch.Generator().manual_seed(0)
    sizes = [(1, 1), (9, 3), (5, 31), (3, 32), (4, 33), (0, 9), (3, 0)]
    requests = [Request(*size, causal=False, matrix=torch.rand(size, generator=generator) < 0.6) for size in sizes]
    batch = variant.batch(requests, device)
    batch.check(*batch.run(layer))


@each(v.BITS)
def test_tiles_that_a_matrix_leaves_empty_are_not_read(variant, layer, device):
    tile, heights = layer.tiling.keys, [1, variant.queries_for(WIDE_ROWS)]
    seen = torch.tensor([0, 1, 0, 0, 1, 0]).bool().repeat_interleave(tile)
    batch = variant.batch([Request(n, 6 * tile, causal=False, matrix=seen.expand(n, -1)) for n in heights], device)
    for request in range(len(heights)):
        pages, heads, rows = batch.locate(request)
        batch.cache.values[pages[~seen], heads, rows[~seen]] = torch.nan
    batch.check(*batch.run(layer))


@pytest.mark.gpu
@each(v.BITS, v.WINDOWED_BITS, v.LARGEST_BITS)
def test_a_matrix_over_many_key_tiles(variant, layer, device):
    batch = variant.batch([Request(70, 40_001, causal=False), Request(1, 70_003)], device)
    batch.check(*batch.run(layer))


@each(v.INVARIANT_BITS)
def test_a_row_ignores_the_flags_of_other_rows_in_batch_invariant_mode(variant, layer, device):
    queries, length = variant.queries_for(WIDE_ROWS), 1100 if ON_GPU else 400
    matrix = patchwork(queries, length)
    batch = variant.batch([Request(queries, length, causal=False, matrix=matrix)], device)
    expected, _ = batch.run(layer)
    for others in (False, True):
        changed = matrix.clone()
        changed[1::2] = others
        batch.rules = make_rules([Request(queries, length, causal=False, matrix=changed)], variant.mask, device)
        assert torch.equal(batch.run(layer)[0][::2], expected[::2])


@each_height
@each(v.ITEMS, on_gpu=WITH_ITEMS, memcheck=[v.ITEMS])
def test_items_of_many_shapes(variant, layer, device, rows):
    tile, queries = layer.tiling.keys, variant.queries_for(rows)
    length = queries + (6 if ON_GPU else 2) * tile + 11
    layouts = [
        (0, places_of([2] * length)),  # With no prefix, a delimiter sees nothing.
        (tile, places_of([5] * length)),
        (tile - 1, places_of([length])),
        (tile + 1, places_of([tile + 3] * 9)),
        (length - queries // 2, places_of([3] * length)),
        (length, []),
        (length + 50, [1, 2]),
        (7, [place * 7919 % (2 * length) for place in range(length)]),  # Not those of any items.
    ]
    requests = [Request(queries, length, items=items) for items in layouts]
    batch = variant.batch([*requests, Request(queries + 3, queries, items=(1, places_of([4] * 9)))], device)
    batch.check(*batch.run(layer))


@each(v.ITEMS)
def test_rows_beyond_the_listed_places_see_only_the_prefix(variant, layer, device):
    batch = variant.batch([Request(9, 40, items=(30, [0, 1, 2])), Request(4, 200, items=(3, [0, 1, 2]))], device)
    batch.check(*batch.run(layer))


@pytest.mark.parametrize("cached", [0, 16])
@each(v.ITEMS)
def test_each_item_is_scored_as_if_it_followed_the_prefix_alone(variant, layer, device, cached):
    requests = [Request(44 - cached, 44, items=(32, places_of(sizes))) for sizes in ([3, 2, 4], [6, 4])]
    batch = variant.batch(requests, device)
    output, _ = batch.run(layer)
    keys, values = batch.cache.keys[batch.locate(0)], batch.cache.values[batch.locate(0)]
    for start, end in (33, 36), (37, 39), (40, 44):
        alone, rows = [*range(32), *range(start, end)], slice(start - cached, end - cached)
        expected, _ = reference.attention(batch.query[rows], keys[alone], values[alone], batch.scale)
        assert_rows_close(output[rows], expected)

    pages, heads, slots = batch.locate(0)
    for pool in batch.cache.keys, batch.cache.values:
        pool[pages[33:36], heads, slots[33:36]] *= -3
    changed = (bits(batch.run(layer)[0]) != bits(output)).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == [33 - cached, 34 - cached, 35 - cached]


@pytest.mark.gpu
@each(v.BITS, v.ITEMS, v.SKIPPING_ROTATED_BITS)
def test_graph_follows_a_new_pattern(variant, layer, device):
    requests = [Request(100, 900), Request(1, 3000), Request(7, 7)]
    batch = variant.batch(requests, device)
    output, lse = batch.run(layer)
    replay = capture(lambda: batch.attend(layer, output, lse))
    for seed in 1, 2:
        patterns = [{"matrix": patchwork(r.queries, r.length, seed), "items": (seed, [0, 1] * 999)} for r in requests]
        changed = [replace(request, **pattern) for request, pattern in zip(requests, patterns, strict=True)]
        batch.rules = make_rules(changed, variant.mask, device)
        batch.plan(layer)
        replay()
        batch.check(output, lse)
