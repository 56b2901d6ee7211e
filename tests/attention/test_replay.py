"""One set of tensors, refilled step after step as vLLM does under CUDA graphs."""

import pytest
import torch
from batches import Batch, Request, make_batch
from caches import make_pool
from setups import BF16, LIMITS, capture

from paged_prefill import KVCache

REQUESTS, TOKENS = 16, 48
LONG = LIMITS.context // 2


class Stepper:
    """Captures on a batch of one-key decodes, then steps through other batches in the same tensors."""

    def __init__(self, attention, device, captured):
        self.attention, self.device = attention, device
        self.batch = Batch(
            query=torch.empty(TOKENS, BF16.query_heads, BF16.head_size, dtype=BF16.dtype, device=device),
            cache=KVCache.from_packed(make_pool(BF16, LONG // BF16.page_size + 256, device, "BLHNC")[1]),
            cu_seqlens_q=torch.empty(REQUESTS + 1, dtype=torch.int32, device=device),
            seq_lens=torch.empty(REQUESTS, dtype=torch.int32, device=device),
            block_table=torch.zeros(REQUESTS, LONG // BF16.page_size, dtype=torch.int32, device=device),
            scale=BF16.head_size**-0.5,
        )
        self.results = output, lse = self.batch.blank_results()
        self.launches = {
            "plan": lambda: attention.plan(*self.batch.metadata),
            "run": lambda: attention.run(self.batch.query, self.batch.cache, output, self.batch.scale, lse),
        }
        attention.buffers.fill_(0xFF)
        self.step([(1, 1)] * 8)
        self.launches |= {name: capture(self.launches[name]) for name in captured}

    def step(self, requests):
        """Checks one step, on the scratch and the stale table entries that the last one left. Returns reads spared."""
        fresh = make_batch(BF16, requests + [(0, 0)] * (REQUESTS - len(requests)), self.device)
        for target, source in zip(self.tensors(self.batch), self.tensors(fresh), strict=True):
            target[tuple(map(slice, source.shape))] = source
        for result in self.results:
            result.fill_(torch.nan)
        before = self.attention.reads.clone()
        for launch in self.launches.values():
            launch()
        self.batch.check(*self.results)
        return int((self.attention.reads - before)[1])

    @staticmethod
    def tensors(batch):
        return batch.query, batch.cache.keys, batch.cache.values, *batch.metadata


@pytest.fixture(
    params=[
        pytest.param([], id="eager"),
        pytest.param(["run"], id="run captured", marks=pytest.mark.gpu),
        pytest.param(["plan", "run"], id="both captured", marks=pytest.mark.gpu),
    ]
)
def captured(request):
    return request.param


@pytest.mark.parametrize("splits", [None, 1])
def test_lengths_change_between_steps(make_attention, device, captured, splits):
    stepper = Stepper(make_attention(splits=splits), device, captured)
    for requests in ([(1, LONG), (1, 1)], [(1, 300)] * 8, [(1, 140), (TOKENS - 1, 90)], []):
        stepper.step(requests)


def test_sharing_changes_between_steps(attention, device, captured):
    stepper = Stepper(attention, device, captured)
    first, second = Request(1, 1030, {"first": 1024}), Request(2, 800, {"second": 768})
    assert stepper.step([first] * 12) == 11 * 1024
    assert stepper.step([(1, 130)] * 4) == 0
    assert stepper.step([second, first] * 8) == 7 * 1024 + 7 * 768


@pytest.mark.gpu
def test_steps_queued_behind_a_busy_gpu_keep_their_own_plans(attention, device):
    batches = [make_batch(BF16, [(1, n) for n in lengths], device) for lengths in ([17, 900], [900, 17], [5, 5])]
    expected = [batch.run(attention) for batch in batches]
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)  # Clock cycles: about 100 ms.
    queued = [batch.run(attention) for batch in batches]
    torch.testing.assert_close(queued, expected, rtol=0, atol=0)
