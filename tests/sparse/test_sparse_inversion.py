"""The tables that the Hopper kernels follow hold every pick that counts exactly once, and nothing else."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from selections import BLOCK, make_selection

from paged_prefill.sparse.call import describe_call
from paged_prefill.sparse.inversion import invert
from paged_prefill.sparse.tables import choose_stacking, make_tables, size_tables

WORKERS = 5


def wanted_picks(selection, first_token):
    """(KV head, token of the round, page, keys seen)"""
    for request, (start, end) in enumerate(pairwise(selection.cu_seqlens_q.tolist())):
        for token in range(max(start, first_token), end):
            position = int(selection.prefix_lens[request]) + token - start
            for head, blocks in enumerate(selection.topk_idx[:, token].tolist()):
                for block in set(blocks) - {-1}:
                    page = int(selection.block_table[request, block])
                    yield head, token - first_token, page, min(position + 1 - block * BLOCK, BLOCK)


def table(cells, *shape):
    return cells[: torch.Size(shape).numel()].view(shape).tolist()


def shared_picks(tables, round, shape, stacking):
    size, slots = stacking.band_tokens, stacking.slots
    bands = -(-round.tokens // size)
    count = shape.kv_heads * bands
    blocks, masked = table(tables.shared_blocks, count, slots, 2), table(tables.shared_masked, count, slots)
    seen, part_counts = (
        table(tables.shared_keys, count, slots, size),
        table(tables.part_counts, shape.kv_heads, round.tokens),
    )
    for band, (shared, most_parts) in enumerate(table(tables.band_counts, count, 2)):
        first = band % bands * size
        assert most_parts == max(part_counts[band // bands][first : first + size])
        for (code, head), is_masked, keys in zip(blocks[band][:shared], masked[band], seen[band], strict=False):
            assert (head, code & 255, is_masked) == (band // bands, max(keys), min(keys) < BLOCK)
            assert size - keys.count(0) >= stacking.quorum
            yield from ((head, first + token, code >> 8, count) for token, count in enumerate(keys) if count)


def stacked_picks(tables, round, shape, stacking):
    chunks, room, parts = shape.kv_heads // round.chunk_heads, round.chunk_tiles, []
    all_blocks, all_tiles = table(tables.blocks, chunks, room, 2), table(tables.tiles, chunks, room, 2)
    all_entries = table(tables.entries, chunks, room, stacking.tile_tokens)
    for chunk, shares in enumerate(table(tables.shares, chunks, WORKERS, 2)):
        tiles = [tile for first, end in shares for tile in range(first, end)]
        order = [all_tiles[chunk][tile][0] // shape.kv_heads for tile in tiles]
        assert all(later - earlier in (0, 1) for earlier, later in pairwise(order))
        assert max(end - first for first, end in shares) <= -(-(len(tiles) + len(set(order))) // WORKERS)
        most_keys, unfilled = Counter(), Counter()
        for tile, block in zip(tiles, order, strict=True):
            (place, masked), (code, head) = all_tiles[chunk][tile], all_blocks[chunk][block]
            entries = [entry for entry in all_entries[chunk][tile] if entry]
            assert (head, head // round.chunk_heads) == (place % shape.kv_heads, chunk)
            assert masked == any(entry & 255 < BLOCK for entry in entries)
            unfilled[code >> 8, head] += stacking.tile_tokens - len(entries)
            for entry in entries:
                token, part = divmod(entry >> 8, stacking.slots)
                parts.append((head, token, part))
                most_keys[block] = max(most_keys[block], entry & 255)
                yield head, token, code >> 8, entry & 255
        assert max(unfilled.values()) < stacking.tile_tokens
        assert all(all_blocks[chunk][block][0] & 255 == keys for block, keys in most_keys.items())
    counts = table(tables.part_counts, shape.kv_heads, round.tokens)
    assert sorted(parts) == [
        (head, token, part)
        for head, row in enumerate(counts)
        for token, count in enumerate(row)
        for part in range(count)
    ]


@pytest.mark.parametrize(
    ("heads", "topk", "alike", "chunk_heads", "first_token"),
    [((32, 2), 4, 0.0, 2, 0), ((32, 2), 4, 0.7, 1, 5), ((28, 4), 5, 0.5, 2, 0), ((1, 1), 17, 0.3, 1, 0)],
)
def test_every_pick_is_filed_once(device, heads, topk, alike, chunk_heads, first_token):
    requests = [(1, 900), (1, 3), (41, 30 * BLOCK + 21), (9, 140), (2, 2000)]
    selection = make_selection(device, requests, heads, topk=topk, alike=alike, padding=3)
    selection.block_table[4, :7] = selection.block_table[0, :7]
    arguments = {name: value for name, value in vars(selection).items() if name != "max_query_len"}
    call = describe_call(**arguments, output=selection.blank_output())
    stacking = choose_stacking(call.shape, WORKERS, overlaps=False)
    round, sizes = size_tables(first_token, call.tokens - first_token, chunk_heads, call.pages, call.shape, stacking)
    tables = make_tables(sizes, device)
    invert(call, round, tables, stacking)
    shared, stacked = (list(read(tables, round, call.shape, stacking)) for read in (shared_picks, stacked_picks))
    assert shared
    assert stacked
    assert sorted(shared + stacked) == sorted(wanted_picks(selection, first_token))
