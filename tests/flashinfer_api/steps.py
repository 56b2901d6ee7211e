"""A step in FlashInfer's terms, with NaN in all unused memory, and what the reference makes of it."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from batches import ROTATION_ERROR, TANH_APPROX_ERROR, assert_lse_close, assert_rows_close
from patterns import pack, patchwork, some_items

from paged_prefill import Rope, flashinfer, reference

FORMS = ("tensor", "pair", "layer", "strided")
K_SCALE, V_SCALE = 0.75, 0.5
OFFSETS = ("q_position_offsets", "k_position_offsets")
Paged, Ragged = flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithRaggedKVCacheWrapper


def int32(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def indptr(counts, device):
    return int32(accumulate(counts, initial=0), device)


def workspace(device, size=0):
    return torch.full((size,), 255, dtype=torch.uint8, device=device)


def assert_close(result, expected, score_error=0.0):
    """An output and its LSE in base 2 are the reference's, within rounding."""
    assert_rows_close(result[0], expected[0], score_error)
    assert_lse_close(result[1].double() * math.log(2), expected[1] * math.log(2), score_error)


def assert_agree(result, other):
    """Element by element, to the tolerance of FlashInfer's own tests in float16."""
    for ours, theirs in zip(result, other, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=1e-3, atol=1e-3)


def capture(function):
    """Records `function` in a CUDA graph. Returns its result, and what replays it."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return result, graph.replay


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
    pattern: str | None = None
    """One of "custom_mask", "packed_custom_mask" and "items", which is then drawn at random."""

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
        sizes = list(zip(self.queries, self.lengths, strict=True))
        self.matrices = [patchwork(*size, seed) for seed, size in enumerate(sizes)] if self.pattern else []
        self.items = [some_items(length, seed) for seed, length in enumerate(self.lengths)]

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

    def sides(self, cache=None):
        cache = self.cache if cache is None else cache
        return cache if isinstance(cache, tuple) else cache.unbind(1)

    def fill(self, cache):
        counts = self.arrays["paged_kv_indptr"].diff().tolist()
        for side, tokens in zip(self.sides(cache), (self.k, self.v), strict=True):
            pool = (side.transpose(1, 2) if self.layout == "NHD" else side).view(torch.uint8)
            for pages, rows in zip(self.pages.split(counts), tokens.split(self.lengths), strict=True):
                pool[reference.locate(pages, len(rows), self.page_size)] = rows.view(torch.uint8)

    def laid_out(self, *sides):
        return [side if self.layout == "NHD" else side.transpose(0, 1).contiguous() for side in sides]

    def pattern_arguments(self, requests=slice(None)):
        matrices, items = self.matrices[requests], self.items[requests]
        if self.pattern == "custom_mask":
            return {"custom_mask": torch.cat([matrix.flatten() for matrix in matrices]).to(self.device)}
        if self.pattern == "packed_custom_mask":
            return {"packed_custom_mask": torch.cat([pack(matrix) for matrix in matrices]).to(self.device)}
        if self.pattern is None:
            return {}
        width = max(len(places) for _, places in items)
        table = [place for _, places in items for place in [*places, *[0] * (width - len(places))]]
        arguments = {
            "prefix_len_ptr": int32(prefix_len for prefix_len, _ in items).to(torch.uint32).to(self.device),
            "token_pos_in_items_ptr": int32(table).to(torch.uint16).to(self.device),
        }
        longest = int32(max(places, default=0) for _, places in items).to(torch.uint16).to(self.device)
        batched = {"token_pos_in_items_len": width, "max_item_len_ptr": longest}
        return arguments | batched if requests == slice(None) else arguments

    def graph_wrapper(self, paged=True, **keywords):
        """One in graph mode, whose buffers fit this step and are `self.buffers`."""
        arrays = self.arrays if paged else {"qo_indptr": self.qo_indptr, "kv_indptr": self.kv_indptr}
        self.buffers = {f"{name}_buf": torch.full_like(array, -1) for name, array in arrays.items()}
        if paged:
            self.buffers["paged_kv_indices_buf"] = int32([-1] * self.pool_pages, self.device)
        if self.pattern in ("custom_mask", "packed_custom_mask"):
            self.buffers["custom_mask_buf"] = workspace(self.device, sum(len(pack(each)) for each in self.matrices))
            self.buffers["mask_indptr_buf"] = torch.full_like(self.qo_indptr, -1)
        return (Paged if paged else Ragged)(workspace(self.device), self.layout, True, **self.buffers, **keywords)

    def _layer(self):
        sizes = {"num_qo_heads": self.heads[0], "num_kv_heads": self.heads[1], "head_dim_qk": self.head_size}
        return (
            sizes | {"q_data_type": self.dtype, "kv_data_type": self.kv_dtype} | self.options | self.pattern_arguments()
        )

    def paged(self, wrapper=None, **changes):
        """A wrapper that has planned this step."""
        wrapper = wrapper or Paged(workspace(self.device), self.layout)
        wrapper.plan(**self.arrays | {"page_size": self.page_size} | self._layer() | changes)
        return wrapper

    def ragged(self, wrapper=None, **changes):
        wrapper = wrapper or Ragged(workspace(self.device), self.layout)
        wrapper.plan(**{"qo_indptr": self.qo_indptr, "kv_indptr": self.kv_indptr} | self._layer() | changes)
        return wrapper

    def run(self, wrapper, **arguments):
        cache = self.laid_out(self.k, self.v) if "Ragged" in type(wrapper).__name__ else [self.cache]
        return wrapper.run_return_lse(self.q, *cache, **self.scales | arguments)

    def requests(self):
        return zip(self.q.split(self.queries), self.k.split(self.lengths), self.v.split(self.lengths), strict=True)

    def single_arguments(self, index):
        ours = slice(index, index + 1)
        options = {name: value[ours] if name in OFFSETS else value for name, value in self.options.items()}
        return options | self.scales | self.pattern_arguments(ours) | {"kv_layout": self.layout}

    def singly(self, **arguments):
        def attend(index, q, k, v):
            options = self.single_arguments(index) | arguments
            return flashinfer.single_prefill_with_kv_cache_return_lse(q, *self.laid_out(k, v), **options)

        return _joined(attend(index, *request) for index, request in enumerate(self.requests()))

    @property
    def rope(self):
        if self.options.get("pos_encoding_mode") != "ROPE_LLAMA":
            return None
        return Rope(self.options.get("rope_theta", 1e4), self.options.get("rope_scale", 1.0))

    def _visible(self, index):
        queries, length = self.queries[index], self.lengths[index]
        position, key = torch.arange(length - queries, length)[:, None], torch.arange(length)
        visible = key >= position - self.options.get("window_left", math.inf)
        if self.pattern == "items":
            prefix_len, places = self.items[index]
            place = torch.tensor([0] * prefix_len + places + [0])[position.clamp(min=0)]
            return visible & (key <= position) & ((key < prefix_len) | (key > position - place))
        if self.pattern:
            return visible & self.matrices[index]
        return visible & (key <= position) if self.options.get("causal") else visible

    def expected(self, sinks=None, slopes=None, **scales):
        scales, option = self.scales | scales, self.options.get

        def attend(index, q, k, v):
            q_offset, k_offset = (int(self.options[name][index]) if name in self.options else 0 for name in OFFSETS)
            positions = torch.arange(len(k) - len(q), len(k), device=self.device) + q_offset
            q, k = q.double() * scales.get("q_scale", 1), k.double() * scales.get("k_scale", 1)
            if self.rope:
                q = reference.rotate(q, positions, self.rope)
                k = reference.rotate(k, torch.arange(len(k), device=self.device) + k_offset, self.rope)
            output, lse = reference.attention(
                q,
                k,
                v.double() * scales.get("v_scale", 1),
                option("sm_scale", self.head_size**-0.5),
                positions - k_offset,
                visible=self._visible(index),
                soft_cap=option("logits_soft_cap"),
                alibi_slopes=option("alibi_slopes", slopes),
                sinks=sinks,
            )
            return output, lse / math.log(2)

        return _joined(attend(index, *request) for index, request in enumerate(self.requests()))

    @property
    def score_error(self):
        of_tanh = TANH_APPROX_ERROR * self.options.get("logits_soft_cap", 0) * self.q.is_cuda
        return of_tanh + bool(self.rope) * ROTATION_ERROR * torch.finfo(self.dtype).eps

    def check(self, result, **arguments):
        """Rows that pad `q` in graph mode are left out."""
        assert_close([part[: len(self.q)] for part in result], self.expected(**arguments), self.score_error)


def _joined(results):
    return tuple(map(torch.cat, zip(*results, strict=True)))
