"""Attention in plain float64 PyTorch: the specification of the kernels, and the oracle of their tests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paged_prefill.mask import Mask, Shard

if TYPE_CHECKING:
    from paged_prefill import KVCache

NO_RULES = Mask()


def held_keys(length: int, shard: Shard | None, device: torch.device) -> Tensor:
    """bool [length]: the keys that this rank's cache holds."""
    key = torch.arange(length, device=device)
    return key >= 0 if shard is None else key // shard.interleave % shard.ranks == shard.rank


def visibility(
    positions: Tensor,
    length: int,
    mask: Mask = NO_RULES,
    causal: bool = True,
    spans: Iterable[Sequence[int]] = (),
    prefix_len: int = 0,
) -> Tensor:
    """bool [rows, length]: the keys that the rows at `positions` see. Keys on other ranks are not seen."""
    query, key = positions[:, None], torch.arange(length, device=positions.device)
    window = mask.window or torch.inf
    recent = query - key < window
    not_too_old = recent | (key < prefix_len) if mask.open_prefix else recent
    not_too_new = key <= query if causal else key - query < (window if mask.window_ahead else torch.inf)
    visible = not_too_old & not_too_new
    for first, last in spans if mask.spans else ():
        if first < last:
            together = (first <= query) & (query <= last) & (first <= key) & (key <= last)
            visible |= together & recent if mask.window_limits_spans else together
    return visible & held_keys(length, mask.shard, positions.device)


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    positions: Tensor | None = None,
    *,
    visible: Tensor | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_sqrt: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of one request.

    Args:
        query: [rows, query heads, head size]. Consecutive query heads share a KV head.
        keys, values: [length, KV heads, head size or value size]. Those that no row sees may be NaN.
        scale: multiplies every dot product.
        positions: [rows], each row's position among the keys. By default the rows are the request's last.
        visible: bool [rows, length]. By default the causal mask.
        soft_cap: turns a score x into `soft_cap * tanh(x / soft_cap)`.
        alibi_slopes: [query heads]. Each score then loses the slope times the key's distance behind the row.
        alibi_sqrt: it loses the slope times the root of that distance instead, and nothing for a key ahead.
        sinks: [query heads], the score of one more key that every row sees and whose value is zero.

    Returns:
        The output [rows, query heads, value size] and the natural-log sum of exponentials [rows, query heads], in
        float64. A row that sees nothing gets zeros and -inf.
    """
    length, kv_heads, _ = keys.shape
    if positions is None:
        positions = torch.arange(length - len(query), length)
    positions = positions.to(keys.device)
    visible = visibility(positions, length) if visible is None else visible.to(keys.device)

    grouped = query.double().unflatten(1, (kv_heads, -1))
    scores = scale * torch.einsum("qhgd,khd->hgqk", grouped, keys.double()).flatten(0, 1)
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    if alibi_slopes is not None:
        distance = (positions[:, None] - torch.arange(length, device=keys.device)).double()
        scores -= alibi_slopes.double()[:, None, None] * (distance.clamp(min=0).sqrt() if alibi_sqrt else distance)
    scores = scores.where(visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], dim=-1)

    # Not exp(scores - lse): beside a huge score, even float64 rounds the logarithm of a tie away.
    weights = scores.softmax(-1)[..., :length].where(visible, 0.0).unflatten(0, (kv_heads, -1))
    seen_values = values.double().where(visible.any(0)[:, None, None], 0.0)
    return torch.einsum("hgqk,khd->qhgd", weights, seen_values).flatten(1, 2), scores.logsumexp(-1).T


def locate(pages: Tensor, length: int, page_size: int, paged: bool = True) -> tuple[Tensor, slice, Tensor]:
    """Indexes a request's tokens in a pool, given its row of the block table: pages, or if not `paged` a first slot."""
    key = torch.arange(length, device=pages.device)
    slots = pages[key // page_size].long() * page_size + key % page_size if paged else pages[0] + key
    return slots // page_size, slice(None), slots % page_size


def gather(pool: Tensor, pages: Tensor, length: int, scales: Tensor | None = None, paged: bool = True) -> Tensor:
    """A request's [length, KV heads, size] keys or values. With `scales` they are dequantised, to float64."""
    tokens = locate(pages, length, pool.shape[2], paged)
    if scales is None:
        return pool[tokens]
    return pool[tokens].double() * (scales[tokens] if scales.dim() == 3 else scales.flatten()).double()[..., None]


def paged_attention(
    query: Tensor,
    cache: KVCache,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    *,
    paged: bool = True,
    mask: Mask = NO_RULES,
    causal: bool | Tensor = True,
    spans: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    **score_changes: Any,
) -> tuple[Tensor, Tensor]:
    """`attention` for every request of a batch. Rows past the last request see nothing, not even a sink."""
    output = query.new_zeros((*query.shape[:2], cache.values.shape[-1]), dtype=torch.float64)
    lse = output.new_full(query.shape[:2], -torch.inf)
    requests = zip(pairwise(cu_seqlens_q.tolist()), seq_lens.tolist(), block_table, strict=True)
    for index, ((start, end), length, pages) in enumerate(requests):
        positions = torch.arange(length - (end - start), length, device=query.device)
        visible = visibility(
            positions,
            length,
            mask,
            causal if isinstance(causal, bool) else bool(causal[index]),
            () if spans is None else spans[index].tolist(),
            0 if prefix_lens is None else int(prefix_lens[index]),
        )[:, held_keys(length, mask.shard, query.device)]
        keys = gather(cache.keys, pages, visible.shape[1], cache.key_scales, paged)
        values = gather(cache.values, pages, visible.shape[1], cache.value_scales, paged)
        output[start:end], lse[start:end] = attention(
            query[start:end], keys, values, scale, positions, visible=visible, **score_changes
        )
    return output, lse
