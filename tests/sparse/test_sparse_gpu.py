"""What needs a GPU: CUDA graphs, vLLM's own kernels, and batches of several rounds."""

from importlib import import_module

import pytest
import torch
from batches import assert_rows_close, row_errors
from caches import bits
from selections import make_selection

from paged_prefill import block_sparse_attention
from paged_prefill.sparse.attention import scratch_bytes

pytestmark = pytest.mark.gpu
M3 = {"heads": (32, 2), "head_size": 128, "topk": 16}
FP8 = {"cache_dtype": torch.float8_e4m3fn, "scales": "tensor"}


@pytest.mark.parametrize("captured_on", [[(1, 1)] * 3, [(300, 4000), (0, 0), (0, 0)]], ids=["decodes", "prefill"])
def test_a_graph_replays_with_other_batches(attend, device, captured_on):
    steps = [captured_on, [(1, 3000), (250, 700), (20, 20)], [(1, 130), (1, 2100), (0, 0)], [(100, 1400)] * 3]
    batches = [
        make_selection(
            device, requests, padding=300 - sum(tokens for tokens, _ in requests), alike=0.6, seed=seed, **M3
        )
        for seed, requests in enumerate(steps)
    ]
    names = [name for name, value in vars(batches[0]).items() if torch.is_tensor(value)]
    fixed = batches[0].but(**{
        name: getattr(batches[0], name).new_zeros(
            [max(sizes) for sizes in zip(*(getattr(batch, name).shape for batch in batches), strict=True)]
        )
        for name in names
    })  # fmt: skip
    output, graph = fixed.run(attend), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attend(**vars(fixed), output=output)
    for batch in batches:
        for name in names:
            source = getattr(batch, name)
            getattr(fixed, name)[tuple(map(slice, source.shape))] = source
        output.fill_(torch.nan)
        graph.replay()
        assert_rows_close(output, batch.expected())


@pytest.mark.parametrize("cache", [{}, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("module", ["common.ops.sparse_attn", "nvidia.ops.sparse_prefill"])
def test_it_agrees_with_vllm_and_errs_no_more(attend, device, module, cache):
    selection = make_selection(device, [(1, 3000), (400, 6000), (200, 200)], alike=0.5, **M3, **cache)
    theirs = selection.run(import_module(f"vllm.models.minimax_m3.{module}").minimax_m3_sparse_attn)
    ours, expected = selection.check(attend), selection.expected()
    assert row_errors(ours, theirs.double()).max() < 2 * torch.finfo(ours.dtype).eps
    # A part is rounded once more than vLLM's result: three like errors in place of two.
    assert row_errors(ours, expected).mean() < 1.5**0.5 * 1.05 * row_errors(theirs, expected).mean()


def test_several_rounds_stay_within_the_scratch_bound(device):
    selection = make_selection(device, [(5001, 7000), (3300, 3300)], alike=0.3, **M3)
    output, again = selection.check(), selection.blank_output()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    block_sparse_attention(**vars(selection), output=again)
    assert torch.cuda.max_memory_allocated() - before <= scratch_bytes(8301, 32, 2, 128, 16, device)
    assert torch.equal(bits(again), bits(output))
