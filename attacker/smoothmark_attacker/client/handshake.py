"""The handshake: negotiate a request format that the endpoint accepts, and verify its tokenizer."""

import re

from smoothmark_attacker.client.chat_template import (
    DEFAULT_USER_PROMPT,
    ChatTemplate,
    Conversation,
    build_user_messages,
)
from smoothmark_attacker.client.endpoint import CompletionRequest, Endpoint, RequestPrompt, TokenIds
from smoothmark_attacker.client.parsing import CompletionOutput
from smoothmark_attacker.errors import EndpointError, RequestRefused, TokenizerMismatch

# Tokenizers differ most on digits, long words, double spaces and other scripts.
SAMPLE_TEXT = "In 1987 the naïve  antidisestablishmentarians paid $12,345.678 for 你好 and for one of the"
INVALID_REQUEST_STATUSES = (400, 422)
MAX_MIN_REPLY_TOKENS = 1024  # A larger number in an error message is not a lower bound on max_tokens.


def perform_handshake(endpoint: Endpoint, api: str) -> TokenIds:
    """Select the completions or chat API according to `api`, and return a prefix that the selected API accepts."""
    vocabulary = endpoint.vocabulary
    endpoint.chat_template = endpoint.baseline_logprobs = None  # Reset the results of any previous handshake.
    prefers_chat = api == "auto" and not endpoint.accepts_token_ids and vocabulary.has_chat_template
    if api != "chat" and not prefers_chat:
        try:
            return _negotiate_completions(endpoint)
        except RequestRefused as refusal:
            # The model is missing, not the API.
            if api == "completions" or "does not exist" in refusal.message:
                raise
            if not vocabulary.has_chat_template:
                raise EndpointError(
                    f"{refusal}; chat would need a --tokenizer or a reference with a chat template"
                ) from None
            endpoint.extension_fields = endpoint.dialect.extensions
    return _negotiate_chat(endpoint)


def try_completion(endpoint: Endpoint, request: CompletionRequest) -> CompletionOutput | None:
    """Return the first output of `request`, or None if the endpoint rejects it."""
    try:
        return endpoint.request_completions(request)[0]
    except RequestRefused:
        return None


def build_tokenizer_mismatch_error(endpoint: Endpoint) -> EndpointError:
    return TokenizerMismatch(
        f"{endpoint.vocabulary.name} has another tokenizer than {endpoint.model}; pass the served model as --tokenizer"
    )


def supports_continuation(endpoint: Endpoint, prefix: TokenIds) -> bool:
    """Return whether the endpoint continues a final assistant message.

    A server that ignores the continuation fields closes the message instead, which changes `usage.prompt_tokens`.
    """
    if not endpoint.chat_template:
        return True
    if endpoint.dialect.continuation_fields is None:
        return False
    continued_prefix = [*prefix, *endpoint.vocabulary.encode("It is", as_prompt=False)]
    output = try_completion(endpoint, CompletionRequest([continued_prefix]))
    return output is not None and output.prompt_tokens in (
        0,
        len(endpoint.retokenize(continued_prefix)) + endpoint.chat_template.extra_tokens,
    )


def _negotiate_completions(endpoint: Endpoint) -> TokenIds:
    prefix = endpoint.vocabulary.encode(SAMPLE_TEXT)
    prompt_tokens = _request_first_output(endpoint, SAMPLE_TEXT).prompt_tokens
    if prompt_tokens and abs(prompt_tokens - len(prefix)) > 1:  # Servers differ in whether they add a start token.
        raise build_tokenizer_mismatch_error(endpoint)
    if endpoint.accepts_token_ids:
        # Split the last word into two tokens, which a server that retokenizes would merge.
        split_prefix = [*endpoint.vocabulary.encode(SAMPLE_TEXT[:-1]), endpoint.vocabulary.token_bytes.index(b"e")]
        output = try_completion(endpoint, CompletionRequest([split_prefix]))
        endpoint.accepts_token_ids = output is not None and not 0 < output.prompt_tokens < len(split_prefix)
    if endpoint.max_prompts > 1 and not try_completion(endpoint, CompletionRequest([prefix, prefix])):
        endpoint.max_prompts = 1
    return prefix


def _negotiate_chat(endpoint: Endpoint) -> TokenIds:
    endpoint.chat_template = template = ChatTemplate(endpoint.vocabulary)
    conversation = Conversation(build_user_messages(SAMPLE_TEXT))
    prefix = conversation.encode_tokens(endpoint.vocabulary)
    prompt_tokens = _request_first_output(endpoint, conversation).prompt_tokens
    if prompt_tokens and prompt_tokens != len(prefix):
        # A different template or system prompt adds a constant token count to every request. A different tokenizer does
        # not.
        template.extra_tokens = prompt_tokens - len(prefix)
        conversation = Conversation(build_user_messages(DEFAULT_USER_PROMPT))
        if (
            endpoint.request_completions(CompletionRequest([conversation]))[0].prompt_tokens
            != len(conversation.encode_tokens(endpoint.vocabulary)) + template.extra_tokens
        ):
            raise build_tokenizer_mismatch_error(endpoint)
    return prefix


def _request_first_output(endpoint: Endpoint, prompt: RequestPrompt) -> CompletionOutput:
    """After each rejection, adopt the minimum max_tokens that the error names, or drop non-OpenAI fields."""
    while True:
        try:
            return endpoint.request_completions(CompletionRequest([prompt]))[0]
        except RequestRefused as refusal:
            if refusal.status not in INVALID_REQUEST_STATUSES:
                raise
            if min_tokens := _parse_min_reply_tokens(refusal.message, endpoint.min_reply_tokens):
                endpoint.min_reply_tokens = min_tokens
            elif endpoint.extension_fields:
                retained_fields = {
                    name: value for name, value in endpoint.extension_fields.items() if name not in refusal.message
                }
                endpoint.extension_fields = retained_fields if retained_fields != endpoint.extension_fields else {}
            else:
                raise


def _parse_min_reply_tokens(message: str, rejected_max_tokens: int) -> int | None:
    numbers = map(int, re.findall(r"\b\d{1,9}\b", message)) if re.search(r"max_\w*tokens", message) else ()
    return min((number for number in numbers if rejected_max_tokens < number <= MAX_MIN_REPLY_TOKENS), default=None)
