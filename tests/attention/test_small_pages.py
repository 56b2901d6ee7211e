"""Pages that are no multiple of 16, and the window without a right edge. vLLM asks for neither."""

import pytest
import torch
from batches import Request, make_batch
from setups import LIMITS, describe

from paged_prefill import Geometry, Mask, PagedAttention, Tuning

GEOMETRIES = [Geometry(4, 1, 128, 1, torch.float16), Geometry(4, 2, 64, 5, torch.bfloat16)]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=describe)
def test_any_page_size_with_splits_and_a_shared_prefix(device, kernel, geometry):
    attention = PagedAttention(geometry, LIMITS, device, kernel, tuning=Tuning(splits=2))
    members = [Request(1, 400 + index, {"system": 390}) for index in range(4)]
    batch = make_batch(geometry, [Request(20, 131), Request(1, 1), *members], device, "BLNHC")
    batch.check(*batch.run(attention))
    assert attention.reads[1] > 0


def test_a_window_without_a_right_edge(device, kernel):
    geometry, mask = GEOMETRIES[0], Mask(window=9, window_ahead=False)
    batch = make_batch(geometry, [Request(30, 150, causal=False), Request(30, 150)], device, mask=mask)
    output, lse = batch.run(PagedAttention(geometry, LIMITS, device, kernel, mask=mask))
    batch.check(output, lse)

    both_edges, _ = batch.run(PagedAttention(geometry, LIMITS, device, kernel, mask=Mask(window=9)))
    assert not torch.equal(output[:21], both_edges[:21])
    assert torch.equal(output[30:], both_edges[30:])
