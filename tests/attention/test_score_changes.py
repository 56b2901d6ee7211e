"""The soft cap, ALiBi and sinks give the right softmax for scores of any finite size."""

import math

import pytest
import torch
import variants as v
from setups import set_scores
from variants import VARIANTS, each

from paged_prefill import Rope


@each(v.ALIBI)
def test_alibi_uses_the_slopes_that_it_is_given(variant, layer, device):
    """Under tensor parallelism they are a slice of the model's, not a function of this rank's head count."""

    def one_then_zero(keys, values):
        values[0], values[1] = 1, 0

    batch = variant.batch([(1, 2)], device, edit=one_then_zero)
    batch.query.zero_()
    batch.score_changes["alibi_slopes"] = torch.logspace(-0.5, -8, 16, base=2, device=device)[8:]
    output, lse = batch.run(layer)
    batch.check(output, lse)
    assert float(output[0, 1, 0]) == pytest.approx(0.4922, abs=2**-10)  # The slope is 1/32.


@each(v.ALIBI, v.ALIBI_SQRT)
def test_alibi_keeps_its_precision_far_into_a_context(variant, layer, device):
    batch = variant.batch([(2, 130_000 if v.ON_GPU else 2000)], device)
    batch.score_changes["alibi_slopes"] *= 1.7
    batch.check(*batch.run(layer))


@pytest.mark.parametrize("score", [1e4, -1e9, 1e37, -1e37] if v.ON_GPU else [1e37, -1e9], ids="{:g}".format)
@each(v.SOFT_CAP, v.ALIBI, v.ALIBI_SQRT, v.SINKS, on_gpu=[v.EVERY_SCORE_CHANGE])
def test_extreme_scores(variant, layer, device, score):
    """Every row sees one hottest key. In a tie, float32 would rightly lose a bias beside such a score."""
    batch = variant.batch([(1, 260), (3, 260)], device)
    levels = torch.full((2, 260), -1.0)
    levels[0, 140] = levels[1, 257] = 1.0 if score > 0 else -0.5
    set_scores(batch, abs(score), levels)
    batch.check(*batch.run(layer))


@pytest.mark.parametrize("soft_cap", [0.01, 50.0])
@each(v.SOFT_CAP)
def test_soft_cap_far_below_and_far_above_the_scores(variant, layer, device, soft_cap):
    batch = variant.batch([(1, 260), (9, 9)], device)
    batch.score_changes["soft_cap"] = soft_cap
    batch.check(*batch.run(layer))


@each(v.SINKS)
def test_sinks_that_take_none_or_all_of_the_weight(variant, layer, device):
    batch = variant.batch([(1, 260), (3, 2)], device, padding_tokens=1)
    batch.score_changes["sinks"] = torch.tensor([-math.inf, -1e30, -200, 0, 12, 30, 1e4, 1e30], device=device)
    batch.check(*batch.run(layer))


@each(v.SINKS)
def test_sink_counts_once_however_the_keys_are_split(variant, layer, device):
    batch = variant.batch([(1, 100), (1, 400)], device, edit=lambda keys, values: values.fill_(1))
    batch.query.zero_()
    batch.score_changes["sinks"].fill_(math.log(400))
    output, lse = batch.run(layer)
    assert output[:, 0, 0].tolist() == pytest.approx([0.2, 0.5], rel=2**-8)
    assert lse[:, 0].exp().tolist() == pytest.approx([500, 800], rel=1e-5)


@each(v.PLAIN)
def test_layers_that_differ_in_their_score_changes_share_a_plan(variant, layer, device):
    batches = [other.batch([(1, 140), (3, 20)], device) for other in (v.SINKS, variant, v.SOFT_CAP)]
    batches[0].plan(layer)
    for batch in batches:
        output, lse = batch.blank_results()
        batch.attend(layer, output, lse)
        batch.check(output, lse)


def long_requests(variant):
    """One narrow and one wide, with eight tiles of 128 keys in each piece on a GPU."""
    length = 1024 * (variant.splits or 1) if v.ON_GPU else 900
    return [(1, length), (variant.queries_for(v.WIDE_ROWS), length)]


def without_turning(batch):
    """RoPE's code still runs, but has nothing to round. `test_rope` bounds what that costs with such scores."""
    if "rope" in batch.score_changes:
        batch.score_changes["rope"] = Rope(scale=1e12)
    return batch


@each(v.PAGES_OF_544, v.INT8_TOKENS, on_gpu=VARIANTS)
def test_widely_spread_scores(variant, layer, device):
    batch = without_turning(variant.batch(long_requests(variant), device))
    batch.query *= 16
    batch.check(*batch.run(layer))


@pytest.mark.parametrize("rise_per_128_keys", [3, 11, 40, -3])
@each(v.PAGES_OF_544, on_gpu=[variant for variant in VARIANTS if not variant.sinks or variant is v.SINKS])
def test_steadily_rising_or_falling_scores(variant, layer, device, rise_per_128_keys):
    """A kernel that keeps an early reference exponent must give it up: after a few tiles, after each, or never."""

    def ramp(keys, values):
        keys[..., 0] = torch.linspace(0, 4, len(keys), device=device)[:, None]

    batch = without_turning(variant.batch(long_requests(variant), device, edit=ramp))
    if variant.fp8_product:  # Beside so large a product, its 14 bits would not hold the other channels'.
        batch.query.zero_()
    batch.query[..., 0] = rise_per_128_keys * int(batch.seq_lens[0]) / 128 / 4 / batch.scale
    batch.check(*batch.run(layer))
