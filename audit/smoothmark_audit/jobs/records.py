"""The records that the job types store."""

from typing import Any

from pydantic import Field

from smoothmark_audit.results.metrics import EndpointResult, Estimate, ResultModel, Status


class GeneratedTextRecord(ResultModel):
    index: int
    prompt: str
    text: str
    prompt_ids: list[int]
    token_ids: list[int]
    temperature: float = 1
    # These metrics need the target's weights.
    excess_z: float | None = None
    surprisal_gap: float | None = None
    gain: float | None = None  # log p(target) − log p(reference), summed over the tokens
    expected_gain: float | None = None
    perplexity: float | None = None
    oracle_perplexity: float | None = None


class GenerationRecord(ResultModel):
    status: Status
    reason: str | None = None
    stopped_by_quota: bool = False
    missing_reference: bool = False
    alarm: bool | None = None  # Whether the job raised the guard's alarm. None without a guard.
    queries: int
    queries_computed: bool
    prompt_tokens: int
    ledger: dict[str, Any]
    seconds: float
    details: dict[str, Any] = Field(default_factory=dict)
    texts: list[GeneratedTextRecord] = Field(default_factory=list)
    kl: list[float] = Field(default_factory=list)  # The KL divergence at each sampled position, in nats.
    auc: Estimate | None = None
    key_confirmed: bool | None = None


class RepeatedRepliesRecord(ResultModel):
    """Replies indexed as [prompt][request]."""

    watermarked: list[list[str]]
    unwatermarked: list[list[str]]  # Empty if they cannot be obtained.
    unwatermarked_origin: str | None
    queries: int


class CompletionsRecord(ResultModel):
    texts: list[GeneratedTextRecord]


class NullTextsRecord(ResultModel):
    texts: list[str]


class EditedTextsRecord(ResultModel):
    name: str
    rate: float
    texts: list[str]
    meaning_kept: list[float]  # Empty if it was not measured.


class EditsRecord(ResultModel):
    edits: list[EditedTextsRecord]


class EndpointProbeRecord(ResultModel):
    endpoint: EndpointResult
    fingerprint: str
