"""The batches of `bench flashinfer`, and our wrappers on them."""

import inspect
from dataclasses import replace

import pytest
import torch

from paged_prefill import reference
from vllm_paged_prefill_plugin.cli.bench.cases import WrapperCase, shipped
from vllm_paged_prefill_plugin.cli.bench.results import TOLERANCE
from vllm_paged_prefill_plugin.cli.bench.wrapper_batch import WrapperBatch
from vllm_paged_prefill_plugin.cli.bench.wrapper_contenders import WRAPPER_CONTENDERS

PLAIN = WrapperCase("variant/small", (4, 1, 64), [(1, 20, 50), (1, 1, 40)])
VARIANTS = {
    "plain": {"host_indptr": True},
    "ragged": {"ragged": True},
    "page-1": {"page_size": 1, "base_page_size": 64},
    "causal-mask": {"custom_mask": "causal"},
    "documents": {"custom_mask": "documents", "piece": 12},
    "random-mask": {"custom_mask": "random"},
    "items": {"item_prefix": 25, "piece": 6},
    "alibi": {"alibi": "linear"},
    "rope": {"rope": True},
    "skip": {"heavy_tiles": 1.0},
}


def build(device="cpu", **fields):
    return WrapperBatch(replace(PLAIN, **fields), 16, device, layers=1)


def error(launch, batch):
    batch.poison_outputs()
    launch.layers[0]()
    return batch.error()


def test_the_suite_has_every_variant_and_two_cases_in_each_family():
    cases = [WrapperCase(**entry) for entry in shipped("flashinfer")]
    assert set().union(*(case.features for case in cases)) == set().union(*VARIANTS.values())
    families = [case.name.split("/")[0] for case in cases]
    assert min(map(families.count, families)) >= 2


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_wrappers_are_right(variant, device):
    batch = build(device, **VARIANTS[variant])
    [launch], bases = WRAPPER_CONTENDERS["ours"](batch), WRAPPER_CONTENDERS["ours-base"](batch)
    assert len(bases) == (variant in ("page-1", "skip"))
    assert max(error(each, batch) for each in [launch, *bases]) < TOLERANCE


@pytest.mark.parametrize("variant", ["documents", "random-mask", "items", "alibi", "rope"])
def test_plain_attention_fails_the_check_of_a_variant(variant):
    batch, plain = (build(requests=[(1, 50, 50)], **fields) for fields in (VARIANTS[variant], {}))
    [layer] = batch.layers
    steps = batch.cu_seqlens_q, batch.seq_lens, batch.block_table
    plain.layers = [layer]
    layer.output.copy_(reference.paged_attention(layer.query, layer.cache, *steps, batch.scale)[0])
    assert plain.error() < TOLERANCE < batch.error() / 10


def test_an_item_sees_the_prefix_and_itself_but_no_delimiter():
    visible = build(requests=[(1, 8, 8)], item_prefix=2, piece=3).visibility(0, torch.arange(8))
    seen = [row.nonzero()[:, 0].tolist() for row in visible]
    assert seen == [[0], [0, 1], [0, 1], [0, 1, 3], [0, 1, 3, 4], [0, 1], [0, 1, 6], [0, 1, 6, 7]]


@pytest.mark.parametrize(("share", "heavy"), [(0.3, {3, 4}), (1.0, {10})])
def test_weight_lies_in_a_rows_own_tile_and_in_the_heavy_share(share, heavy, device):
    batch = build(device, heads=(4, 2, 64), requests=[(1, 2, 1280)], heavy_tiles=share)
    [layer] = batch.layers
    [keys] = batch.sequences(layer.cache.keys)
    by_tile = reference.logits(layer.query, keys, batch.scale).softmax(-1).unflatten(-1, (10, 128)).sum(-1)
    assert (by_tile[..., -1] > 0.01).all()
    assert set((by_tile > 1e-6).sum(-1).flatten().tolist()) <= heavy

    if device.type == "cuda":  # A lone request is split into single tiles, and a job never skips its first.
        batch = build(device, heads=(4, 2, 64), requests=[(256, 64, 2560)], heavy_tiles=share)
    [launch] = WRAPPER_CONTENDERS["ours"](batch)
    assert error(launch, batch) < TOLERANCE
    assert (launch.skipped > 0) == (share < 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_flashinfer_gets_what_it_serves_in_calls_that_bind(variant, monkeypatch):
    flashinfer, backends = pytest.importorskip("flashinfer"), []
    for wrapper in flashinfer.BatchPrefillWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithRaggedKVCacheWrapper:
        monkeypatch.setattr(wrapper, "__init__", lambda self, workspace, layout, backend: backends.append(backend))
        for name in "plan", "run":
            bind = inspect.signature(getattr(wrapper, name)).bind
            monkeypatch.setattr(wrapper, name, lambda *arguments, bind=bind, **keywords: bind(*arguments, **keywords))
    batch = build(**VARIANTS[variant])
    for name in "fa2", "fa3":
        for launch in WRAPPER_CONTENDERS[name](batch):
            launch.layers[0]()
    assert backends == (["fa2", "fa3"] if variant in ("plain", "ragged", "page-1", "items", "skip") else ["fa2"])
