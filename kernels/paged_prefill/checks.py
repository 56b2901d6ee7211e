"""Checks on the tensors that callers pass. None of them reads device memory."""

import math

import torch

from paged_prefill.core.views import ALIGNMENT
from paged_prefill.launch import INTERPRETED, cuda_architecture

KERNELS = ("auto", "hopper", "portable")


def check_kernel(kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {KERNELS}, not {kernel!r}")


def check_device(device: torch.device) -> None:
    if device.type == "cpu" and not INTERPRETED:
        raise ValueError("CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before importing Triton")
    if device.type == "cuda" and device.index not in (None, torch.cuda.current_device()):
        raise ValueError(f"kernels launch on the current device: call torch.cuda.set_device({device.index}) first")


def check_fp8(dtype: torch.dtype) -> None:
    if dtype == torch.float8_e4m3fn and 0 < cuda_architecture() < 89:
        raise ValueError(f"{dtype} needs a GPU of compute capability 8.9 or later")


def check_view(
    name: str, view: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device,
    alignment: int = ALIGNMENT.value,
) -> None:  # fmt: skip
    """`view` must be `[any length, *shape]`, and made of rows that can be moved `alignment` elements at a time."""
    if view.shape[1:] != shape:
        raise ValueError(f"{name} must have shape [n, {', '.join(map(str, shape))}], not {list(view.shape)}")
    if view.dtype != dtype or view.device != device:
        raise ValueError(f"{name} must be {dtype} on {device}, not {view.dtype} on {view.device}")
    *outer, inner = view.stride()
    if inner != 1:
        raise ValueError(f"{name} must be contiguous in its last axis, but has strides {view.stride()}")
    if view.data_ptr() % 16 or math.gcd(*outer) % alignment:
        raise ValueError(
            f"{name} must have rows aligned to {alignment * dtype.itemsize} bytes, "
            f"but has strides {view.stride()} and storage offset {view.storage_offset()}"
        )


def check_indices(name: str, indices: torch.Tensor, axes: int, dtype: torch.dtype, device: torch.device) -> None:
    if indices.dim() != axes or indices.dtype != dtype or indices.device != device:
        raise ValueError(
            f"{name} must be a {axes}-D {dtype} tensor on {device}, "
            f"not {indices.dim()}-D {indices.dtype} on {indices.device}"
        )
    if indices.shape[-1] > 1 and indices.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous in its last axis, but has strides {indices.stride()}")


def check_vector(
    name: str, vector: torch.Tensor, length: int, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if vector.numel() != length or vector.dtype not in dtypes or vector.device != device or not vector.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous tensor of {length} {' or '.join(map(str, dtypes))} on {device}, not of shape "
            f"{list(vector.shape)} and strides {vector.stride()}, {vector.dtype} on {vector.device}"
        )
