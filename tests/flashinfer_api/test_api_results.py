"""Edge cases and the less usual arguments, against the float64 reference."""

import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from steps import Step, assert_close, int32

from paged_prefill import flashinfer, reference

E4M3 = torch.float8_e4m3fn


def test_rows_that_see_no_key_give_zeros(device):
    step = Step(device, (5, 0, 2), (3, 4, 0), options={"causal": True})
    for result in step.run(step.paged()), step.run(step.ragged()), step.singly():
        step.check(result)


def test_an_empty_batch_gives_an_empty_output(device):
    step, nothing = Step(device), int32([])
    empty = {"qo_indptr": int32([0]), "paged_kv_indptr": int32([0])}
    wrapper = step.paged(**empty, paged_kv_indices=nothing, paged_kv_last_page_len=nothing)
    assert wrapper.run(step.q[:0], step.cache).shape == (0, 2, 64)


def test_host_arrays_and_unlisted_indices_are_accepted(device):
    step = Step(device)
    arrays = {name: array.cpu() for name, array in step.arrays.items()}
    arrays["paged_kv_indices"] = torch.cat([int32([-1]), arrays["paged_kv_indices"], int32([10**9])])
    arrays["paged_kv_indptr"] = arrays["paged_kv_indptr"] + 1
    step.check(step.run(step.paged(**arrays, seq_lens=int32(step.lengths))))


@pytest.mark.parametrize(("layout", "form"), [("NHD", "pair"), ("HND", "tensor")])
def test_pages_of_one_token_need_no_axis_for_it(device, layout, form):
    step = Step(device, page_size=1, heads=(2, 2), layout=layout, form=form)
    axis = layout.index("N") - 3
    step.cache = step.cache.squeeze(axis) if form == "tensor" else tuple(side.squeeze(axis) for side in step.cache)
    step.check(step.run(step.paged()))


def test_values_may_have_a_head_size_of_their_own(device):
    step = Step(device, (4,), (20,), form="pair")
    step.v, step.cache = step.v[..., :32], (step.cache[0], step.cache[1][..., :32])
    for result in step.run(step.paged(head_dim_vo=32)), step.run(step.ragged(head_dim_vo=32)), step.singly():
        step.check(result)


def test_alibi_has_flashinfers_slopes_for_any_head_count(device):
    step = Step(device, (3,), (20,), heads=(6, 1), options={"pos_encoding_mode": "ALIBI"})
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3], device=device)
    assert_close(step.singly(), step.expected(slopes=slopes))


def test_out_and_lse_are_filled_in_the_base_and_layout_asked_for(device):
    step = Step(device)
    out, lse = torch.full_like(step.q, math.nan), torch.full((2, 7), math.nan, device=device)
    result = step.run(step.paged(), out=out, lse=lse, lse_base="ln", lse_layout="HN")
    assert result[0] is out
    assert result[1] is lse
    step.check((out, lse.T / math.log(2)))


def test_float_scales_apply_to_a_16_bit_cache(device):
    step, scales = Step(device), {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 0.25}
    assert_close(step.run(step.paged(), **scales), step.expected(**scales))


def test_tensors_scale_an_fp8_cache_by_head(device):
    step = Step(device, heads=(2, 2), kv_dtype=E4M3)
    q_scale, k_scale, v_scale = (torch.tensor(values, device=device) for values in (0.5, [1.5, 0.7], [0.3, 0.9]))
    expected = step.expected(q_scale=q_scale, k_scale=k_scale[:, None], v_scale=v_scale[:, None])
    assert_close(step.run(step.paged(), q_scale=q_scale, k_scale=k_scale, v_scale=v_scale), expected)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_an_fp8_cache_may_have_scales_for_each_token(device, layout):
    step = Step(device, (4,), (20,), heads=(2, 2), layout=layout, kv_dtype=E4M3)
    step.scales = {}
    scales = 2.0 ** -(torch.arange(80, device=device).view(2, 20, 2) % 3)
    pools = torch.full((2, step.pool_pages, 2, step.page_size), math.nan, device=device)
    for pool, side in zip(pools, scales, strict=True):
        pool[reference.locate(step.pages, 20, step.page_size)] = side
    by_page, by_row = (pools.transpose(2, 3) if layout == "NHD" else pools).unbind(), step.laid_out(*scales)
    expected = step.expected(k_scale=scales[0, ..., None], v_scale=scales[1, ..., None])
    assert_close(step.run(step.paged(use_token_head_sf=True), kv_cache_sf=by_page), expected)
    assert_close(step.run(step.ragged(use_token_head_sf=True), kv_cache_sf=by_row), expected)
    assert_close(step.singly(kv_cache_sf=by_row), expected)


def test_float_scales_of_an_fp8_cache_may_change_from_run_to_run(device):
    step = Step(device, (2,), (20,), kv_dtype=E4M3)
    wrapper = step.paged()
    for v_scale in 0.5, 1.0, 0.5:
        step.check(step.run(wrapper, v_scale=v_scale), v_scale=v_scale)


@pytest.mark.parametrize("pattern", ["custom_mask", "packed_custom_mask", "items"])
def test_patterns_may_come_from_the_host_and_take_the_place_of_causal(device, pattern):
    step = Step(device, (5, 0, 3, 2), (9, 4, 3, 0), options={"causal": pattern != "items"}, pattern=pattern)
    arguments = {name: value.cpu() for name, value in step.pattern_arguments().items() if torch.is_tensor(value)}
    step.check(step.run(step.paged(**arguments)))


def test_a_packed_mask_wins_over_a_boolean_one(device):
    step = Step(device, pattern="packed_custom_mask")
    step.check(step.run(step.ragged(custom_mask=torch.zeros(101, dtype=torch.bool, device=device))))


def test_a_single_call_takes_a_matrix_with_any_strides(device):
    step = Step(device, (10,), (20,), pattern="custom_mask")
    step.matrices = [torch.arange(200).view(20, 10).T % 3 == 0]
    step.check(step.singly(custom_mask=step.matrices[0].to(device)))


def test_the_last_row_of_places_may_be_short(device):
    step = Step(device, pattern="items")
    step.items = [(10, [0, 1, 2, 3, 0, 1, 0, 1, 2, 3]), (3, [0, 1, 2, 3])]
    step.check(step.run(step.paged(token_pos_in_items_ptr=step.pattern_arguments()["token_pos_in_items_ptr"][:14])))


@pytest.mark.parametrize("name", ["q_position_offsets", "k_position_offsets"])
def test_either_position_offset_may_come_alone(device, name):
    step = Step(device, options={"pos_encoding_mode": "ROPE_LLAMA", name: int32([100_000, 3])})
    step.check(step.run(step.paged()))


def test_skip_softmax_reports_what_it_skipped_and_a_factor_of_zero_is_dense(device):
    """A batch large enough not to be split, in which the last 128 keys of each request outweigh the others by e^20."""
    count = 300 if device.type == "cuda" else 1
    step = Step(device, (1,) * count, (1536,) * count)
    step.q[..., 0], step.k[..., 0] = 16, -10
    step.k.view(count, 1536, -1)[:, -128:, 0] = 0
    step.fill(step.cache)
    paged, ragged = step.paged(), step.ragged()
    for call in partial(step.run, paged), partial(step.run, ragged):
        tally = torch.zeros(2, dtype=torch.int64, device=device)
        step.check(call(skip_softmax_threshold_scale_factor=1e-3, skip_softmax_tally=tally))
        assert 0 < tally[1] < tally[0] == 12 * count
    assert all(map(torch.equal, step.run(paged, skip_softmax_threshold_scale_factor=0.0), step.run(paged)))


def test_a_single_call_may_skip(device):
    step, tally = Step(device, (3,), (200,)), torch.zeros(2, dtype=torch.int64, device=device)
    step.check(step.singly(skip_softmax_threshold_scale_factor=1e-7, skip_softmax_tally=tally))
    assert tally.tolist() == [2, 0]


def test_a_long_prefix_and_a_short_suffix_merge_by_their_true_weights(device):
    q = torch.zeros(1, 1, 64, dtype=torch.float16, device=device)
    prefix, suffix = q.new_zeros(3072, 1, 64), q.new_ones(64, 1, 64)
    states = [flashinfer.single_prefill_with_kv_cache_return_lse(q, part, part) for part in (prefix, suffix)]
    output, lse = flashinfer.merge_state(*states[0], *states[1])
    torch.testing.assert_close(output, torch.full_like(q, 64 / 3136), rtol=1e-3, atol=0)
    assert lse.item() == pytest.approx(math.log2(3136), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_merging_two_halves_gives_the_whole_even_if_they_are_empty(device, dtype):
    step = Step(device, (9,), (20,), heads=(3, 1), head_size=40)
    visible, early = torch.ones(9, 20, dtype=torch.bool), torch.arange(20) < 2 * torch.arange(9)[:, None]
    visible[3] = False

    def state(visible):
        output, lse = reference.attention(step.q, step.k, step.v / 4, 0.2, visible=visible)
        return output, lse / math.log(2)

    (v_a, s_a), (v_b, s_b) = state(visible & early), state(visible & ~early)
    v_a[0] = math.nan
    output, lse = flashinfer.merge_state(v_a.to(dtype), s_a, v_b.to(dtype), s_b)
    assert output.dtype == dtype
    assert_close((output.half() if dtype == torch.float32 else output, lse), state(visible))


@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_blocks_expand_to_an_offset_for_each_token(device, block_size):
    step = Step(device, (1, 1, 1), (7, 0, 2100), block_size)
    indices, indptr = step.arrays["paged_kv_indices"], step.arrays["paged_kv_indptr"]
    buffer, starts = int32([-1] * 2111, device), [0, 9, 10, 2111]
    result = flashinfer.block_sparse_indices_to_vector_sparse_offsets(
        indices, indptr, buffer, int32(starts, device), int32(step.lengths, device), 1000, 3, block_size
    )
    blocks, expected = indices.tolist(), [-1] * 2111
    for first, start, length in zip(indptr.tolist(), starts, step.lengths, strict=False):
        for token in range(length if block_size > 1 else 0):
            expected[start + token] = blocks[first + token // block_size] * 1000 + token % block_size * 3
    assert buffer.tolist() == expected
    assert result.tolist() == (expected if block_size > 1 else [block * 1000 for block in blocks])


def test_the_documented_example_gives_the_reference(device):
    page = Path(__file__).parents[2] / "docs/flashinfer.md"
    [code], names = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    exec(code, names)
    keys, values = (side[[7, 2]].flatten(0, 1)[:20] for side in names["pool"][:, -1].unbind(1))
    output, lse = reference.attention(names["q"], keys, values, 128**-0.5)
    assert_close((names["out"], names["lse"]), (output, lse / math.log(2)))
