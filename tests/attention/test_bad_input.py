"""Bad input raises an error that names the cause, before any kernel is launched."""

from dataclasses import replace

import pytest
import torch
from batches import make_batch
from setups import BF16, LIMITS

from paged_prefill import KVCache, PagedAttention, write_cache


@pytest.fixture
def batch(device):
    return make_batch(BF16, [(1, 20), (3, 40)], device)


def every_other_element(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


def odd_row_stride(tensor):
    return torch.nn.functional.pad(tensor, (0, 4))[..., :-4]


def on_both(change):
    return lambda cache: KVCache(change(cache.keys), change(cache.values))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("head_size", 24),
        ("head_size", 84),
        ("head_size", 264),
        ("head_size", 512),
        ("value_size", 100),
        ("value_size", 512),
        ("cache_dtype", torch.float16),
        ("cache_dtype", torch.uint8),
        ("page_size", -16),
        ("page_size", 0),
        ("dtype", torch.float32),
        ("dtype", torch.float8_e4m3fn),
        ("query_heads", 7),
        ("kv_heads", 0),
    ],
    ids=str,
)
def test_unsupported_geometry(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        replace(BF16, **{name: value})


@pytest.mark.parametrize("value", [0, 2**31])
@pytest.mark.parametrize("name", ["requests", "tokens", "context"])
def test_limits_out_of_range(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        replace(LIMITS, **{name: value})


def test_unknown_kernel(device):
    with pytest.raises(ValueError, match=r"kernel.*'flash'"):
        PagedAttention(BF16, LIMITS, device, "flash")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_hopper_kernel_without_a_hopper_gpu(device):
    with pytest.raises(ValueError, match="sm_90"):
        PagedAttention(BF16, LIMITS, device, "hopper")


def test_more_requests_than_the_limit(attention, device):
    with pytest.raises(ValueError, match=r"limits\.requests"):
        attention.plan(*make_batch(BF16, [(0, 0)] * (LIMITS.requests + 1), device).metadata)


def test_more_tokens_than_the_limit(attention, device):
    with pytest.raises(ValueError, match=r"limits\.tokens"):
        make_batch(BF16, [(1, 1)], device, padding_tokens=LIMITS.tokens).run(attention)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(torch.Tensor.long, id="int64"),
        pytest.param(lambda tensor: tensor[:-1], id="too short"),
        pytest.param(lambda tensor: tensor[None], id="extra axis"),
        pytest.param(lambda tensor: tensor.to("meta"), id="other device"),
        every_other_element,
    ],
)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "seq_lens", "block_table"])
def test_bad_argument_to_plan(attention, batch, name, spoil):
    with pytest.raises(ValueError, match=name):
        attention.plan(*replace(batch, **{name: spoil(getattr(batch, name))}).metadata)


def test_run_before_plan(attention, batch):
    with pytest.raises(ValueError, match=r"plan\(\) before run\(\)"):
        attention.run(batch.query, batch.cache, torch.empty_like(batch.query), batch.scale)


SPOILED_VIEWS = {
    "twice the heads": lambda tensor: torch.cat([tensor, tensor], dim=1),
    "half the head size": lambda tensor: tensor[..., :64],
    "other dtype": torch.Tensor.half,
    "other device": lambda tensor: tensor.to("meta"),
    "strided channels": every_other_element,
    "misaligned start": misaligned,
    "misaligned rows": odd_row_stride,
}


def spoiled_views(*names):
    return [
        pytest.param(name, on_both(spoil) if name == "cache" else spoil, id=f"{name}: {fault}")
        for name in names
        for fault, spoil in SPOILED_VIEWS.items()
    ]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *spoiled_views("query", "output", "cache"),
        pytest.param("cache", on_both(lambda pool: pool.repeat(1, 1, 2, 1)), id="cache: other page size"),
        pytest.param("output", lambda output: output[:-1], id="output: too short"),
        pytest.param("lse", torch.Tensor.double, id="lse: float64"),
        pytest.param("lse", lambda lse: lse.T.contiguous(), id="lse: heads first"),
        pytest.param("lse", odd_row_stride, id="lse: strided"),
        *(pytest.param("scale", lambda _, s=s: s, id=f"scale: {s}") for s in (0.0, -1.0, torch.inf, torch.nan)),
    ],
)
def test_bad_argument_to_run(attention, batch, name, spoil):
    output, lse = batch.blank_results()
    arguments = {"query": batch.query, "cache": batch.cache, "output": output, "scale": batch.scale, "lse": lse}
    attention.plan(*make_batch(BF16, [(0, 0)], output.device).metadata)
    with pytest.raises(ValueError, match=name):
        attention.run(**arguments | {name: spoil(arguments[name])})
    assert output.isnan().all()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *spoiled_views("key", "value"),
        pytest.param("key", lambda key: key[:-1], id="key: too short"),
        pytest.param("value", lambda value: value[:-1], id="value: too short"),
        pytest.param("cache", on_both(lambda pool: pool[0]), id="cache: three axes"),
        pytest.param("cache", lambda cache: KVCache(cache.keys, cache.values[:, :1]), id="cache: halves disagree"),
        pytest.param("slots", torch.Tensor.int, id="slots: int32"),
        pytest.param("slots", every_other_element, id="slots: strided"),
    ],
)
def test_bad_argument_to_write_cache(batch, device, name, spoil):
    key = batch.query[:, : BF16.kv_heads]
    arguments = {"key": key, "value": key, "cache": batch.cache, "slots": torch.arange(len(key), device=device)}
    with pytest.raises(ValueError, match=name):
        write_cache(**arguments | {name: spoil(arguments[name])})
    assert batch.cache.keys[0].isnan().all()
