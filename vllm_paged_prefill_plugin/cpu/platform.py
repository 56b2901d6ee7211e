"""vLLM's CPU platform, less everything that needs its CPU build."""

import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from vllm_paged_prefill_plugin import BACKEND_NAME, register
from vllm_paged_prefill_plugin.cpu import SWITCH

if TYPE_CHECKING:  # These import the current platform, which is still being chosen.
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

DEFAULT_CACHE_BYTES = 512 * 2**20
STANDS_IN_FOR = DeviceCapability(9, 0)


class InterpreterPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT  # Layers then run in plain PyTorch, not in the compiled operators of the CPU build.

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has no CPU operators to load."""

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # OpenMP's threads do not survive a fork.
        vllm_config.scheduler_config.async_scheduling = False
        parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
        parallel.disable_custom_all_reduce = True
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.InterpreterWorker"
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Pages are sized as they would be on a GPU."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        backend = register()
        if selected_backend not in (None, backend):
            raise ValueError(f"{SWITCH}=1 runs only {BACKEND_NAME}, not {selected_backend}")
        # The interpreter stands in for a Hopper GPU, so the same models are refused, for the same reasons.
        reasons = backend.get_class().validate_configuration(
            device_capability=STANDS_IN_FOR, **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{BACKEND_NAME} is not valid for this configuration. Reason: {reasons}")
        return backend.get_path()
