"""What the backend tells vLLM that it can do."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from vllm.config.cache import CacheDType
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

from paged_prefill import HEAD_SIZES, Geometry, KVCache
from paged_prefill.geometry import PAGE_MULTIPLE
from vllm_paged_prefill_plugin import BACKEND_NAME
from vllm_paged_prefill_plugin.builder import PagedPrefillBuilder
from vllm_paged_prefill_plugin.impl import PagedPrefillImpl
from vllm_paged_prefill_plugin.layers import STORED_DTYPES
from vllm_paged_prefill_plugin.refusals import advice

STOCK_BACKENDS = ("TRITON_ATTN", "TRITON_MLA", "FLASH_ATTN", "FLASHINFER")


class PagedPrefillBackend(AttentionBackend):
    """Dense attention on any cache layout. docs/support.md lists what is declared here, and a test compares them."""

    supported_kv_cache_dtypes: ClassVar = cast(list[CacheDType], ["auto", "float16", "bfloat16", *STORED_DTYPES])
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return BACKEND_NAME

    @staticmethod
    def get_impl_cls() -> type[PagedPrefillImpl]:
        return PagedPrefillImpl

    @staticmethod
    def get_builder_cls() -> type[PagedPrefillBuilder]:
        return PagedPrefillBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int | MultipleOf]:
        # With fixed sizes vLLM would split larger pages, which it cannot do in a layer-interleaved cache.
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_SIZES)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        try:
            return Geometry(1, 1, head_size, None, torch.float16, head_size_v).value_size == head_size_v
        except ValueError:
            return False

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_rswa(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: CacheDType | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:
        if STORED_DTYPES.get(kv_cache_dtype or "auto") == torch.float8_e4m3fn and device_capability.to_int() < 89:
            return f"a {kv_cache_dtype} KV cache not supported below sm_89, though fp8_e5m2 is"
        return None

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Makes room in an 8-bit cache for each token's scales, and for the padding that keeps its rows aligned."""
        cell = KVCache.cell_bytes(spec.head_size, spec.head_size_v, spec.dtype, spec.kv_quant_mode.is_per_token_head)
        return spec if cell == spec.state_content_size_bytes else replace(spec, state_content_bytes=cell)

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        """Adds to vLLM's reasons for a refusal what this backend does serve, and which backend to use instead."""
        reasons = super().validate_configuration(*args, **kwargs)
        if not reasons:
            return []
        scope = (
            f"{BACKEND_NAME} serves dense attention in bfloat16 or float16, with head sizes from 32 to 256 in steps of "
            f"8 and 512, on pages that are a multiple of {PAGE_MULTIPLE}, "
            f"with the KV cache types {', '.join(cls.supported_kv_cache_dtypes)}."
        )
        return [*reasons, f"{scope} {advice(_stock_backend_accepting(*args, **kwargs))}"]


def _stock_backend_accepting(*args: Any, **kwargs: Any) -> str | None:
    for name in STOCK_BACKENDS:
        with suppress(ImportError, OSError):  # Its kernels are not installed.
            if not AttentionBackendEnum[name].get_class().validate_configuration(*args, **kwargs):
                return name
    return None
