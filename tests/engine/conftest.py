from functools import cache

import pytest
import torch
from forking import forking_host
from models import save_tiny_llama
from servers import LOOPBACK

pytest.register_assert_rewrite("comparing")

IN_PROCESS = LOOPBACK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a family's model."""
    from families import FAMILIES

    torch.set_num_threads(1)  # The models are tiny, and parallel workers share the cores.
    return cache(lambda name: FAMILIES[name].save(tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def on_cpu():
    """Calls "module.function" beside the CPU engine."""
    environment = IN_PROCESS | {"PAGED_PREFILL_CPU": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with forking_host(["offline"], environment) as call:
        yield call


@pytest.fixture(scope="session")
def on_gpu():
    """Calls "module.function" where a step that synchronises is an error."""
    environment = IN_PROCESS | {
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The host must leave CUDA alone, or its forks could not use it.
        "VLLM_GPU_SYNC_CHECK": "error",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    with forking_host(["engines"], environment) as call:
        yield call
