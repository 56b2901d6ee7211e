"""The options and checks that the benchmark commands share."""

import re
from collections.abc import Iterable
from typing import Annotated

import typer

from ..options import fail

Layers = Annotated[int | None, typer.Option(min=1, help="Layers in the cache.", show_default="a power of two up to 32")]
Seconds = Annotated[float, typer.Option(min=0, help="Time to spend on a case's timed turns.")]
Tflops = Annotated[float, typer.Option(min=1, help="The GPU's 16-bit rate, for the floor.")]
TerabytesPerS = Annotated[float, typer.Option(min=0.01, help="The GPU's memory bandwidth, for the floor.")]
Only = Annotated[str, typer.Option(metavar="REGEX", help="Run only what has a name that this matches.")]


def select(names: Iterable[str], only: str) -> set[str]:
    try:
        matches = set(filter(re.compile(only).search, names))
    except re.error as error:
        fail(f"--only {only!r} is not a regular expression: {error}")
    return matches or fail(f"--only {only!r} matches nothing")


def require_gpu(command: str) -> None:
    import torch

    if not torch.cuda.is_available():
        fail(f"bench {command} needs a GPU, and PyTorch sees none")
