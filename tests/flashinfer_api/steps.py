"""A step in FlashInfer's terms, with NaN in all unused memory, and what the reference makes of it."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from paged_prefill import flashinfer, reference

FORMS = ("tensor", "pair", "layer", "strided")
K_SCALE, V_SCALE = 0.75, 0.5


def int32(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def indptr(counts, device):
    return int32(accumulate(counts, initial=0), device)


def workspace(device, size=0):
    return torch.full((size,), 255, dtype=torch.uint8, device=device)


def assert_close(result, expected):
    """An output and its LSE. bfloat16 has three bits fewer than float16."""
    tolerance = 8e-3 if result[0].dtype == torch.bfloat16 else 1e-3
    torch.testing.assert_close(result[0].double(), expected[0].double(), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(result[1].double(), expected[1].double(), rtol=1e-3, atol=1e-3)


@dataclass
class Step:
    device: torch.device
    queries: tuple = (4, 3)
    lengths: tuple = (20, 7)
    page_size: int = 16
    heads: tuple = (2, 1)
    head_size: int = 64
    layout: str = "NHD"
    form: str = "tensor"
    dtype: torch.dtype = torch.float16
    kv_dtype: torch.dtype | None = None
    options: dict = field(default_factory=dict)
    """For plan()."""
    pool_pages: int = 0

    def __post_init__(self):
        self.kv_dtype = self.kv_dtype or self.dtype
        self.scales = {"k_scale": K_SCALE, "v_scale": V_SCALE} if self.kv_dtype.itemsize == 1 else {}
        generator = torch.Generator(self.device).manual_seed(sum(self.lengths))

        def random(rows, heads, dtype):
            return torch.randn(rows, heads, self.head_size, generator=generator, device=self.device).to(dtype)

        self.q = random(sum(self.queries), self.heads[0], self.dtype)
        self.k, self.v = (random(sum(self.lengths), self.heads[1], self.kv_dtype) for _ in range(2))
        counts = [-(-length // self.page_size) for length in self.lengths]
        self.pool_pages = self.pool_pages or sum(counts) + 2
        self.pages = torch.randperm(self.pool_pages, generator=generator, device=self.device)[: sum(counts)]
        self.qo_indptr, self.kv_indptr = indptr(self.queries, self.device), indptr(self.lengths, self.device)
        self.arrays = {
            "qo_indptr": self.qo_indptr,
            "paged_kv_indptr": indptr(counts, self.device),
            "paged_kv_indices": self.pages.int(),
            "paged_kv_last_page_len": int32([(n - 1) % self.page_size + 1 for n in self.lengths], self.device),
        }
        self.cache = self._blank_cache()
        self.fill(self.cache)

    def _blank_cache(self):
        pages, size = self.pool_pages, self.head_size
        page = (self.page_size, self.heads[1]) if self.layout == "NHD" else (self.heads[1], self.page_size)

        def blank(*shape):
            return torch.full(shape, math.nan, device=self.device).to(self.kv_dtype)

        if self.form == "pair":
            return blank(pages, *page, size), blank(*page, pages, size + 16).permute(2, 0, 1, 3)[..., 16:]
        if self.form == "layer":
            return blank(pages, 3, 2, *page, size)[:, 1]
        if self.form == "strided":
            return blank(pages + 1, 3, page[0] + 1, page[1] + 1, size + 16)[1:, ::2, 1:, 1:, :size]
        return blank(pages, 2, *page, size)

    def fill(self, cache):
        counts = self.arrays["paged_kv_indptr"].diff().tolist()
        for side, tokens in zip(cache if self.form == "pair" else cache.unbind(1), (self.k, self.v), strict=True):
            pool = (side.transpose(1, 2) if self.layout == "NHD" else side).view(torch.uint8)
            for pages, rows in zip(self.pages.split(counts), tokens.split(self.lengths), strict=True):
                pool[reference.locate(pages, len(rows), self.page_size)] = rows.view(torch.uint8)

    def laid_out(self, *sides):
        return [side if self.layout == "NHD" else side.transpose(0, 1).contiguous() for side in sides]

    def _layer(self):
        sizes = {"num_qo_heads": self.heads[0], "num_kv_heads": self.heads[1], "head_dim_qk": self.head_size}
        return sizes | {"q_data_type": self.dtype, "kv_data_type": self.kv_dtype} | self.options

    def paged(self, wrapper=None, **changes):
        """A wrapper that has planned this step."""
        wrapper = wrapper or flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(self.device), self.layout)
        wrapper.plan(**self.arrays | {"page_size": self.page_size} | self._layer() | changes)
        return wrapper

    def ragged(self, wrapper=None, **changes):
        wrapper = wrapper or flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(self.device), self.layout)
        wrapper.plan(**{"qo_indptr": self.qo_indptr, "kv_indptr": self.kv_indptr} | self._layer() | changes)
        return wrapper

    def run(self, wrapper, **arguments):
        cache = self.laid_out(self.k, self.v) if "Ragged" in type(wrapper).__name__ else [self.cache]
        return wrapper.run_return_lse(self.q, *cache, **self.scales | arguments)

    def requests(self):
        return zip(self.q.split(self.queries), self.k.split(self.lengths), self.v.split(self.lengths), strict=True)

    def singly(self, **arguments):
        arguments |= self.options | self.scales | {"kv_layout": self.layout}
        single = flashinfer.single_prefill_with_kv_cache_return_lse
        return _joined(single(q, *self.laid_out(k, v), **arguments) for q, k, v in self.requests())

    def expected(self, sinks=None, slopes=None, **scales):
        scales, option = self.scales | scales, self.options.get

        def attend(q, k, v):
            behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            nearest, farthest = 0 if option("causal") else -math.inf, option("window_left", math.inf)
            output, lse = reference.attention(
                q.double() * scales.get("q_scale", 1),
                k.double() * scales.get("k_scale", 1),
                v.double() * scales.get("v_scale", 1),
                option("sm_scale", self.head_size**-0.5),
                visible=(nearest <= behind) & (behind <= farthest),
                soft_cap=option("logits_soft_cap"),
                alibi_slopes=option("alibi_slopes", slopes),
                sinks=sinks,
            )
            return output, lse / math.log(2)

        return _joined(attend(*request) for request in self.requests())


def _joined(results):
    return tuple(map(torch.cat, zip(*results, strict=True)))
