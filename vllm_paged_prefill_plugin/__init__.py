"""The vLLM plugin. Every vLLM process imports this module, so it only names the backend and loads none of it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

BACKEND_NAME = "PAGED_PREFILL"
LOGGER_NAME = "vllm.paged_prefill"  # vLLM shows only the loggers below its own.
M3_ARCHITECTURE = "MiniMaxM3SparseForCausalLM"


def register() -> "AttentionBackendEnum":
    """Makes the backend selectable by name. Safe to call again."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if BACKEND_NAME not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(BACKEND_NAME, f"{__name__}.backend.PagedPrefillBackend")
        # A spawned process unpickles its config before it loads plugins, so unpickling has to register too.
        vars(member)["__reduce_ex__"] = lambda protocol: (register, ())
        _register_minimax_m3()
    return AttentionBackendEnum[BACKEND_NAME]


def _register_minimax_m3() -> None:
    """By name, so that the model is not imported. A class that someone else has registered for it stays."""
    from vllm import ModelRegistry

    if getattr(ModelRegistry.models[M3_ARCHITECTURE], "module_name", "").startswith("vllm."):
        ModelRegistry.register_model(M3_ARCHITECTURE, f"{__name__}.minimax_m3:{M3_ARCHITECTURE}")
