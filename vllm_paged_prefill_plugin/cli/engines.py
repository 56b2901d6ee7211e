"""What the commands that load a model share: the device, vLLM's arguments and errors, and a look into an engine."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError

from vllm_paged_prefill_plugin import BACKEND_NAME, cpu

from .options import fail

if TYPE_CHECKING:
    from vllm_paged_prefill_plugin.builder import PagedPrefillBuilder

EngineArguments = Annotated[
    str, typer.Option(metavar="JSON", help='More arguments for vLLM, as in {"dtype": "float16", "block_size": 16}.')
]
LogDir = Annotated[Path | None, typer.Option(file_okay=False, help="Keep the engines' logs here.")]


def choose_device() -> bool:
    """Whether there is a GPU to use. Must run before Triton is imported, which is when it decides to interpret."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Leaves CUDA alone, so that forked engines can use it.
    import torch

    if not torch.cuda.is_available():
        os.environ[cpu.SWITCH] = "1"
    return not cpu.platform_if_requested()


def device_name(on_gpu: bool) -> str:
    if not on_gpu:
        return f"CPU ({cpu.SWITCH}=1): the kernels run in Triton's interpreter, which takes seconds for each token"
    from vllm.platforms import current_platform

    return f"GPU ({current_platform.get_device_name()})"


def prepare_greedy_engine() -> None:
    """Keeps the engine in this process, where its builders can be asked what they use."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # It needs nvcc, and greedy answers do not use it.


@contextmanager
def log_folder(log_dir: Path | None) -> Iterator[Path]:
    """The user's folder, or else one that goes afterwards."""
    with TemporaryDirectory() as scratch:
        logs = log_dir or Path(scratch)
        try:
            logs.mkdir(parents=True, exist_ok=True)
            yield logs
        except OSError as error:
            fail(error)


def parse_engine_arguments(text: str, options: Mapping[str, str]) -> dict[str, Any]:
    """`options` names the arguments that the command sets itself, and what the user has in their place."""
    try:
        arguments = json.loads(text)
    except json.JSONDecodeError as error:
        fail(f"--engine-args is not JSON: {error}")
    if not isinstance(arguments, dict):
        fail("--engine-args must be a JSON object")
    for key in arguments.keys() & options:
        fail(f"--engine-args cannot set {key}: use {options[key]}")
    return arguments


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Silences vLLM's log, and turns its complaints about a model or an argument into one line."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    except complaints() as error:
        fail(f"{model}: {one_line(error)}")
    finally:
        logging.disable(logging.NOTSET)


def complaints() -> tuple[type[Exception], ...]:
    """What vLLM raises for bad input."""
    from vllm.exceptions import VLLMClientError

    return OSError, TypeError, ValueError, VLLMClientError


def one_line(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    else:
        text = str(error)
    return " ".join(text.split())


def builders_of(worker: Any) -> list[PagedPrefillBuilder]:
    groups = [group for cache_group in worker.model_runner.attn_groups for group in cache_group]
    return [group.get_metadata_builder() for group in groups if group.backend.get_name() == BACKEND_NAME]


def describe_layer_groups(worker: Any) -> list[str]:
    return [builder.describe() for builder in builders_of(worker)]
