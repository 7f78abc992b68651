"""The request body of each route."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator
from pydantic.json_schema import SkipJsonSchema

from smoothmark_server.protocol.schema.base import (
    ID_LISTS,
    LIST,
    OBJECT,
    TEXT,
    TEXTS,
    FailFastList,
    RequestBody,
    TextOrList,
)
from smoothmark_server.protocol.schema.messages import (
    MAX_MESSAGES,
    ChatMessage,
    ConversationBody,
    PromptCacheOptions,
    Tool,
)
from smoothmark_shared.wire import ALL_LOGPROBS, MAX_BIAS

MAX_STOPS = 64  # OpenAI allows 4, but lm-evaluation-harness sends more. Each is searched for after every token.
MAX_STOP_CHARACTERS = 256
MAX_COUNT = 2**31 - 1  # An upstream written in C may truncate to 32 bits, and parse a top_k of 2³² + 1 as 1.
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

PenaltyValue = Annotated[float, Field(ge=-2, le=2)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
TokenCount = Annotated[int, Field(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_COUNT)]
LogprobCount = Annotated[int, Field(ge=ALL_LOGPROBS, le=MAX_COUNT)]


def _get_prompt_tag(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return TEXT
    first_item = prompt[0] if prompt else 0
    return TEXTS if isinstance(first_item, str) else ID_LISTS if isinstance(first_item, list) else LIST


PromptField = Annotated[
    Annotated[str, Tag(TEXT)]
    | Annotated[FailFastList[str], Tag(TEXTS)]
    | Annotated[FailFastList[int], Tag(LIST)]
    | Annotated[FailFastList[FailFastList[int]], Tag(ID_LISTS)],
    Discriminator(_get_prompt_tag),
]
ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag(TEXT)] | Annotated[Tool, Tag(OBJECT)],
    Discriminator(lambda choice: OBJECT if isinstance(choice, dict) else TEXT),
]


class StreamOptions(RequestBody):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class WatermarkToggle(RequestBody):
    enabled: bool | None = None


class ResponseFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class TemplateOptions(RequestBody):
    enable_thinking: bool | None = None
    thinking: bool | None = None
    clear_thinking: bool | None = None
    preserve_thinking: bool | None = None
    reasoning_effort: str | None = None


class SamplingBody(RequestBody):
    model: str | None = None
    max_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: UnitInterval | None = None
    top_k: Annotated[int, Field(ge=-1, le=MAX_COUNT)] | None = None  # 0 and -1 both disable it.
    min_p: UnitInterval | None = None
    n: PositiveCount | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: TextOrList[str] | None = None
    stop_token_ids: Annotated[FailFastList[TokenCount], Field(max_length=MAX_STOPS)] | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1, le=MAX_COUNT)] | None = None
    cache_salt: str | None = None
    logit_bias: (
        Annotated[dict[str, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]], Field(fail_fast=True)] | None
    ) = None
    presence_penalty: PenaltyValue | None = None
    frequency_penalty: PenaltyValue | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None  # Keeps logits finite.
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprobs_format: Literal["json", "base64"] | None = None
    # These fields are the caller's metadata. They do not change the response in OpenAI's API either.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    metadata: dict[str, Any] | None = None
    # vLLM's and SGLang's opt-out fields. The public schema omits them, so that it does not reveal the watermark.
    watermarking: SkipJsonSchema[bool | None] = None
    watermark: SkipJsonSchema[WatermarkToggle | None] = None

    @field_validator("stop")
    @classmethod
    def _validate_stop(cls, stop: str | list[str] | None) -> str | list[str] | None:
        stops = _to_list(stop)
        if len(stops) > MAX_STOPS:
            raise ValueError(f"at most {MAX_STOPS} stop strings are allowed")
        if not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in stops):
            raise ValueError(f"a stop string must have from 1 to {MAX_STOP_CHARACTERS} characters")
        return stop

    @property
    def stop_strings(self) -> list[str]:
        return _to_list(self.stop)

    @property
    def token_limits(self) -> dict[str, int]:
        """The request's limits on the output length, by field name."""
        return {name: limit for name in TOKEN_LIMIT_FIELDS if (limit := vars(self).get(name)) is not None}

    @property
    def opt_out_field(self) -> str | None:
        """The name of the field that disables the watermark in this request, if any."""
        if self.watermarking is False:
            return "watermarking"
        return "watermark" if self.watermark and self.watermark.enabled is False else None


class CompletionBody(SamplingBody):
    prompt: PromptField | None  # As in OpenAI's API, null means the start of a document.
    logprobs: LogprobCount | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: PositiveCount | None = None

    @property
    def logprob_count(self) -> int | None:
        """The requested number of top logprobs. With 0, the sampled token's logprob is still returned."""
        return self.logprobs

    @property
    def prompt_list(self) -> list[Any]:
        """The prompts as a list, of either strings or lists of token ids."""
        if self.prompt is None:
            return [""]
        return [self.prompt] if _get_prompt_tag(self.prompt) in (TEXT, LIST) else list(self.prompt)


class ChatBody(SamplingBody, ConversationBody):
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tools: FailFastList[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    store: bool | None = None
    service_tier: str | None = None
    modalities: FailFastList[Literal["text"]] | None = None
    verbosity: str | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateOptions | None = None

    @property
    def logprob_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class TokenizeBody(ConversationBody):
    model: str | None = None
    prompt: str | None = None
    messages: FailFastList[ChatMessage] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool = True


class DetokenizeBody(RequestBody):
    model: str | None = None
    tokens: FailFastList[int]


def _to_list(stop: str | list[str] | None) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []
