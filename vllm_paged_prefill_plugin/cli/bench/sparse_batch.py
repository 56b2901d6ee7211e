"""A batch in which each token and KV head attends only to the blocks that it picked."""

import math

import numpy as np
import torch
from torch import Tensor

from paged_prefill import reference

from .batch import Batch
from .cases import SPARSE_BLOCK

# Correlated picks follow scores that turn into new ones over this many tokens, plus this much noise of a token's own.
# Among 512 blocks, 16 neighbours that pick 16 each then pick about 60 in all, where independent ones pick about 200.
DRIFT_TOKENS, OWN_NOISE = 128, 0.5


class SparseBatch(Batch):
    """A page that no token picked is the null page."""

    MIN_LAYERS = 1  # One call of the slowest peer can take 45 ms.

    picks: Tensor
    """int32 [KV heads, tokens, k], with tokens outermost in memory as in vLLM. The best come first, and then -1."""

    def _survey(self, width: int) -> tuple[int, np.ndarray]:
        generator = torch.Generator(self.device).manual_seed(1)
        picks, pairs = [], 0
        self._picked_keys = torch.zeros(self.requests, self.kv_heads, width, dtype=torch.int64, device=self.device)
        for request, (new, length) in enumerate(zip(self.case.query_lens, self.case.kv_lens, strict=True)):
            positions = torch.arange(length - new, length, device=self.device)
            blocks = self._pick(positions, -(-length // SPARSE_BLOCK), generator)
            keys = (positions[:, None, None] + 1 - blocks * SPARSE_BLOCK).clamp(max=SPARSE_BLOCK) * (blocks >= 0)
            pairs += int(keys[:, 0].sum())  # Every head sees as many.
            places, counts = (part.transpose(0, 1).flatten(1) for part in (blocks.clamp(min=0), keys))
            self._picked_keys[request].scatter_reduce_(1, places, counts, "amax")
            picks.append(blocks)
        self.picks = torch.cat(picks).int().transpose(0, 1)
        return pairs, np.arange(SPARSE_BLOCK) < self._picked_keys.amax(dim=1).cpu().numpy()[..., None]

    def _count_distinct(self, seen: np.ndarray) -> float:
        return int(self._picked_keys.sum()) / self.kv_heads

    def _pick(self, positions: Tensor, blocks: int, generator: torch.Generator) -> Tensor:
        """[tokens, KV heads, k]: each token's own block, and the earlier ones with the highest random scores."""
        top_k = self.case.top_k
        assert top_k
        blocks = max(blocks, top_k)

        def noise(rows: int) -> Tensor:
            return torch.randn(rows, self.kv_heads, blocks, generator=generator, device=self.device)

        scores = noise(len(positions))
        if self.case.picks == "correlated":
            stages = positions // DRIFT_TOKENS - positions[0] // DRIFT_TOKENS
            anchors = noise(int(stages[-1]) + 2)
            angles = (positions % DRIFT_TOKENS * (math.pi / 2 / DRIFT_TOKENS))[:, None, None]
            scores = OWN_NOISE * scores + angles.cos() * anchors[stages] + angles.sin() * anchors[stages + 1]
        ahead = torch.arange(blocks, device=self.device) - positions[:, None, None] // SPARSE_BLOCK
        best, picks = scores.masked_fill_(ahead == 0, math.inf).masked_fill_(ahead > 0, -math.inf).topk(top_k)
        return picks.where(best > -math.inf, -1)

    def _attend(self, request: int, positions: Tensor, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        rows = int(self.starts[request + 1]) + positions - len(keys)
        causal, key_blocks = (
            self.visibility(request, positions),
            torch.arange(len(keys), device=self.device) // SPARSE_BLOCK,
        )
        outputs = []
        for head, group in enumerate(query.chunk(self.kv_heads, dim=1)):
            picked = (self.picks[head, rows, :, None] == key_blocks).any(dim=1)
            own = slice(head, head + 1)
            output, _ = reference.attention(group, keys[:, own], values[:, own], self.scale, visible=causal & picked)
            outputs.append(output)
        return torch.cat(outputs, dim=1)
