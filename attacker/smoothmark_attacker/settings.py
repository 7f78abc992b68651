"""The attack settings. No field describes the watermark's key or strength."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from smoothmark_attacker.registry import METHODS
from smoothmark_shared import defaults
from smoothmark_shared.settings import DeviceSettings, Settings

NO_REFERENCE = "none"
MAX_BATCH_SIZE = 256
MAX_TEMPERATURE = 2  # The limit of OpenAI's API.


class AttackerSettings(DeviceSettings):
    reference: str = Field(
        defaults.REFERENCE,
        description=f"The attacker's own model, or {NO_REFERENCE}. Most attacks need the endpoint's tokenizer.",
    )
    tokenizer: str | None = Field(None, description="The endpoint's tokenizer. Default: the reference's.")
    seed: int = Field(0, description="The attacker's random seed.")
    max_queries: int | None = Field(None, ge=0, description="The query budget of a run, including resumed runs.")

    @field_validator("reference", mode="before")
    @classmethod
    def _normalize_reference(cls, value: Any) -> Any:
        return NO_REFERENCE if value is None else value

    @property
    def has_reference(self) -> bool:
        return self.reference != NO_REFERENCE


class EndpointSettings(AttackerSettings):
    url: str = Field(
        defaults.URL, description="An endpoint that you run or may test, ending in /v1. Its key is OPENAI_API_KEY."
    )
    model: str | None = Field(None, description="The endpoint's name for its model. Default: the first listed.")
    api: Literal["auto", "completions", "chat"] = Field("auto", description="Which of the endpoint's APIs to use.")
    dialect: Literal["auto", "smoothmark", "openai", "vllm", "sglang", "llama-server", "ollama", "tgi"] = Field(
        "auto", description="The server implementation; auto detects it."
    )
    top_logprobs: int | None = Field(None, ge=1, description="Use fewer logprobs than the endpoint offers.")
    timeout: float = Field(300, gt=0, description="Seconds to wait for a response.")
    patience: float = Field(120, ge=0, description="Seconds to keep retrying a request.")


class ContextSettings(Settings):
    context_width: int | None = Field(
        None, ge=0, le=16, description="Previous tokens that the watermark hashes. Default: detected."
    )


class PaperSettings(Settings):
    prefixes: int | None = Field(
        None, ge=1, description="Prefix count for Equation 3. Default: 100, or 16 per context."
    )
    position: Literal["standard", "rank"] = Field("standard", description="How Equation 3 computes a token's position.")
    prefix_source: Literal["other", "permute"] = Field("other", description="Equation 3's prefixes for a context.")
    offset: float | None = Field(None, description="Fix the constant in Equation 5.")


class KeySearchSettings(Settings):
    max_seeds: int = Field(
        2**32,
        ge=0,
        description="For key-search: seeds to try beyond published and short keys. 0 skips the long search.",
    )


class GenerationSettings(Settings):
    max_tokens: int = Field(200, ge=1, description="The maximum number of tokens in each text.")
    reasoning_tokens: int = Field(
        1024, ge=0, description="The tokens that a reasoning model may spend before its answer, beyond --max-tokens."
    )
    system: str | None = Field(None, description="The system prompt, unless a row has its own. It implies --chat.")
    temperature: float = Field(
        1, ge=0, le=MAX_TEMPERATURE, description="The sampling temperature, unless a row has its own."
    )
    top_p: float = Field(defaults.TOP_P, gt=0, le=1, description="Sample from the likeliest tokens with this mass.")
    ignore_eos: bool = Field(False, description="Continue generating after the end-of-text token.")
    chat: bool = Field(False, description="Apply the chat template to each prompt.")


class AttackerVisibleSettings(KeySearchSettings, PaperSettings, ContextSettings, GenerationSettings, AttackerSettings):
    """The only settings that an audit passes to the attacker, apart from the URL."""


class InferenceSettings(KeySearchSettings, PaperSettings, ContextSettings, EndpointSettings):
    method: str = Field("calibrated", description=f"One of {', '.join(METHODS.names)}.")
    context: str = Field("It was one of the", description="For Equation 3: the text whose last tokens are kept.")
    one_by_one: bool = Field(False, description="Allow full distributions that cost one or more queries per token.")


class AttackSettings(GenerationSettings, InferenceSettings):
    batch_size: int = Field(16, ge=1, le=MAX_BATCH_SIZE, description="The number of texts generated together.")
    inference: Path | None = Field(None, description="The --out of an earlier infer or generate.")


# These fields may change when a run is resumed.
OPERATIONAL_FIELDS = {"max_queries", "max_seeds", "timeout", "patience", "device", "backend"}
