"""With a pattern, a row tile's items take just the key tiles that it sees into, and mask just those that need it."""

import numpy as np
import pytest
import torch
from batches import Request
from planning import plan, tiling_of

from paged_prefill import Mask
from paged_prefill.core.patterns import CLEAR_BITS, MOST_CLEAR


def blocks(queries, length, seed):
    """Stretches of 300 keys are full, empty, or full or empty but for one key, so that edges fall within tiles."""
    generator = torch.Generator().manual_seed(seed)
    matrix = (
        (torch.rand(length // 300 + 1, generator=generator) < 0.6).repeat_interleave(300)[:length].repeat(queries, 1)
    )
    matrix[torch.randint(queries, [4], generator=generator), torch.randint(length, [4], generator=generator)] ^= True
    return matrix


@pytest.mark.parametrize(("setup", "window"), [("hopper", None), ("hopper-tall-page48", 3000), ("portable", None)])
def test_the_list_is_exact(setup, window):
    mask = Mask(window, pattern="bits")
    shapes = (70, 5001), (1, 19000), (33, 90)
    requests = [Request(*shape, causal=False, matrix=blocks(*shape, seed)) for seed, shape in enumerate(shapes)]
    requests.append(Request(5, 700, causal=False, matrix=torch.zeros(5, 700, dtype=torch.bool)))
    planned = plan(tiling_of(setup, 2, mask), requests, mask=mask)
    keys, work = planned.tiling.keys, planned.tables.work
    seen = [row for request in requests for row in (request.visibility(mask) & request.matrix).numpy()]

    for first_row in np.unique(planned.items.first_row):
        pieces = np.sort(planned.items[planned.items.first_row == first_row], order="piece")
        entries = np.concatenate([work.key_tiles[item.first_key :][: item.steps] for item in pieces])
        rows = np.array([seen[row // planned.tiling.group] for row in planned.query_rows(pieces[0])])
        tiles = np.pad(rows, [(0, 0), (0, -rows.shape[1] % keys)]).reshape(len(rows), -1, keys)
        expected, clear = [], 0
        for tile in np.flatnonzero(tiles.any((0, 2))):
            clear = clear + 1 if tiles[:, tile].all() else 0
            expected.append((tile, clear))
        found = [(entry >> CLEAR_BITS.value, entry & MOST_CLEAR.value) for entry in entries]
        assert found == (expected or [(0, 0)])
