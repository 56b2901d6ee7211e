"""Random batches on a paged cache in which everything that no row sees is NaN, and the check of their results."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
from caches import STATIC_SCALES, make_pool, poison, ragged_cache, round_rows_to_e4m3, store, view_cache
from patterns import bit_pattern, item_pattern, patchwork, some_items

from paged_prefill import Geometry, KVCache, Mask, SkipSoftmax, reference

TANH_APPROX_ERROR = 2**-11  # Relative, as NVIDIA documents it for the instruction.
ROTATION_ERROR = 2
"""In epsilons. Rounding the rotated query and key gives a standard normal score an error of deviation 0.3."""


@dataclass(frozen=True)
class Request:
    """`queries` new tokens at the end of `length` keys.

    `prefix` names the request's leading segments and gives their lengths, as in {"system": 512, "document": 256}.
    Requests whose prefixes start alike share the pages that lie wholly within those segments.
    `spans`, `open_prefix`, `matrix` and `items` count only under a mask that takes them. `matrix` is bool
    [queries, length], and `items` a prefix length and places. Left out, those two are drawn at random.
    """

    queries: int
    length: int
    prefix: dict[str, int] = field(default_factory=dict)
    causal: bool = True
    spans: tuple[tuple[int, int], ...] = ()
    open_prefix: int = 0
    matrix: torch.Tensor | None = None
    items: tuple[int, list[int]] | None = None
    shift: int = 0

    def visibility(self, mask, device="cpu"):
        """bool [queries, keys that this rank holds], before any pattern."""
        positions = torch.arange(self.length - self.queries, self.length, device=device)
        visible = reference.visibility(positions, self.length, mask, self.causal, self.spans, self.open_prefix)
        return visible[:, reference.held_keys(self.length, mask.shard, device)] if mask.shard else visible

    def on_rank(self, shard):
        """The request with its lengths counted in keys that this rank holds."""

        def held(length):
            return int(reference.held_keys(length, shard, "cpu").sum()) if shard else length

        ends = [0, *map(held, accumulate(self.prefix.values()))]
        prefix = {name: end - start for name, (start, end) in zip(self.prefix, pairwise(ends), strict=True)}
        return replace(self, length=held(self.length), prefix=prefix)


@dataclass
class Batch:
    query: torch.Tensor
    cache: KVCache
    cu_seqlens_q: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    scale: float
    paged: bool = True
    mask: Mask = field(default_factory=Mask)
    rules: dict = field(default_factory=dict)
    """The keyword arguments of plan()."""
    score_changes: dict = field(default_factory=dict)
    """The keyword arguments of run(), but for output_scale and skip_softmax."""
    output_scale: torch.Tensor | None = None
    skip_softmax: SkipSoftmax | None = None
    fp8_queries: bool = False
    score_deviation: float = 1.0
    """The largest in a row. What the rounding after RoPE costs grows with it."""

    @property
    def metadata(self):
        """The positional arguments of plan()."""
        return self.cu_seqlens_q, self.seq_lens, self.block_table

    @property
    def tanh_error(self):
        return TANH_APPROX_ERROR * self.score_changes.get("soft_cap", 0) if self.query.is_cuda else 0

    @property
    def score_error(self):
        of_rotation = ROTATION_ERROR * torch.finfo(self.query.dtype).eps * self.score_deviation
        return self.tanh_error + ("rope" in self.score_changes) * of_rotation

    def locate(self, request):
        """Indexes a request's tokens: `cache.keys[batch.locate(0)]` is [length, KV heads, head size]."""
        length, page_size = int(self.seq_lens[request]), self.cache.keys.shape[2]
        return reference.locate(self.block_table[request], length, page_size, self.paged)

    def blank_results(self):
        """An output and an LSE full of NaN, so that a row which is never written shows."""
        rows, device = self.query.shape[:2], self.query.device
        dtype = self.query.dtype if self.output_scale is None else torch.float8_e4m3fn
        return poison((*rows, self.cache.values.shape[-1]), dtype, device), poison(rows, torch.float32, device)

    def plan(self, attention):
        attention.plan(*self.metadata, **self.rules)

    def attend(self, attention, output, lse=None):
        options = {"output_scale": self.output_scale, "skip_softmax": self.skip_softmax} | self.score_changes
        attention.run(self.query, self.cache, output, self.scale, lse, **options)

    def run(self, attention, with_lse=True):
        """Plans and runs on dirty scratch. Returns the output, and the LSE or None."""
        output, lse = self.blank_results()
        lse = lse if with_lse else None
        attention.buffers.fill_(0xFF)
        self.plan(attention)
        self.attend(attention, output, lse)
        return output, lse

    def for_reference(self):
        """The positional and the keyword arguments of `reference.paged_attention`."""
        cache = self.cache
        if cache.key_scales is not None and cache.key_scales.dim() == 3:
            # With token scales, the kernels round each dequantised element to the query's dtype.
            halves = (cache.keys, cache.key_scales), (cache.values, cache.value_scales)
            cache = KVCache(*((pool.float() * scales[..., None]).to(self.query.dtype) for pool, scales in halves))
        options = {"paged": self.paged, "mask": self.mask} | self.rules | self.score_changes
        query = round_rows_to_e4m3(self.query) if self.fp8_queries else self.query
        return (query, cache, *self.metadata, self.scale), options

    def expected(self):
        arguments, options = self.for_reference()
        return reference.paged_attention(*arguments, **options)

    def check(self, output, lse=None):
        """Asserts that the results are the reference's, within rounding."""
        expected_output, expected_lse = self.expected()
        score_error = self.score_error
        if self.output_scale is None:
            assert_rows_close(output, expected_output, score_error)
        else:
            assert_fp8_rows_close(output, expected_output / self.output_scale, self.query.dtype, score_error)
        if lse is not None:
            assert_lse_close(lse, expected_lse, score_error)


def row_errors(output, expected):
    return (output.double() - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_rows_close(output, expected, score_error=0.0):
    """Each (token, head) row is within one epsilon of its dtype, relative to that row's norm.

    Rounding the weights and rounding the output cost at most half an epsilon each. One key dropped or doubled among n
    moves a row by about 1 / sqrt(n), which shows up to some thousand keys in bf16. A row of zeros must be exact.
    Scores that are each off by `score_error` move a normalised weight by at most twice that share.
    """
    _assert_small(output.double() - expected, expected, torch.finfo(output.dtype).eps + 2 * score_error)


def assert_fp8_rows_close(output, expected, dtype, score_error=0.0):
    """Beyond saturation and half a step of fp8 in each element, a row errs no more than it may in `dtype`."""
    fp8 = torch.finfo(output.dtype)
    saturated = expected.clamp(fp8.min, fp8.max)
    half_step = fp8.eps / 2 * saturated.abs().clamp(min=fp8.smallest_normal).log2().floor().exp2()
    excess = ((output.double() - saturated).abs() - half_step).clamp(min=0)
    _assert_small(excess, expected, 2 * (torch.finfo(dtype).eps + 2 * score_error))  # Crossing a tie costs double.


def _assert_small(difference, expected, tolerance):
    error, norm = difference.norm(dim=-1), expected.norm(dim=-1)
    wrong = ~(error <= tolerance * norm)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are wrong. The first (token, head) pairs are "
        f"{wrong.nonzero()[:8].tolist()}, off by {(error / norm / tolerance)[wrong][:8].tolist()} tolerances"
    )


def assert_lse_close(lse, expected, score_error=0.0):
    """The LSE never leaves float32. One key among n moves it by about 1 / n, which shows up to some ten thousand."""
    tolerance = 32 * torch.finfo(torch.float32).eps
    torch.testing.assert_close(lse.double(), expected, rtol=tolerance, atol=tolerance + score_error)


def make_block_table(requests, page_size, seed=0):
    """Shuffled page ids on the CPU. Page 0 belongs to nobody and fills the unused entries, as in vLLM."""
    width = max(1, *(-(-request.length // page_size) for request in requests))
    numbers, rows = {}, []
    for index, request in enumerate(requests):
        segments = list(request.prefix.items())
        ends = list(accumulate(request.prefix.values()))
        row = [0] * width
        for column in range(-(-request.length // page_size)):
            owners = (tuple(segments[: i + 1]) for i, end in enumerate(ends) if (column + 1) * page_size <= end)
            row[column] = numbers.setdefault((next(owners, index), column), len(numbers) + 1)
        rows.append(row)
    shuffled = 1 + torch.randperm(len(numbers), generator=torch.Generator().manual_seed(seed))
    return torch.cat([shuffled.new_zeros(1), shuffled])[torch.tensor(rows)].int()


def expire_pages(block_table, requests, mask, page_size):
    """Points each entry whose page no row of its request sees at the null page, as vLLM does behind a window."""
    for pages, request in zip(block_table, requests, strict=True) if mask.window else ():
        in_use = torch.zeros(len(pages), dtype=torch.bool)
        in_use[request.visibility(mask).any(0).nonzero() // page_size] = True
        pages[~in_use] = 0


def make_rules(requests, mask, device):
    """The keyword arguments of plan() that describe `requests`."""
    causal = [request.causal for request in requests]
    rules = {"causal": all(causal) if len(set(causal)) < 2 else torch.tensor(causal, device=device)}
    if mask.spans and (most := max(len(request.spans) for request in requests)):
        spans = [[*request.spans, *[(0, 0)] * (most - len(request.spans))] for request in requests]
        rules["spans"] = torch.tensor(spans, dtype=torch.int32, device=device)
    if mask.open_prefix:
        rules["prefix_lens"] = torch.tensor([r.open_prefix for r in requests], dtype=torch.int32, device=device)
    if mask.pattern == "bits":
        matrices = [patchwork(r.queries, r.length) if r.matrix is None else r.matrix for r in requests]
        rules["pattern"] = bit_pattern(matrices, device)
    if mask.pattern == "items":
        rules["pattern"] = item_pattern([r.items or some_items(r.length) for r in requests], device)
    if any(request.shift for request in requests):
        rules["query_shifts"] = torch.tensor([r.shift for r in requests], dtype=torch.int32, device=device)
    return rules


def as_requests(requests):
    return [request if isinstance(request, Request) else Request(*request) for request in requests]


def make_batch(
    geometry: Geometry, requests, device, layout="LBNHC", page_padding=0, padding_tokens=0, seed=0,
    *, mask=reference.NO_RULES, scales=None, static_scales=STATIC_SCALES, edit=None, coarse=False,
):  # fmt: skip
    """A batch of standard normal values in the middle layer of a pool.

    `requests` holds `Request`s or (queries, length) pairs. `page_padding` widens the page stride by that many elements,
    and `padding_tokens` adds query rows of NaN after the last request. `edit(keys, values)` may change each request's
    float32 [length, KV heads, size] before they are stored. Every shard of a batch draws the same numbers.

    With `coarse`, queries are multiples of 1/16, and stored keys of a power of two that stands for 0.4 to 0.8. In those
    units a dot product of 512 channels has a standard deviation of at most 16 * 2.5 * sqrt(512) = 905. So every partial
    sum fits the 14 bits that fp8 tensor cores keep, and they need no tolerance. One channel in six needs two terms.
    """
    requests = as_requests(requests)
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device)

    starts = [0, *accumulate(request.queries for request in requests)]
    query = normal(starts[-1] + padding_tokens, geometry.query_heads, geometry.head_size)
    query = ((16 * query).round() / 16 if coarse else query).to(geometry.dtype)
    query[starts[-1] :] = torch.nan
    held = [request.on_rank(mask.shard) for request in requests]
    if geometry.page_size is None:
        *first_rows, tokens = accumulate((request.length + 3 for request in held), initial=1)
        block_table, cache = torch.tensor(first_rows).int()[:, None], ragged_cache(geometry, tokens, device)
    else:
        block_table = make_block_table(held, geometry.page_size, seed)
        pool = make_pool(geometry, int(block_table.max()) + 2, device, layout, page_padding, scales == "token")
        cache = view_cache(pool[1], geometry, scales, static_scales)
        expire_pages(block_table, requests, mask, geometry.page_size)
    batch = Batch(
        query=query,
        cache=cache,
        cu_seqlens_q=torch.tensor(starts, dtype=torch.int32, device=device),
        seq_lens=torch.tensor([request.length for request in requests], dtype=torch.int32, device=device),
        block_table=block_table.to(device),
        scale=geometry.head_size**-0.5,
        paged=geometry.page_size is not None,
        mask=mask,
        rules=make_rules(requests, mask, device),
    )
    for request, local, table_row in zip(requests, held, batch.block_table, strict=True):
        keys, values = (normal(request.length, geometry.kv_heads, n) for n in (geometry.head_size, geometry.value_size))
        if coarse:
            steps = (cache.key_scales * (0.4 / cache.key_scales).log2().ceil().exp2())[:, None]
            keys = (keys / steps).round() * steps
        if edit:
            edit(keys, values)
        on_rank = reference.held_keys(request.length, mask.shard, device) if mask.shard else slice(None)
        seen = request.visibility(mask, device).any(0) if mask.window else slice(None)
        pages, heads, rows = reference.locate(table_row, local.length, cache.keys.shape[2], batch.paged)
        store(cache.keys, cache.key_scales, (pages[seen], heads, rows[seen]), keys[on_rank][seen])
        store(cache.values, cache.value_scales, (pages[seen], heads, rows[seen]), values[on_rank][seen])
    return batch
