"""The public function, and its choice of a path."""

import torch
from torch import Tensor

from paged_prefill.checks import check_kernel
from paged_prefill.sparse.call import Call, Shape, describe_call
from paged_prefill.sparse.hopper.rounds import attend_by_block, most_round_bytes, obstacle
from paged_prefill.sparse.portable import attend_by_token, most_split_bytes

LONG_QUERY = 32
MANY_PICKS = 8192


def _inverts(call: Call, max_query_len: int, kernel: str) -> bool:
    shape = call.shape
    check_kernel(kernel)
    if max_query_len < 0:
        raise ValueError(f"max_query_len must not be negative, but is {max_query_len}")
    lacking = obstacle(shape, call.pages)
    if kernel == "hopper" and lacking:
        raise ValueError(f"kernel 'hopper' needs {lacking}; 'portable' does not")
    pays = max_query_len >= LONG_QUERY and call.tokens * shape.kv_heads * shape.topk >= MANY_PICKS
    return kernel == "hopper" or (kernel == "auto" and pays and not lacking)


def scratch_bytes(tokens: int, heads: int, kv_heads: int, head_size: int, top_k: int, device: torch.device) -> int:
    """A bound on what a call with up to `tokens` tokens allocates, whatever its cache. It is below 512 MiB."""
    shape = Shape(heads // kv_heads, kv_heads, head_size, top_k, torch.bfloat16, torch.bfloat16, 0, "none", device)
    return max(most_split_bytes(shape), 0 if obstacle(shape, 1) else most_round_bytes(tokens, shape))


def block_sparse_attention(
    q: Tensor,
    kv_cache: Tensor,
    topk_idx: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_query_len: int,
    num_kv_heads: int,
    sm_scale: float,
    output: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    *,
    kernel: str = "auto",
) -> None:
    """Causal attention of each token over the blocks of 128 keys that were picked for it and its KV head.

    It takes the arguments of vLLM's `minimax_m3_sparse_attn`, never synchronises, and can be captured in a CUDA graph.

    Args:
        q: [tokens, heads, head size] in bfloat16 or float16. The head size is 64 or 128.
        kv_cache: [pages, KV heads, 128, 2 * head size] with any outer strides, in q's dtype or fp8. Keys come first.
        topk_idx: int32 [KV heads, tokens, k] with any strides: blocks, counted from the start of the request. A token
            at position p uses the first `p // 128 + 1` entries at most. Repeats count once. Negative entries, and
            blocks after the token or past the sequence, are ignored.
        block_table: int32 [requests, blocks], the page of each block.
        cu_seqlens_q: int32 [requests + 1], where each request's tokens start.
        seq_lens: int32 [requests], each request's keys.
        prefix_lens: int32 [requests], the position of each request's first token.
        max_query_len: the most tokens in a request. It only chooses the path: any value gives a right result.
        num_kv_heads: consecutive heads of q share a KV head.
        sm_scale: multiplies every dot product.
        output: like q. A token that sees no key, or lies past the last request, gets zeros.
        k_scale, v_scale: positive float32 factors of an fp8 cache: both scalars, or both [KV heads, pages * 128].
        kernel: "hopper" inverts the picks and "portable" takes a token at a time. "auto" chooses from the shapes.
    """
    call = describe_call(
        q, kv_cache, topk_idx, block_table, cu_seqlens_q, seq_lens, prefix_lens, num_kv_heads, sm_scale, output,
        k_scale, v_scale,
    )  # fmt: skip
    attend = attend_by_block if _inverts(call, max_query_len, kernel) else attend_by_token
    if call.tokens > 0:
        attend(call)
