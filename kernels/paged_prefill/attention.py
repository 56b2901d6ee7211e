"""Plan once a step, run once a layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from paged_prefill.arguments import Checks
from paged_prefill.cache import KVCache
from paged_prefill.checks import check_fp8, check_indices, check_vector
from paged_prefill.core.layer import Layer
from paged_prefill.core.merge import merge, merge_programs
from paged_prefill.geometry import LARGEST_HEAD, Geometry, Limits
from paged_prefill.launch import Launcher, variant_of
from paged_prefill.mask import NO_RULES, BitPattern, ItemPattern, Mask
from paged_prefill.plan.planner import Planner
from paged_prefill.plan.tables import Capacity, lay_out, plan_bytes, scratch_bytes
from paged_prefill.portable import kernel as portable
from paged_prefill.scoring import Rope, SkipSoftmax, turns_of
from paged_prefill.tiling import Tuning, choose_tiling

NO_OVERRIDES = Tuning()


class Launchers(NamedTuple):
    cache_arguments: Callable[[KVCache], Sequence[object]]
    attend: Launcher
    merge: Launcher


class PagedAttention:
    """Attention over a paged KV cache, for any number of layers of one geometry and mask.

    Every buffer is allocated here, at a fixed address. A CUDA graph that captured `run` therefore replays
    correctly after any later `plan` whose tokens fit the captured tensors. Use an instance from one stream at a time.

    With `batch_invariant`, a row's bits depend only on its query and the keys that it sees. Keys are then never split
    or shared. `fp8_queries` rounds queries to fp8 for a cache in fp8, which is faster and loses accuracy.
    `scratch` is a uint8 tensor of `scratch_bytes` for partial results. They live only within `run`, so the
    instances on one stream may all use the same.
    """

    def __init__(
        self,
        geometry: Geometry,
        limits: Limits,
        device: torch.device | str,
        kernel: str = "auto",
        share_prefixes: bool = True,
        tuning: Tuning = NO_OVERRIDES,
        *,
        mask: Mask = NO_RULES,
        batch_invariant: bool = False,
        fp8_queries: bool = False,
        scratch: torch.Tensor | None = None,
    ) -> None:
        self.geometry, self.limits, self.mask = geometry, limits, mask
        tiling = choose_tiling(geometry, torch.device(device), kernel, tuning, mask, batch_invariant, fp8_queries)
        self.tiling = tiling
        self.kernel = tiling.kernel
        capacity = Capacity.of(tiling, limits, share_prefixes)
        lent = 0 if scratch is None else scratch_bytes(tiling, limits, capacity)
        self.buffers = torch.empty(plan_bytes(tiling, limits, capacity) - lent, dtype=torch.uint8, device=device)
        self.device = self.buffers.device
        if scratch is not None:
            check_indices("scratch", scratch, 1, torch.uint8, self.device)
            if len(scratch) < lent or scratch.data_ptr() % 16:
                raise ValueError(f"scratch must hold {lent} bytes and be aligned to 16; it holds {len(scratch)}")
        self.reads = torch.zeros(2, dtype=torch.int64, device=device)
        """A running tally: KV tokens that the planned requests held, and how many of them sharing spared reading."""
        self.tables = lay_out(self.buffers, tiling, limits, capacity, scratch)
        self._planner = Planner(self.tables, tiling, limits, capacity, self.reads, mask)
        self._checks = Checks(geometry, limits, mask, self.device)
        self._planned = False
        self._pattern: BitPattern | ItemPattern | None = None
        self._launchers: dict[tuple, Launchers] = {}

    @staticmethod
    def bytes_needed(
        geometry: Geometry, limits: Limits, device: torch.device | str, kernel: str = "auto",
        share_prefixes: bool = True, *, mask: Mask = NO_RULES, batch_invariant: bool = False,
    ) -> int:  # fmt: skip
        """The size of `buffers`, scratch included, without allocating them."""
        tiling = choose_tiling(geometry, torch.device(device), kernel, NO_OVERRIDES, mask, batch_invariant)
        return plan_bytes(tiling, limits, Capacity.of(tiling, limits, share_prefixes))

    @staticmethod
    def scratch_bytes(
        geometry: Geometry, limits: Limits, device: torch.device | str, kernel: str = "auto",
        share_prefixes: bool = True, *, batch_invariant: bool = False,
    ) -> int:  # fmt: skip
        tiling = choose_tiling(geometry, torch.device(device), kernel, NO_OVERRIDES, NO_RULES, batch_invariant)
        return scratch_bytes(tiling, limits, Capacity.of(tiling, limits, share_prefixes))

    def plan(
        self,
        cu_seqlens_q: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        causal: bool | torch.Tensor = True,
        spans: torch.Tensor | None = None,
        prefix_lens: torch.Tensor | None = None,
        *,
        pattern: BitPattern | ItemPattern | None = None,
        query_shifts: torch.Tensor | None = None,
    ) -> None:
        """Plan a step from int32 device tensors, without reading them on the host.

        Request i owns query tokens `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`. They are the last of its `seq_lens[i]`
        keys, which lie in the pages `block_table[i]`, or without pages from row `block_table[i, 0]` on. A length past
        the table's width or the limits is cut to fit. `cu_seqlens_q` must start at 0 and never decrease, and the pages
        must exist: to check would take a sync.

        `causal` may be a bool tensor with a flag for each request. `spans` is `[requests, any number, 2]`: the first
        and last position of each, or padding where the first is not below the last. `Mask` says what it,
        `prefix_lens` and `pattern` mean. A request's entry in `query_shifts` is added to the positions of its queries
        for RoPE and ALiBi, but not for the mask.
        """
        requests = self._checks.batch(cu_seqlens_q, seq_lens, block_table)
        self._checks.rules(requests, causal, spans, prefix_lens)
        self._checks.pattern(requests, pattern)
        if query_shifts is not None:
            check_vector("query_shifts", query_shifts, requests, (torch.int32,), self.device)
        self._planner(cu_seqlens_q, seq_lens, block_table, causal, spans, prefix_lens, pattern, query_shifts)
        self._planned, self._pattern = True, pattern  # The plan holds its address.

    def run(
        self,
        query: torch.Tensor,
        cache: KVCache,
        output: torch.Tensor,
        scale: float,
        lse: torch.Tensor | None = None,
        *,
        soft_cap: float | None = None,
        alibi_slopes: torch.Tensor | None = None,
        alibi_sqrt: bool = False,
        sinks: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
        rope: Rope | None = None,
        skip_softmax: SkipSoftmax | None = None,
    ) -> None:
        """Fill `output` for one layer. It and `query` are `[tokens, query heads, head size]`, with any outer strides.

        Rows past the last request, and rows that see no key, become zero. `lse`, if given, is a contiguous float32
        `[tokens, query heads]` that receives each row's log-sum-exp in natural log.

        A logit x becomes `soft_cap * tanh(x / soft_cap)`, and then loses its head's ALiBi slope times the key's
        distance behind the query, or times the square root of that. A head's sink is one more logit, whose value is
        zero. With `output_scale`, the output is divided by it and saturated to float8_e4m3fn. `Rope` and
        `SkipSoftmax` describe the last two options.
        """
        if alibi_sqrt and alibi_slopes is None:
            raise ValueError("alibi_sqrt needs alibi_slopes")
        if not self._planned:
            raise ValueError("call plan() before run()")
        self._checks.tensors(query, cache, output, lse, output_scale)
        self._checks.scoring(scale, soft_cap, alibi_slopes, sinks)
        slopes, root_slopes = (None, alibi_slopes) if alibi_sqrt else (alibi_slopes, None)
        cap = None if soft_cap is None else float(soft_cap)
        turns = rope and turns_of(rope, self.geometry.head_size, self.device)
        skipping = (float(skip_softmax.factor), skip_softmax.tally) if skip_softmax else (None, None)
        if skipping[1] is not None:
            check_vector("skip_softmax.tally", skipping[1], 2, (torch.int64,), self.device)
        scales = cache.scale_arguments()
        layer = Layer(float(scale), cap, slopes, root_slopes, sinks, *scales, output_scale, lse, turns, *skipping)
        variant = variant_of(layer)
        launch = self._launchers.get(variant) or self._launchers.setdefault(variant, self._make_launchers(layer))
        tokens = query.shape[0]
        results = output, tokens, *output.stride()[:2], layer
        launch.attend(self.tiling.workers, *launch.cache_arguments(cache), query, *query.stride()[:2], *results)
        launch.merge(merge_programs(tokens, self.tiling), *results)

    def _make_launchers(self, layer: Layer) -> Launchers:
        if self.tiling.fp8_queries and layer.token_scales is not None:
            raise ValueError("fp8_queries needs scales for the whole cache or for each head, not for each token")
        if layer.output_scale is not None:
            check_fp8(torch.float8_e4m3fn)
        if layer.rope_turns is not None and (self.tiling.fp8_queries or self.mask.shard):
            raise ValueError("rope cannot be combined with fp8_queries or mask.shard")
        if layer.skip_factor and (self.tiling.batch_invariant or self.geometry.head_size == LARGEST_HEAD):
            raise ValueError(f"skip_softmax cannot be combined with batch_invariant or a head_size of {LARGEST_HEAD}")
        plan, tiling = self.tables, replace(self.tiling, forced_splits=0)  # Only the planner reads that.
        merge_arguments = merge, plan.counts, plan.merges, plan.work.partials, plan.work.queues, tiling
        if self.kernel == "portable":
            attend = Launcher(portable.portable_attention, plan.work, tiling, **portable.LAUNCH_OPTIONS)
            return Launchers(KVCache.pointer_arguments, attend, Launcher(*merge_arguments))
        from paged_prefill.hopper.kernel import prepare  # Gluon cannot be imported under the interpreter.

        attention = prepare(plan.work, tiling, self.geometry, layer)
        return Launchers(*attention, Launcher(*merge_arguments, launch_pdl=True))
