"""What fp8 tensor cores lose on numbers of full precision, and what `fp8_queries` does."""

from dataclasses import replace

import pytest
import torch
import variants as v
from batches import assert_lse_close, assert_rows_close, row_errors
from variants import ON_GPU, VARIANTS, WIDE_ROWS, each

from paged_prefill import reference

SUM_STEP = 2**-13  # The last of the 14 bits that the accumulator keeps, relative to its largest term.
INSTRUCTION_CHANNELS = 32
SCORES = {"normal": (1, 0), "widely spread": (16, 0), "keys with an offset": (1, 8)}


def score_error(batch):
    """No partial sum exceeds the sum of |q||k|, and every truncation costs less than one step of that.

    Each instruction truncates its sum, for each of the query's two terms. It also truncates each product. Those losses
    have the products' random signs, so they add in quadrature: two steps times the root of their count is 3.5 sigma.
    """
    cache, size = batch.cache, batch.query.shape[-1]
    requests = zip(batch.block_table, batch.seq_lens.tolist(), strict=True)
    keys = torch.cat([reference.gather(cache.keys, pages, length, cache.key_scales) for pages, length in requests])
    queries = batch.query.double().unflatten(1, (keys.shape[1], -1))
    largest = batch.scale * torch.einsum("qhgd,khd->qhgk", queries.abs(), keys.nan_to_num().abs()).max()
    return float(largest) * SUM_STEP * (2 * -(-size // INSTRUCTION_CHANNELS) + 2 * size**0.5)


@pytest.mark.parametrize("scores", SCORES)
@each(v.E4M3, v.FP8_QUERIES, on_gpu=[variant for variant in VARIANTS if variant.fp8_product])
def test_arithmetic_loses_little_beside_the_caches_own_rounding(variant, layer, device, scores):
    """In quadrature, a fifth adds 2% to the error. With `fp8_queries`, both references take the rounded queries."""
    spread, offset = SCORES[scores]
    length = 2048 if ON_GPU else 200
    requests = [(1, length), (variant.queries_for(WIDE_ROWS), length)]
    unquantised = replace(variant, geometry=replace(variant.geometry, cache_dtype=None), scales=None)
    batch, original = (
        chosen.batch(requests, device, coarse=False, edit=lambda keys, _: keys.add_(offset))
        for chosen in (variant, unquantised)
    )
    batch.query = original.query = batch.query * spread
    (output, lse), (expected, expected_lse) = batch.run(layer), batch.expected()
    ours, caches = (
        float(row_errors(output, expected).mean()),
        float(row_errors(expected, original.expected()[0]).mean()),
    )
    bound = score_error(batch)
    print(
        f"{layer.kernel} {variant.name}, {scores}: arithmetic {ours:.1e}, the cache's rounding {caches:.1e}; "
        f"LSE off by {float((lse - expected_lse).abs().max()):.1e}, of at most {bound:.1e} on fp8 tensor cores"
    )
    if layer.kernel == "hopper":
        assert_lse_close(lse, expected_lse, bound + batch.tanh_error)
    else:
        batch.check(output, lse)
    assert ours <= caches / 5


@each(v.FP8_QUERIES, on_gpu=[v.E4M3, v.INVARIANT_FP8])
def test_each_row_of_queries_has_a_scale_of_its_own(variant, layer, device):
    """One scale for them all would flush the small rows, which here have scores of ordinary size, to zero."""
    batch = variant.batch([(1, 140), (variant.queries_for(WIDE_ROWS), 90)], device)
    batch.query[:, ::2] *= 2**-17
    batch.scale *= 2**17
    batch.query[-1] = 0
    batch.check(*batch.run(layer))


@each(v.FP8_QUERIES)
def test_fp8_queries_differ_from_exact_ones(variant, layer, device):
    batch = variant.batch([(1, 140)], device)
    output, _ = batch.run(layer)
    with pytest.raises(AssertionError, match="rows are wrong"):
        assert_rows_close(output, replace(batch, fp8_queries=False).expected()[0])
