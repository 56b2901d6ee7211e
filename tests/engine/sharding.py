"""Looks inside the ranks of a CPU engine with decode context parallelism. Reach it through the `on_cpu` fixture."""

from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import torch
from engines import start
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.ops import dcp

from paged_prefill import PagedAttention
from vllm_paged_prefill_plugin.cpu.worker import InterpreterWorker

TOKENS = 48


def peak_bytes(function, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)


class WatchedWorker(InterpreterWorker):
    """Runs no attention and no combine kernel: it notes what they are given."""

    def compile_or_warm_up_model(self):
        self.alignments = set()

        def pack(partial, lse, send_buffer, *args, **kwargs):
            self.alignments.add(tuple(stride % 16 == 0 for stride in send_buffer.stride()))

        patch.object(dcp, "_dcp_a2a_pack_send", pack).start()
        patch.object(dcp, "_dcp_a2a_unpack_combine", lambda *args, **kwargs: None).start()
        patch.object(dcp, "correct_attn_out", lambda partial, lses, *args, **kwargs: (partial, lses[0])).start()
        patch.object(PagedAttention, "run", lambda *args, **kwargs: None).start()
        return super().compile_or_warm_up_model()

    def observe(self):
        layer = next(iter(get_layers_from_vllm_config(self.vllm_config, Attention).values()))
        [[group]] = self.model_runner.attn_groups
        step = SimpleNamespace(attention_by_layer=group.get_metadata_builder()._attention_by_layer, skip_softmax=None)
        queries, outputs = torch.zeros(2, TOKENS, layer.num_heads, layer.head_size, dtype=layer.dtype)

        def forward(metadata, tokens=TOKENS):
            layer.impl.forward(layer, queries[:tokens], None, None, layer.kv_cache, metadata, outputs[:tokens])

        warmed = set(self.alignments)
        for tokens in range(1, TOKENS):
            forward(step, tokens)
        return {
            "unwarmed": len(self.alignments - warmed),
            "alignments": len(self.alignments),
            "profiled": peak_bytes(forward, None),
            "used": peak_bytes(forward, step),
        }


def observe(model, **options):
    options |= {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    return start(model, worker_cls=f"{__name__}.WatchedWorker", **options).collective_rpc("observe")
