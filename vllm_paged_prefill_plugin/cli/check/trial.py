"""Runs one kind of layer on random data: against the float64 reference, and on a GPU beside the stock kernel."""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

from paged_prefill import Tuning
from paged_prefill.tiling import choose_tiling

from ..bench.batch import Batch
from ..bench.cases import Case, Layout
from ..bench.contenders import CONTENDERS, ours, why_unavailable
from ..bench.launch import Launch
from ..bench.measure import MAX_TURNS, Entry
from ..bench.sparse_batch import SparseBatch
from ..bench.sparse_contenders import SPARSE_CONTENDERS
from ..bench.sparse_contenders import ours as ours_sparse
from .kinds import Subject
from .report import Measurement

SPARSE_PEERS = ["m3-decode", "m3-tiled", "m3-token"]
LAYERS = 4


def kernel_of(subject: Subject, device: torch.device) -> str:
    if subject.recipe is None:
        return "block-sparse"
    return choose_tiling(subject.recipe.geometry, device, subject.recipe.kernel, Tuning()).kernel


def steps_for(subject: Subject, device: torch.device) -> list[Case]:
    """Typical steps within the layer's context, or for the interpreter one small step."""
    case = subject.case
    context = 2 * case.chunk if case.chunk else subject.context
    steps: dict[str, dict[str, Any]]
    if device.type == "cpu":
        length = min(context, (case.window or case.chunk or 0) + 150)  # So that the mask hides some keys.
        requests = [(1, 9, 9), (1, 70, 70)] if case.kind == "encoder" else [(1, min(9, length), length), (1, 1, 1)]
        return [replace(case, name="small mixed step", requests=requests)]

    long, short = min(context, 8192), min(context, 4096)
    steps = {f"prefill of {long}": {"requests": [(1, long, long)]}}
    if case.kind == "encoder":
        brief = min(context, 128)
        steps[f"64 texts of {brief}"] = {"requests": [(64, brief, brief)]}
    else:
        new, decodes = min(256, short), {"requests": [(64, 1, short)]}
        steps[f"8 extends by {new} to {short}"] = {"requests": [(8, new, short)]}
        steps[f"64 decodes at {short}"] = decodes
        if case.kind == "causal" and not case.top_k and (prefix := short * 7 // 8):
            steps[f"the same, {prefix} shared"] = decodes | {"shared": [(0, 64, prefix)]}
    return [replace(case, name=name, **step) for name, step in steps.items()]


def measure(subject: Subject, step: Case, layout: Layout, device: torch.device, baseline: str | None) -> Measurement:
    layers = 1 if device.type == "cpu" else LAYERS
    arguments = step, subject.page_size or 1, layout, device, layers, subject.dtype
    if recipe := subject.recipe:
        batch = Batch(*arguments)
        [launch] = ours(batch, recipe.kernel, recipe.share_prefixes, fp8_queries=recipe.fp8_queries)
    else:
        batch = SparseBatch(*arguments)
        [launch] = ours_sparse(batch, subject.sparse_kernel)
    limit = launch.error_limit(batch)
    if device.type == "cpu":
        batch.poison_outputs()
        launch.layers[0]()
        return Measurement(step.name, batch.error(), limit)

    own = Entry(batch, launch)
    peer, launches = _first_that_serves(_peers(subject, baseline), batch)
    rivals = [Entry(batch, launch) for launch in launches]
    for _ in range(MAX_TURNS):
        for entry in own, *rivals:
            entry.sample()
    result = Measurement(step.name, own.error, limit, own.layers.gpu_us())
    if best := min(rivals, key=lambda entry: entry.layers.gpu_us(), default=None):
        result.stock, result.stock_us, result.stock_error = peer, best.layers.gpu_us(), best.error
    return result


def _peers(subject: Subject, baseline: str | None) -> list[str]:
    """The user's choice, or else the kernel that vLLM would run by default and then its Triton kernel."""
    case, size = subject.case, subject.case.heads[2]
    if case.top_k:
        return SPARSE_PEERS
    if baseline:
        return [baseline]
    if subject.default_backend == "FLASH_ATTN":
        needs = bool(case.alibi), size, case.value_size or size, case.sinks, bool(case.soft_cap), bool(case.cache)
        if version := get_flash_attn_version(*needs):
            return [f"fa{version}", "triton"]
    return ["flashinfer", "triton"] if subject.default_backend == "FLASHINFER" else ["triton"]


def _first_that_serves(peers: list[str], batch: Batch) -> tuple[str | None, list[Launch]]:
    for peer in peers:
        if not why_unavailable(peer) and (launches := (CONTENDERS | SPARSE_CONTENDERS)[peer](batch)):
            return peer, launches
    return None, []
