"""The oracle agrees with PyTorch's attention, and the comparison with it notices a single wrong key."""

import math

import pytest
import torch
from batches import assert_fp8_rows_close, assert_lse_close, assert_rows_close
from torch.nn.functional import scaled_dot_product_attention

from paged_prefill import Mask, Rope, Shard, reference

SCALE = 64**-0.5


def drawn(visible):
    return " ".join("".join(".x"[seen] for seen in row) for row in visible.tolist())


def random_request(queries, length):
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries, 6, 64), (length, 2, 64), (length, 2, 64)]
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize("positions", [None, torch.tensor([0, 11, 3])], ids=["last", "given"])
def test_reference_matches_pytorch(positions):
    tensors = random_request(3, 20)
    rows = torch.ones(20, 20, dtype=torch.bool).tril()[slice(17, 20) if positions is None else positions]
    expected = scaled_dot_product_attention(*(t.transpose(0, 1) for t in tensors), rows, scale=0.3, enable_gqa=True)
    output, _ = reference.attention(*tensors, 0.3, positions)
    torch.testing.assert_close(output, expected.transpose(0, 1))


def test_zero_queries_give_the_mean_and_the_natural_log_of_the_count():
    query, keys, values = random_request(4, 2)
    output, lse = reference.attention(torch.zeros_like(query), keys, values, SCALE)
    nothing = torch.zeros_like(values[0, 0])
    torch.testing.assert_close(output[:, 0], torch.stack([nothing, nothing, values[0, 0], values[:, 0].mean(0)]))
    assert lse[:, 0].tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)])


@pytest.mark.parametrize(
    ("mask", "rules", "picture"),
    [
        (Mask(2), {}, "x..... xx.... .xx... ..xx.. ...xx. ....xx"),
        (Mask(2), {"causal": False}, "xx.... xxx... .xxx.. ..xxx. ...xxx ....xx"),
        (Mask(2, spans=True), {"spans": [(1, 4)]}, "x..... xxxxx. .xxxx. .xxxx. .xxxx. ....xx"),
        (
            Mask(2, spans=True, window_limits_spans=True),
            {"spans": [(1, 4)]},
            "x..... xxxxx. .xxxx. ..xxx. ...xx. ....xx",
        ),
        (Mask(2, open_prefix=True), {"prefix_len": 2}, "x..... xx.... xxx... xxxx.. xx.xx. xx..xx"),
        (Mask(shard=Shard(1, 2, 2)), {}, "...... ...... ..x... ..xx.. ..xx.. ..xx.."),
    ],
    ids=["window", "two-way window", "span", "limited span", "open prefix", "shard"],
)
def test_masks_look_as_drawn(mask, rules, picture):
    visible = reference.visibility(torch.arange(6), 6, mask, **rules)
    assert drawn(visible) == picture


@pytest.mark.parametrize("alibi_sqrt", [False, True])
def test_score_changes_match_arithmetic_on_scalars(alibi_sqrt):
    """The row stands at position 4, and sees keys 0 and 5 alone. The others are NaN."""
    keys = torch.tensor([3.0, *[math.nan] * 4, -1.0]).view(6, 1, 1)
    options = {"alibi_slopes": torch.tensor([0.25]), "alibi_sqrt": alibi_sqrt, "sinks": torch.tensor([1.0])}
    output, lse = reference.attention(
        torch.ones(1, 1, 1), keys, 10 * keys, 0.5, torch.tensor([4]), visible=keys.view(1, 6).isfinite(),
        soft_cap=2.0, **options,
    )  # fmt: skip
    behind = math.exp(2 * math.tanh(0.75) - (0.5 if alibi_sqrt else 1))
    ahead = math.exp(2 * math.tanh(-0.25) + (0 if alibi_sqrt else 0.25))
    assert float(output) == pytest.approx((30 * behind - 10 * ahead) / (behind + ahead + math.e))
    assert float(lse) == pytest.approx(math.log(behind + ahead + math.e))


def test_fp8_comparison_accepts_rounding_and_saturation_but_not_truncation():
    exact = 300 * random_request(4, 1)[0]
    rounded = exact.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_fp8_rows_close(rounded, exact, torch.bfloat16)
    truncated = rounded.view(torch.uint8) - (rounded.double().abs() > exact.abs()).byte()
    with pytest.raises(AssertionError, match="rows are wrong"):
        assert_fp8_rows_close(truncated.view(rounded.dtype), exact, torch.float16)


@pytest.mark.parametrize("keys_read", [range(1, 1000), [0, *range(1000)]], ids=["dropped", "doubled"])
def test_comparison_accepts_rounding_but_not_one_wrong_key_in_a_thousand(keys_read):
    query, keys, values = random_request(1, 1000)
    output, lse = reference.attention(query, keys, values, SCALE)
    assert_rows_close(output.bfloat16(), output)
    assert_lse_close(lse.float(), lse)

    wrong_output, wrong_lse = reference.attention(query, keys[list(keys_read)], values[list(keys_read)], SCALE)
    with pytest.raises(AssertionError, match="rows are wrong"):
        assert_rows_close(wrong_output.bfloat16(), output)
    with pytest.raises(AssertionError, match="not close"):
        assert_lse_close(wrong_lse.float(), lse)


def test_comparison_rejects_nan():
    with pytest.raises(AssertionError, match="rows are wrong"):
        assert_rows_close(torch.full((1, 1, 64), torch.nan), torch.ones(1, 1, 64, dtype=torch.float64))


def test_bits_are_read_from_the_low_end_and_rows_are_not_padded():
    visible = reference.bit_visibility(torch.tensor([0b01100001, 0b11111110], dtype=torch.uint8), 2, 5)
    assert drawn(visible) == "x.... xx..x"


def test_an_item_sees_the_prefix_and_itself_and_nobody_sees_a_delimiter():
    visible = reference.item_visibility(torch.arange(8), 8, 2, torch.tensor([0, 1, 2, 0, 1]))
    assert drawn(visible.tril()) == "x....... xx...... xx...... xx.x.... xx.xx... xx...... xx....x. xx......"


def test_rotation_matches_arithmetic_on_scalars():
    rotated = reference.rotate(torch.tensor([[[1.0, 2.0, 3.0, 4.0]]]), torch.tensor([6]), Rope(theta=100, scale=2))
    (cos, slow_cos), (sin, slow_sin) = (map(function, (3, 0.3)) for function in (math.cos, math.sin))
    expected = [cos - 3 * sin, 2 * slow_cos - 4 * slow_sin, 3 * cos + sin, 4 * slow_cos + 2 * slow_sin]
    assert rotated.flatten().tolist() == pytest.approx(expected)
