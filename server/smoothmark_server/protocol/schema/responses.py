"""The request body of `/v1/responses`, which only the guard accepts. It follows the `openai` SDK's types and vLLM's."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Discriminator, Field, Tag, model_validator

from smoothmark_server.protocol.schema.base import OBJECT, TEXT, FailFastList, RequestBody, TextOrList
from smoothmark_server.protocol.schema.messages import CacheControl, PromptCacheOptions
from smoothmark_server.protocol.schema.requests import (
    ChatBody,
    CompletionBody,
    LogprobCount,
    PositiveCount,
    SamplingBody,
    TemplateOptions,
)

INCLUDE_LOGPROBS = "message.output_text.logprobs"
TOOL_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")

# The upstream runs these tools itself. Their options and recorded calls do not affect sampling, and are not validated.
HostedToolType = Literal["web_search", "web_search_preview", "file_search", "code_interpreter", "mcp"]
HostedItemType = Literal["web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools"]
HOSTED_TYPES = (*get_args(HostedToolType), *get_args(HostedItemType))
ItemType = Literal[
    "message",
    "reasoning",
    "item_reference",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    HostedItemType,
]
IncludedData = Literal[
    "message.output_text.logprobs",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.results",
    "web_search_call.action.sources",
    "file_search_call.results",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
]


class _ToolOrItem(RequestBody):
    async_: bool | None = None  # The SDK's `model_dump` writes this name, and its requests write `async`.

    @model_validator(mode="before")
    @classmethod
    def _remove_unvalidated_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("type") in HOSTED_TYPES:
            # vLLM renders any item that has a role as a message, so these fields are still validated.
            return {name: data[name] for name in ("type", "role", "content") if name in data}
        return {name: value for name, value in data.items() if name != "async"}


class ItemPart(RequestBody):
    type: Literal["input_text", "output_text", "refusal", "input_image", "input_file", "summary_text", "reasoning_text"]
    text: str | None = None
    refusal: str | None = None
    detail: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    file_id: str | None = None
    file_url: str | None = None
    filename: str | None = None
    prompt_cache_breakpoint: PromptCacheOptions | None = None
    cache_control: CacheControl | None = None
    # Output parts have these fields, and clients send them back as history.
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


class InputItem(_ToolOrItem):
    type: ItemType | None = None  # A message or an item reference may omit it.
    id: str | None = None
    status: Literal["in_progress", "completed", "incomplete"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: TextOrList[ItemPart] | None = None
    phase: str | None = None
    summary: FailFastList[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    caller: dict[str, Any] | None = None
    created_by: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    parsed_arguments: Any = None
    input: str | None = None
    output: TextOrList[ItemPart] | None = None

    @property
    def chat_role(self) -> str:
        """The role of the chat message into which a server converts this item."""
        if self.type in TOOL_OUTPUT_TYPES and self.role is None:
            return "tool"
        return self.role if self.role and self.type in (None, "message") else "assistant"


class CustomToolFormat(RequestBody):
    type: Literal["text"]  # The other type is a grammar, which can force any text.


class ResponsesTool(_ToolOrItem):
    type: Literal["function", "custom", HostedToolType]
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None  # Describes the tool's result, and does not constrain decoding.
    format: CustomToolFormat | None = None
    allowed_callers: FailFastList[str] | None = None
    defer_loading: bool | None = None


class ToolOrNamespace(ResponsesTool):
    type: Literal["function", "custom", "namespace", HostedToolType]  # type: ignore[assignment]
    tools: FailFastList[ResponsesTool] | None = None


class ToolReference(RequestBody):
    type: Literal["function", "custom", HostedToolType]
    name: str | None = None
    server_label: str | None = None


class ToolSelection(ToolReference):
    type: Literal["function", "custom", "allowed_tools", HostedToolType]  # type: ignore[assignment]
    mode: Literal["auto", "required"] | None = None
    tools: FailFastList[ToolReference] | None = None


ResponsesToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag(TEXT)] | Annotated[ToolSelection, Tag(OBJECT)],
    Discriminator(lambda choice: OBJECT if isinstance(choice, dict) else TEXT),
]


class TextFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # `schema` is a method of pydantic's models.


class TextOptions(RequestBody):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(RequestBody):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: str | None = None


class ResponsesBody(SamplingBody):
    input: TextOrList[InputItem]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: PositiveCount | None = None
    include: FailFastList[IncludedData] | None = None
    top_logprobs: LogprobCount | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: FailFastList[ToolOrNamespace] | None = None
    tool_choice: ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: PositiveCount | None = None
    background: bool | None = None
    store: bool | None = None
    service_tier: str | None = None
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: TemplateOptions | None = None
    # Servers ignore these fields on this route, so they must not satisfy a rule.
    max_tokens: None = None
    n: None = None
    response_format: None = None

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs or (0 if INCLUDE_LOGPROBS in (self.include or ()) else None)


GenerationBody = CompletionBody | ChatBody | ResponsesBody
