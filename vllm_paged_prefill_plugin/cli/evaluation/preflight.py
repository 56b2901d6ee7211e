"""Finds what would stop an engine before any is started, since each takes a minute."""

from collections.abc import Sequence
from typing import Any

from vllm import EngineArgs
from vllm.config import ModelConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from vllm_paged_prefill_plugin.layers import STORED_DTYPES

from .lineup import TRANSFORMERS, Entrant
from .workload import Encode


def open_model(arguments: dict[str, Any]) -> tuple[ModelConfig, Encode]:
    model = EngineArgs(**arguments).create_model_config()
    if model.runner_type != "generate" or model.is_encoder_decoder:
        raise ValueError("eval needs a model that continues text. For this one, use check")
    tokenizer = cached_tokenizer_from_config(model)
    if tokenizer is None or not tokenizer.encode("text", add_special_tokens=False):
        raise ValueError("eval needs the model's tokenizer")
    return model, tokenizer.encode


def check_entrants(entrants: Sequence[Entrant]) -> None:
    for entrant in entrants:
        if (cache_type := entrant.arguments.get("kv_cache_dtype")) not in (None, *STORED_DTYPES):
            raise ValueError(f"--kv-cache-dtype must be one of {', '.join(STORED_DTYPES)}, not {cache_type}")
        if cache_type and entrant.settings.get("fp8_queries") and get_kv_quant_mode(cache_type).is_per_token_head:
            raise ValueError(f"--fp8-queries needs an fp8 cache with static scales, not {cache_type}")
        if entrant.backend == TRANSFORMERS:
            continue
        if entrant.backend not in AttentionBackendEnum.__members__:
            raise ValueError(f"vLLM has no attention backend named {entrant.backend}")
        try:
            AttentionBackendEnum[entrant.backend].get_class()
        except ImportError as error:
            raise ValueError(f"{entrant.backend} is not installed ({error})") from None
