"""Asks the backend what it serves, and words the answers as docs/support.md does."""

from itertools import pairwise

from layer_rig import Group
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionType
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_paged_prefill_plugin.backend import PagedPrefillBackend as Backend

# The table's rows for types cover the first two. The rest concern only MLA, Mamba or several rows at once.
NOT_ROWS = {"supports_dtype", "supports_kv_cache_dtype", "supports_non_causal_dcp", "is_ssm", "supports_combination"}


def declarations(model):
    group = Group(model, [{}])
    builder, impl = group.builder, group.layers[0].impl
    *steps, largest = filter(Backend.supports_head_size, range(1, 1025))
    [step] = {above - below for below, above in pairwise(steps)}
    pages = list(filter(Backend.supports_block_size, range(1, 1025)))
    assert pages == list(range(pages[0], 1025, pages[0]))
    chips = [
        chip for chip in range(60, 130) if Backend.supports_compute_capability(DeviceCapability(*divmod(chip, 10)))
    ]
    answers = {
        "supported_dtypes": [str(dtype).removeprefix("torch.") for dtype in Backend.supported_dtypes],
        "supported_kv_cache_dtypes": Backend.supported_kv_cache_dtypes,
        "supported_kv_cache_layouts": [layout.name for layout in Backend.supported_kv_cache_layouts() or KVCacheLayout],
        "supports_attn_type": [kind.value for kind in AttentionType if Backend.supports_attn_type(kind)],
        "supports_head_size": f"{steps[0]} to {steps[-1]} in steps of {step}, and {largest}",
        "supports_head_size_v": Backend.supports_head_size_v(192, 128),
        "supports_block_size": f"multiples of {pages[0]}",
        "supports_compute_capability": f"sm_{chips[0]} and later",
        "supports_kv_cache_update_bypass": Backend.supports_kv_cache_update_bypass,
        "supports_draft_decode_metadata_update": builder.supports_draft_decode_metadata_update,
        "get_cudagraph_support": builder.get_cudagraph_support(None, None) == AttentionCGSupport.ALWAYS,
        "fused_output_quant_supported": impl.fused_output_quant_supported(kFp8StaticTensorSym),
    }
    hooks = {name for name in dir(AttentionBackend) if name.startswith(("supports_", "is_"))} - NOT_ROWS
    answers |= {hook: getattr(Backend, hook)() for hook in hooks - answers.keys()}
    return {hook: _in_words(answer) for hook, answer in answers.items()}


def _in_words(answer):
    if isinstance(answer, bool):
        return {"yes" if answer else "no"}
    return set(answer.split(", ") if isinstance(answer, str) else answer)
