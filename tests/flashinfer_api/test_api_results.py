"""Every entry point against the float64 reference."""

import math
import random
import re
from pathlib import Path

import pytest
import torch
from steps import FORMS, Step, assert_close, int32, workspace

from paged_prefill import flashinfer, reference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALL = {"batch": [2], "lengths": [7, 54, 97], "queries": [1, 5, 17], "heads": [(1, 1), (2, 1)], "head_size": [64]}
FULL = {
    "batch": [12, 17, 128],
    "lengths": [54, 97, 512, 2048],
    "queries": [17, 37, 127, 577],
    "heads": [(4, 4), (32, 4)],
    "head_size": [128, 256],
}
VARIANTS = [
    {},
    {"causal": True},
    {"window_left": 9},
    {"causal": True, "window_left": 30, "sm_scale": 0.05},
    {"causal": True, "logits_soft_cap": 2.0},
    {"causal": True, "pos_encoding_mode": "ALIBI", "logits_soft_cap": 5.0, "window_left": 40},
    {"causal": True, "window_left": 0},
]
TYPES = [(torch.float16, None), (torch.float16, E4M3), (torch.float16, None), (torch.bfloat16, None)]
TYPES += [(torch.float16, E5M2)]


def sample(device, grid, seed):
    """Sizes are drawn. The rest cycle, with periods that share no factor, so that a few seeds reach every value."""
    draw = random.Random(seed)
    batch, heads, head_size = (draw.choice(grid[name]) for name in ("batch", "heads", "head_size"))
    queries, lengths = (tuple(draw.choices(grid[name], k=batch)) for name in ("queries", "lengths"))
    page_size, layout, form = (1, 5, 16)[seed % 3], ("NHD", "HND")[seed // 4 % 2], FORMS[seed % 4]
    options = dict(VARIANTS[seed % len(VARIANTS)])
    if "pos_encoding_mode" in options:
        options["alibi_slopes"] = torch.linspace(0.5, 0.01, heads[0], device=device)
    return Step(device, queries, lengths, page_size, heads, head_size, layout, form, *TYPES[seed % 5], options)


@pytest.mark.parametrize(
    ("grid", "seed"),
    [pytest.param(SMALL, seed, id=f"small-{seed}") for seed in range(8)]
    + [pytest.param(FULL, seed, id=f"full-{seed}", marks=pytest.mark.gpu) for seed in range(14)],
)
def test_paged_ragged_and_single_calls_give_the_reference(device, grid, seed):
    step = sample(device, grid, seed)
    sinks = torch.linspace(-1, 3, step.heads[0], device=device) if seed % 3 == 2 else None
    expected = step.expected(sinks)
    assert_close(step.run(step.paged(), sinks=sinks), expected)
    assert_close(step.run(step.ragged(), sinks=sinks), expected)
    assert_close(step.singly(sinks=sinks), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window_left": 30}])
def test_flashinfer_itself_agrees(device, page_size, options):
    theirs = pytest.importorskip("flashinfer")
    step = Step(device, (17, 37, 127, 577), (54, 97, 512, 2048), page_size, (32, 4), 128, options=options)
    step.cache.nan_to_num_()
    wrapper = theirs.BatchPrefillWithPagedKVCacheWrapper(workspace(device, 128 << 20).zero_(), backend="fa2")
    assert_close(step.run(step.paged()), step.run(step.paged(wrapper)))


def test_rows_that_see_no_key_give_zeros(device):
    step = Step(device, (5, 0, 2), (3, 4, 0), options={"causal": True})
    for wrapper in step.paged(), step.ragged():
        assert_close(step.run(wrapper), step.expected())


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
    assert_close(step.run(step.paged(**arrays, seq_lens=int32(step.lengths))), step.expected())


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
    assert_close((out, lse.T / math.log(2)), step.expected())


def test_float_scales_apply_to_a_16_bit_cache(device):
    step, scales = Step(device), {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 0.25}
    assert_close(step.run(step.paged(), **scales), step.expected(**scales))


def test_tensors_scale_an_fp8_cache_by_head(device):
    step = Step(device, heads=(2, 2), kv_dtype=E4M3)
    q_scale, k_scale, v_scale = (torch.tensor(values, device=device) for values in (0.5, [1.5, 0.7], [0.3, 0.9]))
    expected = step.expected(q_scale=q_scale, k_scale=k_scale[:, None], v_scale=v_scale[:, None])
    assert_close(step.run(step.paged(), q_scale=q_scale, k_scale=k_scale, v_scale=v_scale), expected)


def test_an_fp8_cache_may_have_scales_for_each_token(device):
    step = Step(device, (4,), (20,), kv_dtype=E4M3)
    scales = 2.0 ** -(torch.arange(40, device=device).view(2, 20, 1) % 3)
    result = step.run(step.ragged(use_token_head_sf=True), kv_cache_sf=scales.unbind(), k_scale=None, v_scale=None)
    assert_close(result, step.expected(k_scale=scales[0, ..., None], v_scale=scales[1, ..., None]))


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
    assert_close(flashinfer.merge_state(v_a.to(dtype), s_a, v_b.to(dtype), s_b), state(visible))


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
