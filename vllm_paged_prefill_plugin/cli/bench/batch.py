"""A step made real: cache and queries for several layers, and what a right answer looks like."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paged_prefill import KVCache, reference

from .cases import Case, Layout
from .step import Step

# A graph should run for long enough to dwarf its own launch.
GRAPH_US = 500
MAX_LAYERS = 32
SAMPLES = 4
# Unit normal data divided by a scale in this range fits every 8-bit type.
SCALE_RANGE = (1 / 24, 1 / 12)
OUTPUT_SCALE = 1 / 80


@dataclass(frozen=True)
class Layer:
    query: Tensor
    cache: KVCache
    output: Tensor

    @property
    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Two [pages, page size, KV heads, size] views, the order that the peers take."""
        return self.cache.keys.transpose(1, 2), self.cache.values.transpose(1, 2)

    @property
    def ragged(self) -> tuple[Tensor, Tensor]:
        """An encoder's keys and values, [tokens, KV heads, size], which follow the null page."""
        return self.cache.keys[1:, :, 0], self.cache.values[1:, :, 0]


class Batch(Step):
    """Random data in the shapes of `case`. `layers` defaults to enough for steady timing."""

    MIN_LAYERS = 4

    def __init__(
        self,
        case: Case,
        page_size: int = 64,
        layout: Layout = Layout.BLNHC,
        device: torch.device | str = "cuda",
        layers: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__(case, page_size, device, dtype)
        self.layout = Layout.LBNHC if case.kind == "encoder" else layout
        self.scale = case.spread * self.head_size**-0.5
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._answers: dict[bool, tuple[Tensor, Tensor]] = {}

        heads = torch.arange(1, self.query_heads + 1, device=self.device)
        self.alibi_slopes = 2 ** (-8 * heads / self.query_heads) if case.alibi else None
        # Near the log-sum-exp of a row, so that leaving the sinks out is a plain error.
        typical_lse = math.log(max(1, self.visible_pairs / self.tokens))
        self.sinks = self.random(self.query_heads) + typical_lse if case.sinks else None
        self.output_scale = torch.full((1,), OUTPUT_SCALE, device=self.device) if case.fp8_output else None

        if layers is None:  # A power of two, since interleaving a multiple of 5 layers slows every kernel on an H100.
            layers = min(max(2 ** round(math.log2(GRAPH_US / self.floor_us())), self.MIN_LAYERS), MAX_LAYERS)
        cell_bytes = KVCache.cell_bytes(self.head_size, self.value_size, self.cache_dtype, case.scales == "token")
        self.layers = [self._layer(packed) for packed in self.empty_pool(layers, cell_bytes)]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self.dtype, device=self.device)

    def empty_pool(self, layers: int, cell_bytes: int) -> Tensor:
        """Bytes [layers, pages, KV heads, page size, cell], strided as the layout says."""
        sizes = {"L": layers, "B": int(self.pages.max()) + 1, "H": self.kv_heads, "N": self.page_size, "C": cell_bytes}
        pool = torch.empty([sizes[axis] for axis in self.layout], dtype=torch.uint8, device=self.device)
        return pool.permute(*map(self.layout.index, "LBHNC"))

    def page_lists(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pages as FlashInfer takes them: where each request's begin, all of them, and each last one's length."""
        counts = -(-self.kv_lens // self.page_size)
        return (
            self.to_device(np.concatenate([[0], counts.cumsum()])),
            self.to_device(self.pages[np.arange(self.pages.shape[1]) < counts[:, None]]),
            self.to_device((self.kv_lens - 1) % self.page_size + 1),
        )

    def poison_outputs(self) -> None:
        for layer in self.layers:
            layer.output.fill_(torch.nan)

    def error(self, context_only: bool = False) -> float:
        """The outputs' worst relative error on a sampled token of the last layer; inf if any value is not finite.

        The reference reads the cache as stored, so the cache's own rounding is no part of the error. With
        `context_only` it leaves out the keys of the new tokens.
        """
        if not torch.stack([layer.output.to(self.dtype).isfinite().all() for layer in self.layers]).all():
            return math.inf
        if context_only not in self._answers:
            self._answers[context_only] = self._answer(context_only)
        rows, expected = self._answers[context_only]
        output = self.layers[-1].output.to(self.dtype)[rows].double() * (OUTPUT_SCALE if self.case.fp8_output else 1)
        relative = (output - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
        return float(relative.nan_to_num(nan=0, posinf=math.inf).max())  # 0 / 0: a row that rightly saw no key

    def _answer(self, context_only: bool) -> tuple[Tensor, Tensor]:
        layer, rows, outputs = self.layers[-1], [], []
        extremes = self.query_lens.argmax(), self.kv_lens.argmax(), self.causal.argmin()
        for request in {*_spread(self.requests), *map(int, extremes)}:
            new, length = int(self.query_lens[request]), int(self.kv_lens[request])
            picks = torch.tensor(_spread(new), device=self.device)
            positions = length - new + picks
            pages, count = self.block_table[request], self.held(length - new if context_only else length)
            rows.append(int(self.starts[request]) + picks)
            keys = reference.gather(layer.cache.keys, pages, count, layer.cache.key_scales)
            values = reference.gather(layer.cache.values, pages, count, layer.cache.value_scales)
            outputs.append(self._attend(request, positions, layer.query[rows[-1]], keys, values))
        return torch.cat(rows), torch.cat(outputs)

    def _attend(self, request: int, positions: Tensor, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The right output for the request's rows at `positions`."""
        output, _ = reference.attention(
            query,
            keys,
            values,
            self.scale,
            positions,
            visible=self.visibility(request, positions)[:, : len(keys)],
            soft_cap=self.case.soft_cap,
            alibi_slopes=self.alibi_slopes,
            alibi_sqrt=self.case.alibi == "sqrt",
            sinks=self.sinks,
        )
        return output

    def _views(self, packed: Tensor) -> KVCache:
        if self.case.kind == "encoder":  # All keys of a token, then all values, as a fused projection leaves them.
            sizes = [self.kv_heads * self.head_size, self.kv_heads * self.value_size]
            keys, values = packed.view(self.dtype).flatten(1).split(sizes, dim=1)
            return KVCache(*(part.unflatten(1, (self.kv_heads, 1, -1)) for part in (keys, values)))
        return KVCache.from_packed(packed, self.geometry, token_scales=self.case.scales == "token")

    def _layer(self, packed: Tensor) -> Layer:
        cache = self._views(packed)
        if self.case.cache and self.case.scales != "token":
            count = self.kv_heads if self.case.scales == "head" else 1
            key_scales, value_scales = (torch.empty(count, device=self.device) for _ in range(2))
            cache = cache._replace(key_scales=key_scales, value_scales=value_scales)
        self._fill(cache.keys, cache.key_scales)
        self._fill(cache.values, cache.value_scales)
        output = torch.empty(
            self.tokens, self.query_heads, self.value_size, dtype=self.output_dtype, device=self.device
        )
        return Layer(self.random(self.tokens, self.query_heads, self.head_size), cache, output)

    def _fill(self, pool: Tensor, scales: Tensor | None) -> None:
        if scales is None:
            pool.normal_(generator=self._generator)
        else:
            scales.uniform_(*SCALE_RANGE, generator=self._generator)
            per_row = scales[:, None, None] if scales.dim() == 1 else scales[..., None]
            pool.copy_(self.random(*pool.shape).div_(per_row).clamp_(-127, 127))


def _spread(count: int) -> list[int]:
    """A few evenly spaced indices below `count`, the first and last among them."""
    return np.unique(np.linspace(0, count - 1, SAMPLES).round().astype(int)).tolist()
