"""Sorts a model's layers into kinds, and describes each as a case that the benchmarks can run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, PrefillPrefixLMAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.kv_cache_interface import get_kv_quant_mode

import vllm_paged_prefill_plugin as plugin
from vllm_paged_prefill_plugin.layers import ENCODERS, STORED_DTYPES, Recipe, check_fp8_queries, owner_of
from vllm_paged_prefill_plugin.refusals import check_layer

from ..bench.cases import SPARSE_BLOCK, Case
from ..bench.step import CACHE_DTYPES
from ..engines import one_line

CACHE_NAMES = {dtype: name for name, dtype in CACHE_DTYPES.items()}
NO_REQUESTS_YET = ((1, 1, 1),)
SPAN = (3, 40)
# What the features are called where a field's name and value would not do.
WORDING = {"spans": "image spans", "open_prefix": "R-SWA", "cache": "{} cache", "scales": "scales for each {}"}


@dataclass(frozen=True)
class Subject:
    """All that a trial needs to know of a layer."""

    case: Case
    dtype: torch.dtype
    page_size: int | None
    context: int
    recipe: Recipe | None = None
    """None for a block-sparse layer."""
    default_backend: str | None = None
    sparse_kernel: str = "auto"

    def describe(self) -> str:
        case = self.case
        features = [
            WORDING.get(name, name.replace("_", " ") + " {}" * (value is not True)).format(value)
            for name, value in vars(case).items()
            if name in case.features - {"kind"}
        ]
        paging = [f"page size {self.page_size}"] if self.page_size else []
        return ", ".join([case.kind, _shape(case.heads, self.dtype), *features, *paging])


@dataclass(frozen=True)
class Kind:
    """Layers that are alike. One with neither a `subject` nor a `refusal` is left to another kernel."""

    description: str
    refusal: str | None = None
    subject: Subject | None = None


def kinds_of(config: VllmConfig, ranks: int) -> dict[Kind, list[str]]:
    """The names of each kind's layers. The heads are those of one of `ranks` tensor-parallel ranks."""
    kinds = defaultdict(list)
    for name, layer in config.compilation_config.static_forward_context.items():
        if not isinstance(layer, AttentionLayerBase):
            continue
        backend = layer.get_attn_backend()
        if isinstance(layer, Attention) and backend.get_name() == plugin.BACKEND_NAME:
            kinds[_dense(layer, config, ranks)].append(name)
        elif backend.__module__ == f"{plugin.__name__}.minimax_m3":
            kinds[_sparse(layer, config, ranks)].append(name)
        else:
            kinds[Kind(f"{type(layer).__name__}, which runs on {backend.get_name()}")].append(name)
    return kinds


def _dense(layer: Attention, config: VllmConfig, ranks: int) -> Kind:
    heads = _heads_of(layer.impl, ranks)
    try:
        if refusal := getattr(layer.attn_backend, "refusal", None):
            raise ValueError(refusal)
        check_layer(layer)
        check_fp8_queries(config)
        recipe = Recipe.of(layer, config.cache_config.block_size, config)
    except ValueError as error:
        return Kind(_shape(heads, layer.dtype), one_line(error))
    case, default = (
        _case_of(layer, recipe, heads, owner_of(layer, config)),
        getattr(layer.attn_backend, "default", None),
    )
    subject = Subject(case, layer.dtype, recipe.geometry.page_size, recipe.limits.context, recipe, default)
    return Kind(subject.describe(), subject=subject)


def _sparse(layer: Any, config: VllmConfig, ranks: int) -> Kind:
    model: Any = config.model_config
    cache: Any = CACHE_NAMES.get(STORED_DTYPES.get(layer.kv_cache_dtype, model.dtype))
    case = Case("", _heads_of(layer.impl, ranks), NO_REQUESTS_YET, cache=cache, top_k=layer.impl.topk_blocks)
    subject = Subject(case, model.dtype, SPARSE_BLOCK, model.max_model_len, sparse_kernel=layer.impl.kernel)
    return Kind(subject.describe(), subject=subject)


def _heads_of(impl: Any, ranks: int) -> tuple[int, int, int]:
    if impl.num_heads % ranks or max(ranks, impl.num_kv_heads) % min(ranks, impl.num_kv_heads):
        raise ValueError(f"{impl.num_heads} query and {impl.num_kv_heads} KV heads do not divide among {ranks} ranks")
    return impl.num_heads // ranks, max(1, impl.num_kv_heads // ranks), impl.head_size


def _shape(heads: tuple[int, int, int], dtype: torch.dtype) -> str:
    return "{} query and {} KV heads of size {}, {}".format(*heads, str(dtype).removeprefix("torch."))


def _case_of(layer: Attention, recipe: Recipe, heads: tuple[int, int, int], owner: Attention) -> Case:
    impl: Any = layer.impl
    mask, geometry = recipe.mask, recipe.geometry
    options: dict[str, Any] = {
        "window": mask.window,
        "spans": (SPAN,) if mask.spans else (),
        "window_limits_spans": mask.window_limits_spans,
        "open_prefix": SPAN[1] if mask.open_prefix else None,
        "sinks": impl.sinks is not None,
        "soft_cap": impl.soft_cap,
        "alibi": None if impl.alibi_slopes is None else "sqrt" if impl.alibi_sqrt else "linear",
        "value_size": None if geometry.value_size == geometry.head_size else geometry.value_size,
        "cache": CACHE_NAMES.get(geometry.cache_dtype),
        "batch_invariant": recipe.batch_invariant,
    }
    if options["cache"] and get_kv_quant_mode(owner.kv_cache_dtype).is_per_token_head:
        options["scales"] = "token"
    if isinstance(layer, ChunkedLocalAttention):
        options["chunk"] = layer.attention_chunk_size
    elif layer.attn_type in ENCODERS:
        options["kind"] = "encoder"
    elif layer.attn_type == AttentionType.ENCODER_DECODER:
        options["kind"] = "cross"
    elif isinstance(layer, PrefillPrefixLMAttention):
        options["kind"] = "non-causal"
    return Case("", heads, NO_REQUESTS_YET, **options)
