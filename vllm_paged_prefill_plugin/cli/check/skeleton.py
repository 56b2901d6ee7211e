"""Builds a model with vLLM's own code and no weights, to see which attention layers it has."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionBackend

from vllm_paged_prefill_plugin import BACKEND_NAME, register
from vllm_paged_prefill_plugin.backend import PagedPrefillBackend
from vllm_paged_prefill_plugin.cpu.platform import STANDS_IN_FOR

WITHOUT_FILES: dict[str, Any] = {"skip_tokenizer_init": True, "load_format": "dummy", "enforce_eager": True}


class Selection(PagedPrefillBackend):
    """This backend, with what vLLM's selector said of it for one kind of layer."""

    refusal: str
    default: str | None
    """The backend that vLLM would choose by itself."""


class _WithoutStorage(TorchFunctionMode):
    """Weights go to the meta device. What a model computes as it is built, such as ALiBi's slopes, stays real."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_meta = {"device": "meta"} if function in (torch.empty, torch.zeros, torch.ones) else {}
        return function(*args, **(kwargs or {}) | on_meta)


def configure(model: str, arguments: dict[str, Any]) -> VllmConfig:
    """`model` is a Hugging Face name, a folder, or a file that holds what a `config.json` does."""
    with TemporaryDirectory() as folder:
        if (path := Path(model)).is_file():
            model = str(path.parent) if path.name == "config.json" else folder
            Path(folder, "config.json").write_bytes(path.read_bytes())
        return EngineArgs(model, **WITHOUT_FILES | arguments, attention_backend=register()).create_engine_config()


def build(config: VllmConfig) -> None:
    """Leaves the layers in the config's `static_forward_context`, and the page size that the engine would use."""
    config.quant_config = None  # It has already set the cache's type, and its kernels need particular GPUs.
    dtype = cast(torch.dtype, config.model_config.dtype)
    with set_current_vllm_config(config), _one_rank():
        with _noting_refusals(), set_default_torch_dtype(dtype), _WithoutStorage():
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)


@contextmanager
def _one_rank() -> Iterator[None]:
    with TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1, backend="gloo")
        yield
        destroy_model_parallel()
        destroy_distributed_environment()


def _noting_refusals() -> Any:
    """The engine stops at the first layer that is refused. This goes on, so that every kind is reported."""
    select = selector._cached_get_attn_backend

    def lenient(backend: Any, attn_selector_config: Any, **options: Any) -> type[AttentionBackend]:
        if backend.name != BACKEND_NAME:  # The user gave this kind of layer another backend.
            return select(backend, attn_selector_config, **options)
        capability = current_platform.get_device_capability() or STANDS_IN_FOR
        reasons = Selection.validate_configuration(device_capability=capability, **attn_selector_config._asdict())
        refusal, default = "; ".join(reasons), None
        if attn_selector_config.use_mla:  # Such a layer needs an implementation of another shape.
            raise ValueError(refusal)
        with suppress(ValueError):  # No stock backend serves it.
            default = select(None, attn_selector_config, **options).get_name()
        return type("Selection", (Selection,), {"refusal": refusal, "default": default})

    return patch.object(selector, "_cached_get_attn_backend", lenient)
