"""Bad arguments raise an error that names them, before anything is written."""

import pytest
import torch
from selections import make_selection

from paged_prefill import block_sparse_attention

MISTAKES = [
    ("q", lambda q: q[0], "q must have shape"),
    ("q", lambda q: q.float(), "q must be bfloat16 or float16"),
    ("q", lambda q: q[:, :7], "q's 7 heads .* num_kv_heads"),
    ("q", lambda q: q.repeat(1, 1, 2)[..., ::2], "q must be contiguous"),
    ("q", lambda q: q.repeat(1, 1, 2)[..., 1:65], "q must have rows aligned"),
    ("kv_cache", lambda cache: cache[:, :, :64], r"kv_cache must have shape \[n, 2, 128, 128\]"),
    ("kv_cache", lambda cache: cache[..., :64], "kv_cache must have shape"),
    ("kv_cache", lambda cache: cache[0], "kv_cache must have shape"),
    ("kv_cache", lambda cache: cache.view(torch.uint8), "kv_cache must be one of"),
    ("kv_cache", lambda cache: cache.half(), "kv_cache must be one of"),
    ("kv_cache", lambda cache: cache.bfloat16(), "kv_cache in torch.bfloat16 takes no k_scale"),
    ("kv_cache", lambda cache: cache[:1].expand(2**23 + 1, -1, -1, -1), "kv_cache must have at most"),
    ("topk_idx", lambda picks: picks.long(), "topk_idx must be torch.int32"),
    ("topk_idx", lambda picks: picks.transpose(0, 1), "topk_idx must have shape"),
    ("topk_idx", lambda picks: picks[:, :2], "topk_idx must have shape"),
    ("topk_idx", lambda picks: picks[..., :0], "topk_idx must have shape"),
    ("topk_idx", lambda picks: picks.to("meta"), "topk_idx must be torch.int32 on"),
    ("block_table", lambda table: table.long(), "block_table must be a 2-D torch.int32"),
    ("block_table", lambda table: table[:1], "2 requests, but block_table only 1"),
    ("cu_seqlens_q", lambda starts: starts.long(), "cu_seqlens_q must be a 1-D torch.int32"),
    ("cu_seqlens_q", lambda starts: starts[:0], "cu_seqlens_q must have one entry more"),
    ("seq_lens", lambda lengths: lengths[:1], "2 requests, but seq_lens only 1"),
    ("prefix_lens", lambda lengths: lengths.repeat(2)[::2], "prefix_lens must be contiguous"),
    ("max_query_len", lambda _: -1, "max_query_len must not be negative"),
    ("num_kv_heads", lambda _: 0, "num_kv_heads"),
    ("sm_scale", lambda _: 0.0, "sm_scale must be positive"),
    ("sm_scale", lambda _: float("nan"), "sm_scale must be positive"),
    ("output", lambda output: output[:2], "q has 3 tokens, but output 2"),
    ("output", lambda output: output[:, :4], "output must have shape"),
    ("output", lambda output: output.half(), "output must be torch.bfloat16"),
    ("k_scale", lambda _: None, "k_scale and v_scale must be given together"),
    ("k_scale", lambda scales: scales.double(), "k_scale must be float32"),
    ("k_scale", lambda scales: scales[:, :-1], r"but k_scale is \[2, 639\]"),
    ("v_scale", lambda scales: scales[0, :1], r"but v_scale is \[1\]"),
    ("kernel", lambda _: "fast", "kernel must be one of"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), MISTAKES, ids=[mistake[2] for mistake in MISTAKES])
def test_the_error_names_the_argument(device, name, spoil, message):
    selection = make_selection(device, [(2, 200), (1, 5)], cache_dtype=torch.float8_e5m2, scales="token")
    output = selection.blank_output()
    arguments = vars(selection) | {"output": output}
    with pytest.raises(ValueError, match=message):
        block_sparse_attention(**arguments | {name: spoil(arguments.get(name))})
    assert output.isnan().all()


def test_other_head_sizes_are_refused(device):
    with pytest.raises(ValueError, match="q must have a head size in"):
        make_selection(device, [(1, 5)], head_size=96).run()


def test_the_hopper_path_is_not_silently_replaced(device):
    selection = make_selection(device, [(1, 5)], topk=65)
    with pytest.raises(ValueError, match="kernel 'hopper' needs"):
        block_sparse_attention(**vars(selection), output=selection.blank_output(), kernel="hopper")
