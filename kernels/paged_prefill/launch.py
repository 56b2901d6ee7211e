"""Launches Triton kernels with little host time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret


def cuda_architecture() -> int:
    """The compute capability that kernels compile for, such as 90. It is 0 on AMD and under the interpreter."""
    if INTERPRETED:
        return 0
    target = driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0


@functools.cache
def processors_of(device: torch.device) -> int:
    # The interpreter runs programs one after another, so more of them only cost time.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


class Launcher:
    """A kernel with its trailing arguments bound, compiled on the first call and never again.

    Triton's dispatch hashes every argument at every launch. Skipping it is sound because our kernels do not
    specialise on integers, and callers check the alignment of those tensors that the kernels load as vectors.
    """

    def __init__(self, kernel: Any, *bound: Any, **options: Any) -> None:
        self._kernel, self._bound, self._options = kernel, bound, options
        self._addresses = _addresses(bound)
        self._compiled: Any = None
        self._device = None if INTERPRETED else driver.active.get_current_device()

    def compile(self, *arguments: Any) -> Any:
        return self._kernel.warmup(*arguments, *self._bound, grid=(1,), **self._options)

    def __call__(self, programs: int, *arguments: Any) -> None:
        if INTERPRETED:
            self._kernel[(programs,)](*arguments, *self._bound)
            return
        if self._compiled is None:
            self._compiled = self.compile(*arguments)
        kernel = self._compiled
        stream = driver.active.get_current_stream(self._device)
        kernel.run(
            programs, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None,
            *arguments, *self._addresses,
        )  # fmt: skip


def _addresses(argument: Any) -> Any:
    """Tensors become integers, which spares the launcher a driver call for each."""
    if isinstance(argument, tuple):
        return tuple(map(_addresses, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


def variant_of(arguments: tuple) -> tuple:
    """What Triton specialises on within a tuple of arguments, bar alignment. Each variant needs its own `Launcher`."""
    return tuple([
        argument if argument is None or type(argument) is int
        else float if type(argument) is float
        else variant_of(argument) if isinstance(argument, tuple)
        else argument.dtype
        for argument in arguments
    ])  # fmt: skip


def entry_point(jit: Callable[..., Any], *unaligned: str) -> Callable[[Callable[..., None]], Any]:
    """Decorate a kernel for `Launcher`: no variant for the value of an integer, or the address of an `unaligned`."""

    def decorate(function: Callable[..., None]) -> Any:
        integers = [name for name, kind in function.__annotations__.items() if kind is tl.int32 or kind is tl.int64]
        return jit(function, do_not_specialize=[*integers, *unaligned])

    return decorate
