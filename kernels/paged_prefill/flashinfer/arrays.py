"""A call's index arrays: on the device for the kernels, and on the host for the checks."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from paged_prefill.checks import check_indices

HOST = torch.device("cpu")
PAGE_LIST = "paged_kv_indices"
OFFSETS = ("q_position_offsets", "k_position_offsets")
NEVER_FETCHED = (*OFFSETS, PAGE_LIST)
"""Any value will do for an offset, and of a long list the checks need only a summary."""


class Arrays:
    """int32 arrays by the name of their argument. Those that come from the host share one copy to the device."""

    def __init__(self, device: torch.device, non_blocking: bool, **arrays: Tensor | None) -> None:
        self.device, self._non_blocking = device, non_blocking
        self.tensors: dict[str, Tensor] = {}
        """All of them, on the device."""
        self.values: dict[str, np.ndarray] = {}
        """Those that the host has seen."""
        for name, array in arrays.items():
            if array is not None:
                check_indices(name, array, 1, torch.int32, HOST if array.is_cpu else device)
                self.tensors[name] = array
                if on_host(array):
                    self.values[name] = array.numpy()
        if self.values:
            sizes = [len(values) for values in self.values.values()]
            # PyTorch keeps a pinned block until its copy has run, so the caller may reuse its arrays at once.
            staged = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
            np.concatenate(list(self.values.values()), out=staged.numpy())
            copies = self.upload(staged).split_with_sizes(sizes)
            self.tensors.update(zip(self.values, copies, strict=True))

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and is_capturing(self.device):
            raise ValueError("a call that a CUDA graph captures must have all its tensors on the device")
        return tensor.to(self.device, non_blocking=self._non_blocking)

    def fetch(self) -> None:
        """Bring the other arrays' values to the host, with one synchronisation."""
        arrays = self.tensors.items()
        missing = {name: array for name, array in arrays if name not in self.values and name not in NEVER_FETCHED}
        if missing:
            joined = torch.cat(list(missing.values())).cpu().numpy()
            bounds = pairwise(accumulate((array.shape[0] for array in missing.values()), initial=0))
            self.values |= {name: joined[start:end] for name, (start, end) in zip(missing, bounds, strict=True)}

    def check_entries(self, entries: int, *names: str) -> None:
        for name in names:
            if name in self.tensors and (found := self.tensors[name].shape[0]) != entries:
                raise ValueError(f"{name} must have {entries} entries for this batch, not {found}")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_host(array: Tensor) -> bool:
    return array.is_cpu


def as_int32(**arrays: Tensor | None) -> dict[str, Tensor]:
    """Those given of the arguments that FlashInfer takes in other types of integer, flattened."""
    given = {name: array for name, array in arrays.items() if array is not None}
    for name, array in given.items():
        if array.is_floating_point() or array.dtype == torch.bool:
            raise ValueError(f"{name} must hold integers, not {array.dtype}")
    return {name: array.to(torch.int32).contiguous().view(-1) for name, array in given.items()}


def check_each(name: str, expectation: str, wrong: np.ndarray) -> None:
    if np.count_nonzero(wrong):
        raise ValueError(f"{name} must {expectation}, which fails at request {wrong.argmax()}")


def counts_of(name: str, indptr: np.ndarray) -> np.ndarray:
    if indptr.item(0) < 0:
        raise ValueError(f"{name} must not be negative, but starts at {indptr[0]}")
    starts, ends = indptr[:-1], indptr[1:]
    check_each(name, "never decrease", ends < starts)
    return ends - starts


def largest(values: np.ndarray) -> int:
    return values.item(values.argmax()) if values.size else 0  # On a few hundred, max() takes five times as long.
