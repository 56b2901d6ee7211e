"""Turns away what the kernels cannot serve, where vLLM's backend selection would let it through."""

from typing import NoReturn

from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, CrossAttention, StaticSinkAttention

from vllm_paged_prefill_plugin import BACKEND_NAME

# vLLM rewrites the batches of these layers as if one rank held all their keys.
UNSHARDABLE_LAYERS = {ChunkedLocalAttention: "chunked local attention", CrossAttention: "cross-attention"}


def advice(stock_backend: str | None) -> str:
    if stock_backend is None:
        return "Leave --attention-backend unset, so that vLLM chooses one."
    return f"Use --attention-backend {stock_backend}."


def refuse(feature: str, stock_backend: str | None = "TRITON_ATTN") -> NoReturn:
    raise ValueError(f"{BACKEND_NAME} does not support {feature}. {advice(stock_backend)}")


def check_layer(layer: Attention) -> None:
    if isinstance(layer, StaticSinkAttention):
        refuse("static attention sinks")
    if not layer.attn_backend.supports_head_size_v(layer.head_size, layer.head_size_v):
        refuse(f"keys of size {layer.head_size} with values of size {layer.head_size_v}", "TRITON_ATTN_DIFFKV")
    for layer_type, feature in UNSHARDABLE_LAYERS.items():
        if isinstance(layer, layer_type) and layer.impl.dcp_world_size > 1:
            refuse(f"{feature} with decode context parallelism", stock_backend=None)
