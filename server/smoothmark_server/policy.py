"""The defenses: settings that limit what the API accepts and reveals."""

from typing import Literal

from pydantic import Field

from smoothmark_shared import defaults
from smoothmark_shared.settings import Settings

LogprobsMode = Literal["processed", "unbiased", "raw", "off"]


class RequestRules(Settings):
    """The defenses that depend only on the request, so that both the server and the guard can enforce them."""

    max_logprobs: int = Field(
        defaults.MAX_LOGPROBS, ge=-1, description="The maximum top-K; -1 for the full vocabulary."
    )
    max_logit_bias: int = Field(
        defaults.MAX_LOGIT_BIAS, ge=0, description="Maximum entries per request; 0 disables it."
    )
    chat_only: bool = Field(False, description="Disable /v1/completions.")
    no_continue: bool = Field(False, description="Refuse to continue a prefilled assistant message.")
    no_token_prompts: bool = Field(False, description="Refuse prompts of token ids.")
    allow_opt_out: bool = Field(False, description="Let a request disable the watermark, as vLLM and SGLang do.")
    min_reply_tokens: int = Field(0, ge=0, description="The minimum completion length, in tokens.")
    min_temperature: float = Field(0, ge=0, le=1, description="Refuse a lower temperature.")
    min_top_p: float = Field(0, ge=0, le=1, description="Refuse a lower top_p.")
    min_top_k: int = Field(1, ge=1, description="Refuse a top_k that keeps fewer tokens.")
    max_min_p: float = Field(1, ge=0, le=1, description="Refuse a higher min_p.")

    @property
    def offers_logprobs(self) -> bool:
        return True


class ApiPolicy(RequestRules):
    """Adds the defenses and simulated weaknesses that require the model or its tokenizer."""

    logprobs_mode: LogprobsMode = Field("processed", description="Which processing stages logprobs include.")
    logprobs_decimals: int | None = Field(None, ge=0, le=9, description="Round logprobs to this many decimals.")
    logprobs_noise: float = Field(0, ge=0, description="The standard deviation of Gaussian noise on logprobs.")
    canonical_prompts: Literal["off", "refuse", "normalise"] = Field(
        "off", description="How to handle token ids that are not the canonical tokenization of their text."
    )
    unmarked_greedy: bool = Field(False, description="Apply no watermark at temperature 0, as vLLM does.")
    unmarked_tokens: int = Field(0, ge=0, description="Apply no watermark to this many leading output tokens.")
    rate_limit: float | None = Field(None, gt=0, description="Requests per second, for each API key.")
    quota: int | None = Field(None, ge=0, description="Queries per quota period, for each API key.")
    quota_period: float = Field(86_400, gt=0, description="The length of a quota period, in seconds.")

    @property
    def offers_logprobs(self) -> bool:
        return self.logprobs_mode != "off"
