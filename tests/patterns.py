"""Bit matrices and lists of items to test with, and their packing by NumPy."""

import random
from itertools import accumulate

import numpy as np
import torch

from paged_prefill import BitPattern, ItemPattern

WORD = 4


def patchwork(queries, length, seed=0):
    """bool [queries, length], in patches of 32 rows and 128 keys that are empty, full or speckled.

    Empty and full patches mostly go on down the whole matrix, so that tiles of any height meet them.
    """
    generator = torch.Generator().manual_seed(seed + 31 * queries + length)
    across, down = length // 128 + 1, queries // 32 + 1
    kinds = torch.randint(3, (across,), generator=generator).repeat(down, 1)
    strays = torch.rand(down, across, generator=generator) < 0.15
    kinds[strays] = torch.randint(3, (int(strays.sum()),), generator=generator)
    densities = (kinds / 2).repeat_interleave(32, 0).repeat_interleave(128, 1)[:queries, :length]
    return torch.rand(queries, length, generator=generator) < densities


def places_of(items):
    """Each item follows a delimiter, whose place is 0."""
    return [place for size in items for place in range(size + 1)]


def some_items(length, seed=0):
    """A prefix length and places that fill a request, with items both far shorter and longer than a key tile."""
    rng = random.Random(seed + length)
    prefix_len, places = rng.randint(0, length // 2), []
    while prefix_len + len(places) < length:
        places += places_of([rng.choice([1, 3, 20, 70, 300])])
    return prefix_len, places[: length - prefix_len]


def pack(matrix):
    return torch.from_numpy(np.packbits(matrix.cpu().numpy(), bitorder="little"))


def bit_pattern(matrices, device):
    """A byte of ones lies before each matrix, so they start at every alignment."""
    pieces = [piece for matrix in matrices for piece in (torch.full((1,), 255, dtype=torch.uint8), pack(matrix))]
    ends = list(accumulate(map(len, pieces)))
    bits = torch.cat([*pieces, torch.full((-ends[-1] % WORD,), 255, dtype=torch.uint8)])
    return BitPattern(bits.to(device), torch.tensor(ends[::2], device=device))


def item_pattern(items, device):
    """`items` has a prefix length and places for each request. Beyond the view of them lies a place that hides less."""
    width = max(1, *(len(places) for _, places in items))
    table = [[*places, *[0] * (width - len(places)), 999] for _, places in items]
    prefix_lens = torch.tensor([prefix_len for prefix_len, _ in items], dtype=torch.int32, device=device)
    return ItemPattern(prefix_lens, torch.tensor(table, dtype=torch.int32, device=device)[:, :width])
