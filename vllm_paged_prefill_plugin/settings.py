"""What users set with `--additional-config '{"paged_prefill": {...}}'`."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from vllm import envs
from vllm.config import VllmConfig

SECTION = "paged_prefill"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    kernel: Literal["auto", "hopper", "portable"] = "auto"
    share_prefixes: bool = True
    fp8_queries: bool = False
    skip_softmax: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    @field_validator("share_prefixes")  # Runs only on a value that the user gave.
    @classmethod
    def _keep_batch_invariance(cls, share_prefixes: bool) -> bool:
        if share_prefixes and envs.VLLM_BATCH_INVARIANT:
            raise ValueError("sharing makes a result depend on its batch, which VLLM_BATCH_INVARIANT forbids")
        return share_prefixes

    @field_validator("skip_softmax")
    @classmethod
    def _skip_only_without_batch_invariance(cls, factor: float | None) -> float | None:
        if factor and envs.VLLM_BATCH_INVARIANT:
            raise ValueError("skipping makes a result depend on its batch, which VLLM_BATCH_INVARIANT forbids")
        return factor

    @classmethod
    def from_config(cls, config: VllmConfig) -> Self:
        sections = config.additional_config if isinstance(config.additional_config, dict) else {}
        try:
            return cls.model_validate(sections.get(SECTION, {}))
        except ValidationError as error:
            faults = [f"{'.'.join([SECTION, *map(str, fault['loc'])])}: {fault['msg']}" for fault in error.errors()]
            raise ValueError(
                f"Bad --additional-config. {'; '.join(faults)}. The settings are {', '.join(cls.model_fields)}."
            ) from None
