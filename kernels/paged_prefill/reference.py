"""Attention in plain float64 PyTorch: the specification of the kernels, and the oracle of their tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paged_prefill.mask import NO_RULES, Mask, Shard

if TYPE_CHECKING:
    from paged_prefill import BitPattern, ItemPattern, KVCache, Rope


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


def bit_visibility(bits: Tensor, rows: int, length: int) -> Tensor:
    """bool [rows, length], from a row-major matrix whose flags fill each byte from its lowest bit."""
    flag = torch.arange(rows * length, device=bits.device)
    return (bits[flag // 8].long() >> flag % 8 & 1).bool().view(rows, length)


def item_visibility(positions: Tensor, length: int, prefix_len: int, places: Tensor) -> Tensor:
    """bool [rows, length]: beyond the prefix, a row with place t sees no key that lies t or more behind it."""
    visible = torch.ones(len(positions), length, dtype=torch.bool)
    listed = dict(enumerate(places.tolist(), prefix_len))
    for row, position in zip(visible, positions.tolist(), strict=True):
        if position >= prefix_len:
            row[prefix_len : max(position - listed.get(position, 0) + 1, 0)] = False
    return visible.to(positions.device)


def rotate(vectors: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Llama's rotary embedding of [tokens, heads, size]: channel d of each half is one complex number."""
    pairs = torch.complex(*vectors.double().chunk(2, -1))
    exponents = torch.arange(pairs.shape[-1], dtype=torch.float64, device=pairs.device) / pairs.shape[-1]
    turned = pairs * torch.exp(1j * positions.double()[:, None, None] / rope.scale / rope.theta**exponents)
    return torch.cat([turned.real, turned.imag], -1)


def logits(
    query: Tensor,
    keys: Tensor,
    scale: float,
    positions: Tensor | None = None,
    *,
    visible: Tensor | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_sqrt: bool = False,
    rope: Rope | None = None,
) -> Tensor:
    """The float64 [query heads, rows, length] scores of one request, with -inf for a key that a row does not see.

    Args:
        query: [rows, query heads, head size]. Consecutive query heads share a KV head.
        keys: [length, KV heads, head size]. Those that no row sees may be NaN.
        scale: multiplies every dot product.
        positions: [rows], each row's position among the keys. By default the rows are the request's last.
        visible: bool [rows, length]. By default the causal mask.
        soft_cap: turns a score x into `soft_cap * tanh(x / soft_cap)`.
        alibi_slopes: [query heads]. Each score then loses the slope times the key's distance behind the row.
        alibi_sqrt: it loses the slope times the root of that distance instead, and nothing for a key ahead.
        rope: rotates queries and keys to their positions first.
    """
    length, kv_heads, _ = keys.shape
    key_positions = torch.arange(length, device=keys.device)
    if positions is None:
        positions = torch.arange(length - len(query), length)
    positions = positions.to(keys.device)
    visible = visibility(positions, length) if visible is None else visible.to(keys.device)
    if rope is not None:
        query, keys = rotate(query, positions, rope), rotate(keys, key_positions, rope)

    grouped = query.double().unflatten(1, (kv_heads, -1))
    scores = scale * torch.einsum("qhgd,khd->hgqk", grouped, keys.double()).flatten(0, 1)
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    if alibi_slopes is not None:
        distance = (positions[:, None] - key_positions).double()
        scores -= alibi_slopes.double()[:, None, None] * (distance.clamp(min=0).sqrt() if alibi_sqrt else distance)
    return scores.where(visible, -torch.inf)


def weigh(scores: Tensor, values: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The softmax of `logits`, applied to values [length, KV heads, value size]. Those that no row sees may be NaN.

    `sinks` is [query heads]: the score of one more key that every row sees and whose value is zero.

    Returns:
        The output [rows, query heads, value size] and the natural-log sum of exponentials [rows, query heads], in
        float64. A row that sees nothing gets zeros and -inf.
    """
    length, kv_heads, _ = values.shape
    visible = scores != -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)

    # Not exp(scores - lse): beside a huge score, even float64 rounds the logarithm of a tie away.
    weights = scores.softmax(-1)[..., :length].where(visible, 0.0).unflatten(0, (kv_heads, -1))
    seen_values = values.double().where(visible.flatten(0, 1).any(0)[:, None, None], 0.0)
    return torch.einsum("hgqk,khd->qhgd", weights, seen_values).flatten(1, 2), scores.logsumexp(-1).T


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    positions: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of one request. `logits` and `weigh` describe the arguments."""
    return weigh(logits(query, keys, scale, positions, **options), values, sinks)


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


def _pattern_visibility(pattern: Any, mask: Mask, request: int, positions: Tensor, length: int) -> Tensor:
    if mask.pattern == "bits":
        return bit_visibility(pattern.bits[int(pattern.starts[request]) :], len(positions), length)
    return item_visibility(positions, length, int(pattern.prefix_lens[request]), pattern.places[request])


def paged_logits(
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
    pattern: BitPattern | ItemPattern | None = None,
    query_shifts: Tensor | None = None,
    **score_changes: Any,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each request of a batch: its query tokens, its `logits` and its values."""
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
        if pattern is not None:
            visible &= _pattern_visibility(pattern, mask, index, positions, length)
        if query_shifts is not None:
            positions += query_shifts[index]
        keys = gather(cache.keys, pages, visible.shape[1], cache.key_scales, paged)
        values = gather(cache.values, pages, visible.shape[1], cache.value_scales, paged)
        tokens = slice(start, end)
        yield tokens, logits(query[tokens], keys, scale, positions, visible=visible, **score_changes), values


def paged_attention(
    query: Tensor, cache: KVCache, *arguments: Any, sinks: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`attention` for each request of `paged_logits`. Rows past the last request see nothing, not even a sink."""
    output = query.new_zeros((*query.shape[:2], cache.values.shape[-1]), dtype=torch.float64)
    lse = output.new_full(query.shape[:2], -torch.inf)
    for tokens, scores, values in paged_logits(query, cache, *arguments, **options):
        output[tokens], lse[tokens] = weigh(scores, values, sinks)
    return output, lse
