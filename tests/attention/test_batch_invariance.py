"""In batch-invariant mode a row's bits depend only on its query and on the keys that it sees."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import variants as v
from batches import Request
from variants import ON_GPU, each

each_invariant = each(v.INVARIANT, v.INVARIANT_WINDOW, on_gpu=[v.INVARIANT_FP8, v.INVARIANT_ROPE])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def select(batch, chunks):
    """A step of (request, first token, end token) chunks of `batch`, and the rows of `batch` that it holds."""
    starts, device = batch.cu_seqlens_q.tolist(), batch.query.device
    rows = [starts[request] + token for request, first, end in chunks for token in range(first, end)]
    pasts = (batch.seq_lens - batch.cu_seqlens_q.diff()).tolist()
    step = replace(
        batch,
        query=batch.query[rows],
        cu_seqlens_q=torch.tensor([0, *accumulate(end - first for _, first, end in chunks)], device=device).int(),
        seq_lens=torch.tensor([pasts[request] + end for request, _, end in chunks], device=device).int(),
        block_table=batch.block_table[[request for request, _, _ in chunks]],
    )
    return step, rows


@each_invariant
def test_decode_ignores_the_size_of_its_neighbours(variant, layer, device):
    batch = variant.batch([(1, 19_802 if ON_GPU else 300), (10, 10), (1, 40)], device)
    alone, _ = select(batch, [(0, 0, 1)])
    expected = alone.run(layer)
    alone.check(*expected)
    for neighbours in ([(1, 0, 9)], [(1, 0, 10)], *[[(2, 0, 1)] * 300] * ON_GPU):
        step, _ = select(batch, [*neighbours, (0, 0, 1)])
        assert_same_bits([result[-1:] for result in step.run(layer)], expected)


@pytest.mark.parametrize("spread_every", [3, 1] if ON_GPU else [3])
@each_invariant
def test_whole_prefill_chunks_and_decodes_agree(variant, layer, device, spread_every):
    """The scores are spread so that rows of one tile would disagree on when to rescale, if they had a say.

    A decode is a job of at most 8 rows, whose steps on Hopper are not those of a taller one.
    """
    tokens, length = (300, 1400) if ON_GPU else (12, 262)
    batch = variant.batch([(tokens, length)], device)
    batch.score_deviation = 16
    batch.query[::spread_every] *= batch.score_deviation
    whole = batch.run(layer)
    batch.check(*whole)
    chunks = [(0, 0, 5), (0, 5, tokens - 2), (0, tokens - 2, tokens)]
    decodes = [(0, token, token + 1) for token in range(0, tokens, 1 if ON_GPU else 5)]
    step, rows = select(batch, chunks + decodes)
    assert_same_bits(step.run(layer), [result[rows] for result in whole])


@each(v.INVARIANT)
def test_request_ignores_others_that_hold_its_prefix(variant, layer, device):
    batch = variant.batch([Request(1, 780 + index, {"system": 768}) for index in range(16 if ON_GPU else 3)], device)
    alone, _ = select(batch, [(0, 0, 1)])
    assert_same_bits([result[:1] for result in batch.run(layer)], alone.run(layer))
