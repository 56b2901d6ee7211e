"""FlashInfer's wrappers and ours, which one function calls alike."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from .contenders import flashinfer_workspace, why_unavailable
from .launch import Contender, Launch
from .results import OURS_BASE
from .wrapper_batch import WrapperBatch

OUR_MODULE = "paged_prefill.flashinfer"
# A tile may be skipped if its weights are below this, divided by the number of keys, times the row's largest.
SKIP_FACTOR = 1.0


def ours(batch: WrapperBatch) -> list[Launch]:
    launch = _launch(batch, OUR_MODULE)
    if batch.case.heavy_tiles is None:
        return [launch]
    calls = [partial(call, skip_softmax_threshold_scale_factor=SKIP_FACTOR) for call in launch.layers]
    tally = torch.zeros(2, dtype=torch.int64, device=batch.device)
    calls[-1](skip_softmax_tally=tally)
    met, skipped = tally.tolist()
    return [replace(launch, layers=calls, skipped=skipped / met)]


def ours_base(batch: WrapperBatch) -> list[Launch]:
    """Ours without what the case is about, where that leaves the answer as it is."""
    if batch.case.base_page_size:
        return [_launch(batch.repaged(batch.case.base_page_size), OUR_MODULE)]
    return [] if batch.case.heavy_tiles is None else [_launch(batch, OUR_MODULE)]


def fa2(batch: WrapperBatch) -> list[Launch]:
    return [_launch(batch, "flashinfer", "fa2")]


def fa3(batch: WrapperBatch) -> list[Launch]:
    return [] if batch.case.features & {"custom_mask", "alibi", "rope"} else [_launch(batch, "flashinfer", "fa3")]


def _launch(batch: WrapperBatch, module: str, backend: str = "auto") -> Launch:
    case, api = batch.case, import_module(module)
    wrapper_type = api.BatchPrefillWithRaggedKVCacheWrapper if case.ragged else api.BatchPrefillWithPagedKVCacheWrapper
    wrapper = wrapper_type(flashinfer_workspace(batch.device), "NHD", backend=backend)
    plan = partial(wrapper.plan, **_index_arrays(batch), **_options(batch))
    plan()

    calls = []
    for layer in batch.layers:
        cache: list[Any] = [layer.keys_and_values]
        if case.ragged:
            cache = [torch.cat(list(batch.sequences(pool))) for pool in (layer.cache.keys, layer.cache.values)]
        calls.append(partial(wrapper.run, layer.query, *cache, out=layer.output))
    return Launch(calls, eager_plan=plan)


def _index_arrays(batch: WrapperBatch) -> dict[str, Any]:
    arrays, pages = {"qo_indptr": batch.cu_seqlens_q}, {}
    if batch.case.ragged:
        arrays["kv_indptr"] = torch.nn.functional.pad(batch.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
    else:
        arrays["paged_kv_indptr"], indices, arrays["paged_kv_last_page_len"] = batch.page_lists()
        pages = {"paged_kv_indices": indices, "page_size": batch.page_size}
    return {name: array.cpu() if batch.case.host_indptr else array for name, array in arrays.items()} | pages


def _options(batch: WrapperBatch) -> dict[str, Any]:
    case = batch.case
    options = {
        "num_qo_heads": batch.query_heads,
        "num_kv_heads": batch.kv_heads,
        "head_dim_qk": batch.head_size,
        "causal": not case.custom_mask,
        "custom_mask": batch.custom_mask() if case.custom_mask else None,
        "pos_encoding_mode": "ROPE_LLAMA" if case.rope else "ALIBI" if case.alibi else "NONE",
        "sm_scale": batch.scale,
        "q_data_type": batch.dtype,
    }
    if not case.item_prefix:
        return options
    places = torch.arange(batch.max_kv_len - case.item_prefix) % case.piece
    return options | {
        "prefix_len_ptr": torch.full((batch.requests,), case.item_prefix).to(torch.uint32).to(batch.device),
        "token_pos_in_items_ptr": places.repeat(batch.requests).to(torch.uint16).to(batch.device),
        "token_pos_in_items_len": len(places),
        "max_item_len_ptr": torch.full((batch.requests,), case.piece - 1).to(torch.uint16).to(batch.device),
    }


WRAPPER_CONTENDERS: dict[str, Contender] = {"ours": ours, OURS_BASE: ours_base, "fa2": fa2, "fa3": fa3}


def why_backend_unavailable(name: str) -> str | None:
    if name == "fa3" and torch.cuda.get_device_capability()[0] != 9:
        return "it needs a Hopper GPU"
    return why_unavailable("flashinfer") if name in ("fa2", "fa3") else None
