"""Starts the engines, side by side as far as memory allows, and collects their answers."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig
from vllm.utils.system_utils import get_mp_context

from vllm_paged_prefill_plugin import BACKEND_NAME
from vllm_paged_prefill_plugin.settings import SECTION

from ..remote import Remote
from .lineup import PASSES, TRANSFORMERS, Entrant
from .transformers_runner import TransformersRunner
from .vllm_runner import VllmRunner
from .workload import BATCH_TOKENS, Answers, Workload

GPU_STEPS = {"max_num_seqs": 128}
CPU_STEPS = {"max_num_seqs": 8, "max_num_batched_tokens": 512}  # The interpreter's time grows with these limits.
SPARE_PAGES = 1.25
"""Room in the cache for pages that requests fill only in part."""


@dataclass(frozen=True)
class Evaluation:
    """What all engines have in common. `arguments` are the user's, for vLLM."""

    model: ModelConfig
    arguments: dict[str, Any]
    workload: Workload
    on_gpu: bool
    logs: Path
    announce: Callable[[str], object]

    def run(self, entrants: Sequence[Entrant], jobs: int | None) -> Iterator[tuple[str, Answers]]:
        """Without `jobs`, the first engine runs alone, and its memory shows how many of the others fit at once."""
        done = 0
        while batch := entrants[done : done + (jobs or 1)]:
            numbers = f"{done + 1} to {done + len(batch)}" if len(batch) > 1 else done + 1
            with ExitStack() as stack:
                group = [(entrant, stack.enter_context(closing(self._start(entrant)))) for entrant in batch]
                yield from self._work(group, f"[{numbers} of {len(entrants)}]")
                if jobs is None and self.on_gpu:
                    [(_, first)] = group
                    jobs = max(1, min(first.call("copies_that_fit"), len(os.sched_getaffinity(0))))
            done += len(batch)

    def _work(self, group: Sequence[tuple[Entrant, Remote]], place: str) -> Iterator[tuple[str, Answers]]:
        self.announce(f"{place} starting {'; '.join(entrant.name for entrant, _ in group)}")
        for step in "start", *PASSES:
            began = time.perf_counter()
            working = [engine for entrant, engine in group if step in ("start", *entrant.passes)]
            for engine in working:
                engine.ask(step)
            for engine in working:
                engine.reply()
            if working:
                self.announce(f"{place} {step}: {time.perf_counter() - began:.1f} s")
        for entrant, engine in group:  # In turn, so that each has the GPU to itself.
            if self.on_gpu and entrant.passes == PASSES:
                engine.call("speed")
            yield entrant.name, engine.call("answers")

    def _start(self, entrant: Entrant) -> Remote:
        make: Callable[[], object]
        if entrant.backend == TRANSFORMERS:
            make = partial(TransformersRunner, self._transformers_arguments() | entrant.arguments, self.workload)
        else:
            make = partial(VllmRunner, self._vllm_arguments(entrant), entrant.environment, self.workload)
        log = self.logs / f"{re.sub(r'[^a-z0-9_.]+', '-', entrant.name.lower())}.log"
        return Remote(entrant.name, make, log, get_mp_context())  # A fork need not import vLLM again.

    def _transformers_arguments(self) -> dict[str, Any]:
        model = self.model
        loading = {"revision": model.revision, "trust_remote_code": model.trust_remote_code, "dtype": model.dtype}
        return {"pretrained_model_name_or_path": model.model, **loading, **self.arguments.get("hf_overrides", {})}

    def _vllm_arguments(self, entrant: Entrant) -> dict[str, Any]:
        model = self.model
        layers, heads = model.get_total_num_hidden_layers(), model.get_total_num_kv_heads()
        token_bytes = (
            layers * max(1, heads // self.arguments.get("tensor_parallel_size", 1)) * model.get_head_size() * 4
        )
        defaults: dict[str, Any] = {
            "kv_cache_memory_bytes": int(SPARE_PAGES * max(model.max_model_len, BATCH_TOKENS) * token_bytes),
            "gpu_memory_utilization": 0.01,  # With the cache's size given, this is only the share that must be free.
            **(GPU_STEPS if self.on_gpu else CPU_STEPS),
            "use_tqdm_on_load": False,
        }
        arguments = defaults | self.arguments | entrant.arguments
        if entrant.backend == BACKEND_NAME:
            sections = arguments.get("additional_config", {})
            arguments["additional_config"] = sections | {SECTION: sections.get(SECTION, {}) | entrant.settings}
        return arguments | {"attention_backend": entrant.backend, "enable_trace_replay": True}
