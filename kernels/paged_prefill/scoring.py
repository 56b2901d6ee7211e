"""Options of `run` that take more than one number."""

import functools
import math
from dataclasses import dataclass

import torch

ROTATED_HEAD_SIZES = (64, 128, 256)
ROTATION_STRIDE = 8
"""The rows of Hopper's swizzle. A lane that rotates keys takes one in so many."""


@dataclass(frozen=True)
class Rope:
    """Llama's rotary embedding, applied to unrotated queries and cached keys as they are read.

    Channel d pairs with `d + head size / 2`, and turns by `position * theta ** (-2 d / head size) / scale` radians.
    """

    theta: float = 1e4
    scale: float = 1.0

    def __post_init__(self) -> None:
        for name, value in ("theta", self.theta), ("scale", self.scale):
            if not 0 < value < math.inf:
                raise ValueError(f"rope.{name} must be positive and finite, not {value}")


@dataclass(frozen=True)
class SkipSoftmax:
    """Lets a tile of keys be dropped if it is negligible for all of a tile of rows. This is lossy.

    A key is negligible if its weight is below `factor / the row's context length` times the row's largest so far, and
    below that largest. Tiles are met from last to first.
    """

    factor: float
    tally: torch.Tensor | None = None
    """int64 [2], to which the tiles met and the tiles dropped are added."""

    def __post_init__(self) -> None:
        if not 0 < self.factor < math.inf:
            raise ValueError(f"skip_softmax.factor must be positive and finite, not {self.factor}")


@functools.cache
def turns_of(rope: Rope, head_size: int, device: torch.device) -> torch.Tensor:
    """Each pair's angle for one position, in 2**-32 turns. Whole turns then overflow away, at any position.

    Two more rows hold the float32 bits of the cosine and the sine for ROTATION_STRIDE positions.
    """
    if head_size not in ROTATED_HEAD_SIZES:
        raise ValueError(f"rope needs a head_size among {ROTATED_HEAD_SIZES}, not {head_size}")
    radians = rope.theta ** (torch.arange(0, head_size, 2, dtype=torch.float64) / -head_size) / rope.scale
    turns = (radians / math.tau % 1 * 2**32).round().long().int()
    stride = torch.view_as_real(torch.exp(1j * ROTATION_STRIDE * radians)).T.float().view(torch.int32)
    return torch.vstack([turns, stride]).to(device)
