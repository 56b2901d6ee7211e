"""Looks inside MiniMax-M3 as vLLM builds it. Reach it through the `on_cpu` and `on_gpu` fixtures."""

import sys
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import engines
import torch
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import is_forward_context_available, set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from paged_prefill import reference
from paged_prefill.sparse.attention import scratch_bytes
from vllm_paged_prefill_plugin import BACKEND_NAME, M3_ARCHITECTURE, register

BLOCK = 128
CPU = torch.device("cpu")


def modules_loaded_by_registering():
    register()
    return [name for name in sys.modules if "models.minimax_m3" in name or name.endswith("plugin.minimax_m3")]


def class_after_registering_over(path):
    assert BACKEND_NAME not in AttentionBackendEnum.__members__, "the plugin is loaded already"
    ModelRegistry.register_model(M3_ARCHITECTURE, path)
    register()
    return ModelRegistry.models[M3_ARCHITECTURE].load_model_cls().__name__


def run(*arguments, **options):
    """`engines.run`, and the longest query of each call that reached our function."""
    register()
    from vllm_paged_prefill_plugin import minimax_m3

    attend, query_lens = minimax_m3.block_sparse_attention, []

    def record(*call, **keywords):
        if is_forward_context_available():  # Not the builder's warm-up.
            query_lens.append(call[7])
        attend(*call, **keywords)

    with patch.object(minimax_m3, "block_sparse_attention", record):
        return engines.run(*arguments, **options), query_lens


def inspect(rendezvous, steps, variants):
    """Loads the model on the CPU with each variant of the engine's options, and takes a sparse layer through `steps`.

    The rest of the model needs vLLM's CUDA operators.
    """
    register()
    for architecture in M3_ARCHITECTURE, "MiniMaxM3SparseForConditionalGeneration":  # As in `engines.start`.
        ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    findings = {}
    for name, options in variants.items():
        config = EngineArgs(dtype="float16", **engines.SMALL_ENGINE | options).create_engine_config()
        with set_current_vllm_config(config):
            if not findings:
                init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
                initialize_model_parallel()
            _, *layers = (block.self_attn for block in get_model(vllm_config=config).model.layers)
        modules = {part.__module__ for layer in layers for part in (layer.impl, layer.get_attn_backend())}
        findings[name] = SimpleNamespace(modules=modules, **_profile(config, layers[-1]))
        if config.attention_config.backend and not config.model_config.is_multimodal_model:
            spec = layers[0].get_kv_cache_config(config).spec
            builder = layers[0].get_attn_backend().get_builder_cls()(spec, [layers[0].layer_name], config, CPU)
            findings[name].outputs = [_step(config, layers[0], builder, requests) for requests in steps]
    return findings


def _profile(config, layer):
    """The largest allocation when the layer runs without a cache, and what our function may need."""
    states = torch.zeros(1, layer.hidden_size, dtype=torch.float16)
    with set_forward_context(None, config), torch.profiler.profile(profile_memory=True) as profile:
        layer(positions=torch.zeros(1), hidden_states=states)
    tokens, kv_heads, top_k = layer.topk_indices_buffer.shape
    return {
        "profiled_bytes": max(event.cpu_memory_usage for event in profile.events()),
        "scratch_bytes": scratch_bytes(tokens, layer.num_heads, kv_heads, layer.head_dim, top_k, CPU),
    }


def _step(config, layer, builder, requests):
    """The layer's output and the reference's, for requests given as new tokens and all tokens."""
    torch.manual_seed(0)
    impl, int32 = layer.impl, lambda values: torch.tensor(values, dtype=torch.int32)
    query_lens, lengths = zip(*requests, strict=True)
    starts, width = [0, *accumulate(query_lens)], -(-max(lengths) // BLOCK)
    tokens = starts[-1] + lengths.count(0) * query_lens[0]  # A graph's padding requests have rows too.
    table = 1 + torch.randperm(len(requests) * width, dtype=torch.int32).view(-1, width)
    layer._k_scale.fill_(0.5)
    layer._v_scale.fill_(3)
    stored = impl.kv_cache_fp8_dtype if impl.use_fp8_kv else torch.float16
    cache = torch.full((1 + table.numel(), impl.num_kv_heads, BLOCK, 2 * impl.head_size), torch.nan)
    for pages, length in zip(table, lengths, strict=True):
        cache[reference.locate(pages, length, BLOCK)] = torch.randn(length, impl.num_kv_heads, 2 * impl.head_size)
    cache = cache.to(stored)
    layer.kv_cache = cache.view(layer.kv_cache_torch_dtype)
    query = torch.randn(tokens, impl.num_heads, impl.head_size, dtype=torch.float16)
    expected = torch.zeros_like(query, dtype=torch.float64)

    picks = layer.topk_indices_buffer.fill_(-1)
    for start, (new, length), pages in zip(starts, requests, table, strict=False):
        keys, values = reference.gather(cache, pages, length).double().chunk(2, dim=-1)
        keys, values = (0.5 * keys, 3 * values) if impl.use_fp8_kv else (keys, values)
        for row, position in enumerate(range(length - new, length), start):
            for head, heads in enumerate(torch.arange(impl.num_heads).chunk(impl.num_kv_heads)):
                own = position // BLOCK
                picks[row, head] = int32([own, int(torch.randint(own, ())) if own else -1])
                seen = torch.isin(torch.arange(position + 1) // BLOCK, picks[row, head]).nonzero()[:, 0]
                weights = (impl.scale * query[row, heads].double() @ keys[seen, head].T).softmax(-1)
                expected[row, heads] = weights @ values[seen, head]

    batch = CommonAttentionMetadata(
        query_start_loc=int32(starts),
        query_start_loc_cpu=int32(starts),
        seq_lens=int32(lengths),
        seq_lens_cpu_upper_bound=int32(lengths),
        num_reqs=len(requests),
        num_actual_tokens=tokens,
        max_query_len=max(query_lens),
        max_seq_len=max(lengths),
        block_table_tensor=table,
        slot_mapping=torch.full((tokens,), -1),
    )
    output = torch.full_like(query, torch.nan)
    with set_forward_context({layer.layer_name: builder.build(0, batch)}, config):
        impl.forward(layer, query.flatten(1), layer.kv_cache, output.flatten(1))
    return output.numpy(), expected.numpy()
