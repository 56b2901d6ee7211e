"""What the backend cannot serve stops the engine at start-up, with the reason and a way out."""

import pytest
from models import QUERY_HEADS

pytestmark = pytest.mark.xdist_group("offline")

USE_TRITON = r".*Use --attention-backend TRITON_ATTN\."
LET_VLLM_CHOOSE = r".*Leave --attention-backend unset"

ENGINES = {
    "head size": ({"hf_overrides": {"head_dim": 84}}, "head_size not supported.*in steps of 8" + USE_TRITON),
    "float32": ({"dtype": "float32"}, "dtype not supported" + USE_TRITON),
    "int4 cache": ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype not supported.*e5m2" + USE_TRITON),
    "page size": ({"block_size": 24}, "block_size not supported.*multiple of 16"),
    "sharing in batch-invariant mode": (
        {
            "environment": {"VLLM_BATCH_INVARIANT": "1"},
            "additional_config": {"paged_prefill": {"share_prefixes": True}},
        },
        "paged_prefill.share_prefixes: .*VLLM_BATCH_INVARIANT",
    ),
    "fp8 queries with scales for each token": (
        {"kv_cache_dtype": "fp8_per_token_head", "additional_config": {"paged_prefill": {"fp8_queries": True}}},
        "paged_prefill.fp8_queries needs an fp8 KV cache with static scales",
    ),
    "skip-softmax in batch-invariant mode": (
        {"environment": {"VLLM_BATCH_INVARIANT": "1"}, "additional_config": {"paged_prefill": {"skip_softmax": 10}}},
        "paged_prefill.skip_softmax: .*VLLM_BATCH_INVARIANT",
    ),
    "skip-softmax with the largest head": (
        {"hf_overrides": {"head_dim": 512}, "additional_config": {"paged_prefill": {"skip_softmax": 10}}},
        "paged_prefill.skip_softmax does not serve heads of size 512",
    ),
    "another backend on the CPU": ({"attention_backend": "FLASH_ATTN"}, "PAGED_PREFILL_CPU=1 runs only PAGED_PREFILL"),
}

SETTINGS = {
    "unknown key": ({"share_prefix": False}, "paged_prefill.share_prefix: Extra.*are kernel, share_prefixes"),
    "unknown kernel": ({"kernel": "fast"}, "paged_prefill.kernel: .*'auto', 'hopper' or 'portable'"),
    "string for a flag": ({"share_prefixes": "false"}, "paged_prefill.share_prefixes: .*boolean"),
    "fp8 queries in 16 bits": ({"fp8_queries": True}, "paged_prefill.fp8_queries needs an fp8 KV cache"),
    "no factor to skip by": ({"skip_softmax": 0}, "paged_prefill.skip_softmax: .*greater than 0"),
    "flag for a factor": ({"skip_softmax": True}, "paged_prefill.skip_softmax: .*valid number"),
    "not an object": ("portable", "paged_prefill: .*dictionary"),
    "kernel for other hardware": ({"kernel": "hopper"}, "(?i)hopper"),
}

LAYERS = {
    "static sinks": ({"layer_type": "StaticSinkAttention", "sink_len": 16}, "static attention sinks" + USE_TRITON),
    "value size": ({"head_size_v": 512}, "values of size 512.*TRITON_ATTN_DIFFKV"),
    "unknown keyword": ({"block_m": 16}, "options block_m" + LET_VLLM_CHOOSE),
    "sharded ALiBi": ({"alibi_slopes": [0.5] * QUERY_HEADS, "ranks": 2}, "ALiBi with decode context"),
    "sharded chunks": (
        {"layer_type": "ChunkedLocalAttention", "attention_chunk_size": 32, "ranks": 2},
        "chunked local attention with decode context",
    ),
    "sharded cross-attention": ({"layer_type": "CrossAttention", "ranks": 2}, "cross-attention with decode context"),
}


@pytest.mark.parametrize(("options", "message"), ENGINES.values(), ids=ENGINES)
def test_engine_options(on_cpu, tiny_llama, options, message):
    with pytest.raises(ValueError, match=message):
        on_cpu("offline.only_start", tiny_llama, **options)


@pytest.mark.parametrize(("settings", "message"), SETTINGS.values(), ids=SETTINGS)
def test_settings(on_cpu, tiny_llama, settings, message):
    with pytest.raises(ValueError, match=message):
        on_cpu("offline.only_start", tiny_llama, additional_config={"paged_prefill": settings})


@pytest.mark.parametrize(("options", "message"), LAYERS.values(), ids=LAYERS)
def test_layers(on_cpu, tiny_llama, options, message):
    with pytest.raises(ValueError, match=message):
        on_cpu("offline.start_layer", tiny_llama, **options)


def test_reference_sliding_window_with_image_spans(on_cpu, tiny_llama):
    with pytest.raises(ValueError, match="R-SWA together with bidirectional image spans" + USE_TRITON):
        on_cpu("layer_rig.Group", tiny_llama, [{"rswa_window": 8}], architecture={"is_mm_prefix_lm": True})


def test_fp8_queries_when_only_another_backend_has_an_fp8_cache(on_cpu, tiny_llama):
    with pytest.raises(ValueError, match="no PAGED_PREFILL layer has one"):
        on_cpu("layer_rig.ask_for_fp8_queries_beside_a_stock_layer", tiny_llama)


def test_mla(on_cpu, tiny_llama):
    with pytest.raises(ValueError, match=r"MLA not supported.*Use --attention-backend TRITON_MLA\."):
        on_cpu("offline.select_for_mla", tiny_llama)
