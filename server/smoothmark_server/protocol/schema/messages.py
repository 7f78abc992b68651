"""The schemas of chat messages and tools."""

from typing import Annotated, Any, Literal

from pydantic import Field

from smoothmark_server.protocol.schema.base import FailFastList, RequestBody, TextOrList

MAX_MESSAGES = 4096  # An agent adds two messages for each tool call.


class ImageUrl(RequestBody):
    url: str
    detail: str | None = None


class InputAudio(RequestBody):
    data: str
    format: str


class InputFile(RequestBody):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class PromptCacheOptions(RequestBody):
    """A caching hint for a request or a content part. It does not change the response."""

    mode: Literal["implicit", "explicit"] | None = None
    ttl: str | None = None
    prewarm: bool | None = None
    comparison_response_id: str | None = None


class CacheControl(RequestBody):
    """Anthropic's caching hint, which agents send to other providers too."""

    type: str
    ttl: str | None = None
    scope: str | None = None


class ContentPart(RequestBody):
    type: Literal["text", "refusal", "image_url", "input_audio", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None
    input_audio: InputAudio | None = None
    file: InputFile | None = None
    prompt_cache_breakpoint: PromptCacheOptions | None = None
    cache_control: CacheControl | None = None


class FunctionCall(RequestBody):
    name: str
    arguments: str
    parsed_arguments: Any = None  # Added by the SDK's `parse` method.
    provider_specific_fields: dict[str, Any] | None = None


class ToolCall(RequestBody):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] | None = None
    function: FunctionCall
    provider_specific_fields: dict[str, Any] | None = None


class ChatMessage(RequestBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOrList[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    # The SDK's response messages have these fields, and clients often send them back as history.
    tool_calls: FailFastList[ToolCall] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    annotations: list[Any] | None = None
    parsed: Any = None
    audio: None = None
    function_call: None = None
    # LiteLLM and OpenRouter add these fields.
    provider_specific_fields: dict[str, Any] | None = None
    reasoning_details: list[Any] | None = None
    thinking_blocks: list[Any] | None = None
    cache_control: CacheControl | None = None

    @property
    def text_content(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text or "" for part in self.content)
        return self.content or ""


class ConversationBody(RequestBody):
    messages: Annotated[FailFastList[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class FunctionDefinition(RequestBody):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(RequestBody):
    type: Literal["function"]
    function: FunctionDefinition
    cache_control: CacheControl | None = None
