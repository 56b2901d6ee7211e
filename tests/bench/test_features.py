"""Each feature's batch. vLLM's Triton kernels owe nothing to our reference, so the two check each other."""

import inspect
import math
import os
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module, util
from pathlib import Path

import pytest
import torch

from vllm_paged_prefill_plugin.cli.bench.batch import OUTPUT_SCALE, Batch
from vllm_paged_prefill_plugin.cli.bench.cases import Case
from vllm_paged_prefill_plugin.cli.bench.contenders import CONTENDERS
from vllm_paged_prefill_plugin.cli.bench.launch import Launch, unfused_output
from vllm_paged_prefill_plugin.cli.bench.results import TOLERANCE, Peaks

if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise vLLM finds no driver on import, and turns Triton off.

# vLLM's Triton kernel takes each request's causal flag as an int32, and uses it as a condition.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:tl.where with a non-boolean")

PLAIN = Case("feature/small", (4, 1, 64), [(1, 1, 70), (1, 6, 36)])
DECODE = {"requests": [(1, 1, 70)]}
# The fields that differ from PLAIN, and the versions of FlashAttention that serve the case.
FEATURES = {
    "window": ({"window": 20, "sinks": True, "soft_cap": 1.5}, "34"),
    "split-window": ({"window": 20, **DECODE}, "34"),
    "chunk": ({"chunk": 32}, "34"),
    "alibi": ({"alibi": "linear", "batch_invariant": True}, "2"),
    "alibi-sqrt": ({"alibi": "sqrt"}, ""),
    "non-causal": ({"kind": "non-causal"}, "34"),
    "per-request": ({"kind": "per-request"}, "4"),
    "spans": ({"spans": [(20, 34)], "window": 8, "window_limits_spans": True}, "4"),
    "open-prefix": ({"window": 8, "open_prefix": 10}, "4"),
    "encoder": ({"kind": "encoder", "requests": [(1, 9, 9), (1, 20, 20)], "window": 5}, "34"),
    "cross": ({"kind": "cross", "requests": [(1, 8, 5), (1, 1, 40)]}, "34"),
    "value-size": ({"value_size": 32, "page_size": 48}, "34"),
    "e4m3": ({"cache": "fp8_e4m3"}, "34"),
    "e5m2": ({"cache": "fp8_e5m2"}, ""),
    "head-scales": ({"cache": "fp8_e4m3", "scales": "head", "heads": (4, 2, 64)}, "34"),
    "token-scales": ({"cache": "int8", "scales": "token", "heads": (4, 2, 64)}, ""),
    "fp8-output": ({"fp8_output": True, "batch_invariant": True}, "3"),
    "shard": ({"shard": (1, 2, 4)}, "34"),
}


@pytest.fixture
def library(monkeypatch):
    """FlashAttention's Python interface, without the package around it, which cannot be imported without a GPU."""
    if torch.cuda.is_available():
        return import_module("vllm.vllm_flash_attn")
    path = Path(util.find_spec("vllm").origin).with_name("vllm_flash_attn")
    spec = util.spec_from_file_location(
        "vllm.vllm_flash_attn", path / "flash_attn_interface.py", submodule_search_locations=[str(path)]
    )
    module = util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module


def build(device="cpu", **fields):
    """In float16, since the interpreter cannot multiply bfloat16."""
    return Batch(replace(PLAIN, **fields), 16, device=device, layers=1, dtype=torch.float16)


def assert_right(contender, batch):
    [launch] = CONTENDERS[contender](batch)
    batch.poison_outputs()
    launch.layers[0]()
    assert batch.error() <= launch.error_limit(batch) < 0.1


@pytest.mark.parametrize("feature", FEATURES)
def test_our_contender_is_right(feature, device):
    assert_right("ours", build(device, **FEATURES[feature][0]))


@pytest.mark.parametrize("feature", ["e4m3", "e5m2"])
def test_fp8_queries_are_right_only_by_the_limit_of_fp8_arithmetic(feature, device):
    batch = build(device, **FEATURES[feature][0])
    assert_right("ours-fp8", batch)
    assert batch.error() > TOLERANCE


@pytest.mark.parametrize("fields", [{}, {"cache": "int8"}, {"cache": "fp8_e4m3", "scales": "token"}], ids=str)
def test_fp8_queries_decline_other_caches(fields):
    assert CONTENDERS["ours-fp8"](build(**fields)) == []


@pytest.mark.parametrize("feature", sorted(FEATURES.keys() - {"head-scales", "shard"}))
def test_the_triton_peer_is_right(feature, device):
    if feature == "fp8-output" and device.type == "cpu":
        pytest.skip("the interpreter drops the carry when it rounds to fp8")
    assert_right("triton", build(device, **FEATURES[feature][0]))


@pytest.mark.parametrize("feature", ["head-scales", "shard"])
def test_the_triton_peer_declines_what_its_backend_lacks(feature):
    assert CONTENDERS["triton"](build(**FEATURES[feature][0])) == []


@pytest.mark.parametrize(
    ("fields", "pairs", "keys", "key_bytes", "row_bytes"),
    [
        ({"window": 20}, 20 + 6 * 20, 20 + 25, 256, 256),
        ({"window": 8, "open_prefix": 10}, 7 * 18, 18 + 23, 256, 256),
        ({"chunk": 32}, 6 + (31 + 32) + (1 + 2 + 3 + 4), 6 + 36, 256, 256),
        ({"kind": "per-request", "value_size": 32}, 70 + 6 * 36, 106, 192, 192),
        ({"shard": (1, 2, 1), **DECODE}, 35, 35, 256, 256),
        ({"cache": "int8", "scales": "token", "fp8_output": True, **DECODE}, 70, 70, 136, 192),
    ],
)
def test_the_floor_counts_only_what_is_seen(fields, pairs, keys, key_bytes, row_bytes):
    batch = build(**fields)
    channels = 64 + fields.get("value_size", 64)
    assert batch.floor_us(Peaks(1, math.inf)) == pytest.approx(2 * pairs * 4 * channels / 1e6)
    assert batch.floor_us(Peaks(math.inf, 1)) == pytest.approx((keys * key_bytes + batch.tokens * 4 * row_bytes) / 1e6)


def test_expired_pages_are_null_and_take_no_memory():
    batch = build(window=8, open_prefix=10, **DECODE)
    assert (batch.pages > 0).tolist() == [[True, False, False, True, True]]
    assert len(batch.layers[0].cache.keys) == 4


@pytest.mark.parametrize(("written", "stored"), [(3 * OUTPUT_SCALE, 3), (-1000, -448)])
def test_a_16_bit_peers_output_is_scaled_and_saturated(written, stored, device):
    batch = build(device, fp8_output=True)
    [launch] = unfused_output(lambda wide: [Launch([partial(x.output.fill_, written) for x in wide.layers])])(batch)
    batch.poison_outputs()
    launch.layers[0]()
    assert batch.layers[0].output.float().unique().tolist() == [stored]


@pytest.mark.parametrize("feature", FEATURES)
def test_flash_attention_gets_what_it_serves_in_calls_that_bind(feature, library, device, monkeypatch):
    fields, versions = FEATURES[feature]
    if "spans" in fields or "open_prefix" in fields:
        backend = import_module("vllm.v1.attention.backends.flash_attn")
        for name in "_make_mm_prefix_mask_mod", "_make_rswa_mask_mod":  # Each would import the CuTe compiler.
            monkeypatch.setattr(backend, name, inspect.signature(getattr(backend, name)).bind)
    attend, called = inspect.signature(library.flash_attn_varlen_func), set()

    def record(*arguments, **keywords):
        called.add(attend.bind(*arguments, **keywords).arguments["fa_version"])

    monkeypatch.setattr(library, "flash_attn_varlen_func", record)
    monkeypatch.setattr(library, "get_scheduler_metadata", inspect.signature(library.get_scheduler_metadata).bind)
    batch = build(device, **fields)
    for name in "fa2", "fa3", "fa4":
        for launch in CONTENDERS[name](batch):
            launch.layers[0]()
    assert called == set(map(int, versions))
