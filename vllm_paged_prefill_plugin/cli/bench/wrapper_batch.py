"""A batch as FlashInfer's users hold it, with the masks and the data that its variants need."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from paged_prefill import KVCache, Rope, reference

from .batch import Batch, Layer
from .cases import Layout, WrapperCase

KEY_TILE = 128
# How far a heavy key's score lies above a light one's. Skipping needs the logarithm of the length, plus the noise.
HEAVY_MARGIN = 24


class WrapperBatch(Batch):
    """Each layer's cache is one tensor [pages, 2, page size, KV heads, head size]."""

    case: WrapperCase

    def __init__(
        self, case: WrapperCase, page_size: int, device: torch.device | str = "cuda", layers: int | None = None
    ) -> None:
        self._coin_flips: Tensor | None = None
        if case.custom_mask == "random":
            shape, generator = (max(case.query_lens), max(case.kv_lens)), torch.Generator(device).manual_seed(1)
            self._coin_flips = torch.randint(2, shape, generator=generator, dtype=torch.bool, device=device)
        super().__init__(case, page_size, Layout.LBNHC, device, layers, torch.float16)
        if case.heavy_tiles is not None and case.heavy_tiles < 1:
            self._concentrate_weights(case.heavy_tiles)

    def visibility(self, request: int, positions: Tensor) -> Tensor:
        case, length = self.case, int(self.kv_lens[request])
        if self._coin_flips is not None:
            return self._coin_flips[positions - length, :length]
        visible = super().visibility(request, positions)
        query, key = positions[:, None], torch.arange(length, device=self.device)
        if case.custom_mask == "documents":
            visible &= query // case.piece == key // case.piece
        if prefix := case.item_prefix:
            same_item = (query - prefix) // case.piece == (key - prefix) // case.piece
            visible &= (key < prefix) | (same_item & ((key - prefix) % case.piece > 0))
        return visible

    def custom_mask(self) -> Tensor:
        """Every request's boolean matrix, flattened and joined."""
        return torch.cat([self.visibility(request, rows).flatten() for request, rows in enumerate(self._positions())])

    def sequences(self, pool: Tensor) -> Iterator[Tensor]:
        """Each request's [length, KV heads, size] keys or values."""
        for pages, length in zip(self.block_table, self.case.kv_lens, strict=True):
            yield reference.gather(pool, pages, length)

    def repaged(self, page_size: int) -> "WrapperBatch":
        """The same queries, keys, values and outputs, with pages of another size."""
        twin = WrapperBatch(replace(self.case, page_size=page_size), page_size, self.device, len(self.layers))
        for own, copy in zip(self.layers, twin.layers, strict=True):
            for source, target in zip(own.cache[:2], copy.cache[:2], strict=True):
                for pages, tokens in zip(twin.block_table, self.sequences(source), strict=True):
                    target[reference.locate(pages, len(tokens), page_size)] = tokens
        twin.layers = [
            Layer(own.query, copy.cache, own.output) for own, copy in zip(self.layers, twin.layers, strict=True)
        ]
        return twin

    def _positions(self) -> Iterator[Tensor]:
        for new, length in zip(self.case.query_lens, self.case.kv_lens, strict=True):
            yield torch.arange(length - new, length, device=self.device)

    def _views(self, packed: Tensor) -> KVCache:
        pool = packed.transpose(1, 2).view(self.dtype).view(-1, 2, self.page_size, self.kv_heads, self.head_size)
        return KVCache(*pool.transpose(2, 3).unbind(1))

    def _attend(self, request: int, positions: Tensor, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.case.rope:
            query = reference.rotate(query, positions, Rope())
            keys = reference.rotate(keys, torch.arange(len(keys), device=self.device), Rope())
        return super()._attend(request, positions, query, keys, values)

    def _concentrate_weights(self, share: float) -> None:
        """Leave weight only in each row's own key tile, and in a random `share` of the tiles of each KV head.

        The leading channels become flags. All queries and the heavy tiles' keys raise the first. The other keys, and
        the queries, raise one that stands for their own tile.
        """
        flags, level = 1 + self.head_size // 2, (HEAVY_MARGIN / self.scale) ** 0.5

        def tile_flag(positions: Tensor) -> Tensor:
            return 1 + positions // KEY_TILE % (flags - 1)

        query_flags = one_hot(tile_flag(torch.cat(list(self._positions()))), flags)
        query_flags[:, 0] = 1
        for layer in self.layers:
            layer.query[..., :flags] = level * query_flags[:, None]

        random = np.random.default_rng(0)
        for pages, length in zip(self.block_table, self.case.kv_lens, strict=True):
            tiles, keys = -(-length // KEY_TILE), torch.arange(length, device=self.device)
            ranks = self.to_device(random.random((tiles, self.kv_heads)).argsort(axis=0))
            heavy = (ranks < round(share * tiles))[keys // KEY_TILE]
            key_flags = (level * one_hot(tile_flag(keys)[:, None].where(~heavy, 0), flags)).to(self.dtype)
            for layer in self.layers:
                layer.cache.keys[..., :flags][reference.locate(pages, length, self.page_size)] = key_flags
