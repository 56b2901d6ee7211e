"""Looks inside the CPU engine. Reach it through the `on_cpu` fixture."""

import gc
import os
from types import SimpleNamespace
from unittest.mock import patch

import interpreting
import torch
from engines import SMALL_ENGINE, start
from models import HEAD_SIZE, KV_HEADS, QUERY_HEADS
from torch.multiprocessing.reductions import StorageWeakRef
from vllm import EngineArgs, SamplingParams
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers import attention as layer_types
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.platforms import CpuArchEnum, current_platform
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.worker.utils import clear_layer_kv_caches

from vllm_paged_prefill_plugin.backend import PagedPrefillBackend as Backend
from vllm_paged_prefill_plugin.cpu.worker import InterpreterWorker
from vllm_paged_prefill_plugin.memory import memory_of

interpreting.speed_up()

# The hybrid model's convolution needs a GPU or a compiled operator, except on the path that vLLM keeps for ARM.
as_on_arm = patch.object(type(current_platform), "get_cpu_architecture", lambda _: CpuArchEnum.ARM)
ShortConv.forward_cuda = as_on_arm(ShortConv.forward_native)


def worker_of(llm):
    return llm.collective_rpc(lambda worker: worker)[0]


def builders_of(llm):
    return [group.get_metadata_builder() for groups in worker_of(llm).model_runner.attn_groups for group in groups]


def layers_of(llm):
    return list(get_layers_from_vllm_config(worker_of(llm).vllm_config, layer_types.Attention).values())


def complete(llm, prompts, new_tokens):
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def generate(model, batches, new_tokens, layout=None, **options):
    """Runs the batches one after another, on a cache that starts out full of NaN."""
    if layout:
        os.environ["VLLM_KV_CACHE_LAYOUT"] = layout
    llm = start(model, **options)
    with torch.inference_mode():
        for layer in layers_of(llm):
            layer.kv_cache.fill_(torch.nan)
    results = [result for prompts in batches for result in complete(llm, prompts, new_tokens)]
    return SimpleNamespace(
        tokens=[list(result.outputs[0].token_ids) for result in results],
        cached=[result.num_cached_tokens for result in results],
        descriptions=[builder.describe() for builder in builders_of(llm)],
        reads_saved=sum(int(plan.reads[1]) for builder in builders_of(llm) for plan in builder.attentions.values()),
        counters={metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")},
    )


def only_start(model, **options):
    start(model, **options)


def start_layer(model, layer_type="Attention", ranks=1, **options):
    """Takes one layer through start-up as vLLM does: selection, the impl and its builder."""
    config = EngineArgs(model, **SMALL_ENGINE).create_engine_config()
    torch.set_default_dtype(torch.float16)
    ranks_in_group = patch("vllm.distributed.parallel_state.get_dcp_world_size_and_rank", return_value=(ranks, 0))
    with set_current_vllm_config(config), ranks_in_group:
        layer = getattr(layer_types, layer_type)(
            QUERY_HEADS, HEAD_SIZE, scale=1.0, num_kv_heads=KV_HEADS, prefix="layer", **options
        )
        spec = layer.get_kv_cache_config(config).spec
        layer.get_attn_backend().get_builder_cls()(spec, ["layer"], config, torch.device("cpu"))


def select_for_mla(model):
    with set_current_vllm_config(EngineArgs(model, **SMALL_ENGINE).create_engine_config()):
        get_attn_backend(576, torch.float16, "auto", use_mla=True)


def reserved_bytes(config):
    placeholder = memory_of(config).placeholder
    return 0 if placeholder is None else placeholder.nbytes


class ProfilingWorker(InterpreterWorker):
    """Makes the profiling pass from which the GPU worker sizes its cache."""

    def determine_available_memory(self):
        self.model_runner.profile_run()
        self.reserved_when_sizing = reserved_bytes(self.vllm_config)
        return super().determine_available_memory()


def scratch_bytes(model, **options):
    llm = start(model, worker_cls=f"{__name__}.ProfilingWorker", **options)
    worker = worker_of(llm)
    runner = worker.model_runner
    groups = runner.attn_groups + getattr(runner.speculator, "attn_groups", [])
    builders = [group.get_metadata_builder() for some in groups for group in some if group.backend is Backend]
    scratches = {builder.scratch.data_ptr(): builder.scratch.nbytes for builder in builders}
    tables = [plan.buffers.nbytes for builder in builders for plan in builder.attentions.values()]
    runner.profile_run()
    return SimpleNamespace(
        reserved_when_sizing=worker.reserved_when_sizing,
        reserved_afterwards=reserved_bytes(worker.vllm_config),
        in_use=sum(scratches.values()) + sum(tables),
        scratches=len(scratches),
        plans=len(tables),
    )


def is_cache_freed_when_unbound(model):
    """Unbinds the cache as vLLM does after it has profiled CUDA graphs on a throwaway one."""
    llm = start(model)
    layers = layers_of(llm)
    for layer in layers:
        layer.bind_kv_cache(layer.kv_cache.clone())
    storages = [StorageWeakRef(layer.kv_cache.untyped_storage()) for layer in layers]
    complete(llm, [[5, 6, 7]], 1)
    gc.disable()
    clear_layer_kv_caches(layers)
    return [storage.expired() for storage in storages]
