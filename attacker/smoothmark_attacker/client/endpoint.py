"""The client for an OpenAI-style endpoint. A prompt is a token prefix, a text or a conversation."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from smoothmark_attacker.client.chat_template import ChatTemplate, Conversation
from smoothmark_attacker.client.dialects import detect_dialect
from smoothmark_attacker.client.parsing import CompletionOutput, PositionLogprobs, ResponseParser
from smoothmark_attacker.client.token_strings import TokenIdResolver
from smoothmark_attacker.client.transport import MAX_CONNECTIONS, HttpRequest, JsonBody, Transport
from smoothmark_attacker.errors import ContentFiltered, EndpointError, RequestRefused
from smoothmark_attacker.settings import MAX_BATCH_SIZE
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.wire import ALL_LOGPROBS, MAX_BIAS

TokenIds = Sequence[int]
RequestPrompt = TokenIds | str | Conversation
MAX_PROMPT_TOKENS = 32_768  # The maximum number of prompt tokens per HTTP request.
QUOTED_CHARACTERS = 60  # The length of a prompt excerpt in an error message.
SEED_RANGE = 2**31  # llama-server and Ollama store the seed in 32 bits.
MIN_DOMINANT_BIAS = MAX_BIAS / 2  # Tokens with at least this bias displace all unbiased tokens from the top K.


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    """Prompts that share sampling settings and a logit bias, and are sampled independently.

    The client splits them into as many HTTP requests as needed. A `Conversation` always uses the chat API.
    """

    prefixes: Sequence[RequestPrompt]
    bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    seed: int = 0
    max_tokens: int = 1
    temperature: float = 1
    top_p: float = 1
    ignore_eos: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)  # Additional fields for the request body.


class Endpoint:
    """An endpoint and its tokenizer, `vocabulary`. It needs no reference model.

    The limits start at the dialect's defaults, and the handshake corrects them.
    """

    def __init__(self, transport: Transport, vocabulary: Vocabulary, model: str | None, dialect: str = "auto") -> None:
        self._transport, self.start_ids = transport, vocabulary.encode("")
        self.set_vocabulary(vocabulary)
        try:
            card = transport.send_request(HttpRequest("models", partial(_select_model_card, model)))
        except RequestRefused:
            raise EndpointError(f"{transport.url}/models lists no model; --url should end in /v1") from None
        self.model: str = model or card["id"]
        self.max_length: int = card.get("max_model_len") or vocabulary.max_length
        self.dialect = detect_dialect(card, dialect)
        self.extension_fields, self.max_prompts = self.dialect.extensions, self.dialect.max_prompts
        self.accepts_token_ids = self.dialect.accepts_token_ids
        # If max_tokens is below this, the longer completion is billed and then truncated by the client.
        self.min_reply_tokens = 1
        self.chat_template: ChatTemplate | None = None
        # Logprobs from capability discovery, which are compared later to detect a change of key or model.
        self.baseline_logprobs: tuple[CompletionRequest, PositionLogprobs] | None = None
        self._extra_fields: Mapping[str, Any] = {}
        self._executor = ThreadPoolExecutor(MAX_BATCH_SIZE)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.token_resolver = vocabulary, TokenIdResolver(vocabulary)
        self._parser = ResponseParser(vocabulary, self.token_resolver)

    def request_completions(self, request: CompletionRequest) -> list[CompletionOutput]:
        """Return one output for each prompt of `request`."""
        return self.request_all([request])[0]

    def request_all(
        self, requests: Sequence[CompletionRequest], max_connections: int = MAX_CONNECTIONS
    ) -> list[list[CompletionOutput]]:
        """Return outputs indexed as [request][prompt], using at most `max_connections` concurrent HTTP requests."""
        batches = [
            (request_index, batch)
            for request_index, request in enumerate(requests)
            for batch in self._split_request(request)
        ]
        batch_outputs: list[list[CompletionOutput]] = [[] for _ in batches]
        queue = iter(range(len(batches)))

        def send_batches() -> None:
            try:
                for index in queue:
                    batch_outputs[index] = self._send_batch(batches[index][1])
            finally:
                deque(queue, maxlen=0)  # Drain the queue, so that nothing is sent after a failure or Ctrl-C.

        futures = [self._executor.submit(send_batches) for _ in range(min(max_connections, len(batches)) - 1)]
        send_batches()
        for future in futures:
            future.result()
        outputs: list[list[CompletionOutput]] = [[] for _ in requests]
        for (request_index, _), completed in zip(batches, batch_outputs, strict=True):
            outputs[request_index] += completed
        return outputs

    def with_request_fields(self, fields: Mapping[str, Any]) -> Self:
        """Return a copy of the endpoint that adds `fields` to every request body."""
        endpoint = copy(self)
        endpoint._extra_fields = fields
        return endpoint

    def retokenize(self, prefix: TokenIds) -> list[int]:
        """Return `prefix` as the endpoint tokenizes it. A prefix that is sent as text can have its tokens merged."""
        if self.chat_template:
            return self.chat_template.decode_conversation(prefix).encode_tokens(self.vocabulary)
        return list(prefix) if self.accepts_token_ids else self.vocabulary.encode(self._decode_prompt(prefix))

    def close(self) -> None:
        self._transport.closing.set()
        self._executor.shutdown(cancel_futures=True)

    def _split_request(self, request: CompletionRequest) -> Iterator[CompletionRequest]:
        """Yield batches that each fit in one HTTP request. A chat request holds one prompt."""
        prefixes = [prompt for prompt in request.prefixes if not isinstance(prompt, Conversation)]
        uses_chat = self.chat_template or len(prefixes) < len(request.prefixes)
        repeats_samples = self.dialect.shares_seed and len(set(map(tuple, prefixes))) < len(prefixes)
        token_limit = MAX_PROMPT_TOKENS // max([1, *map(len, prefixes)])
        batch_size = 1 if uses_chat or repeats_samples else max(1, min(self.max_prompts, token_limit))
        for start in range(0, len(request.prefixes), batch_size):
            yield replace(request, prefixes=request.prefixes[start : start + batch_size], seed=request.seed + start)

    def _send_batch(self, request: CompletionRequest) -> list[CompletionOutput]:
        prompt_count, body = len(request.prefixes), self._build_body(request)
        biased_ids = {token for token, bias in request.bias.items() if bias >= MIN_DOMINANT_BIAS}
        http_request = HttpRequest(
            "chat/completions" if "messages" in body else "completions",
            partial(self._parser.parse_outputs, prompt_count=prompt_count, biased_ids=biased_ids),
            body,
            self.dialect.transform_body,
            queries=prompt_count * body["max_tokens"],
            prompt_tokens=sum(len(self._encode_conversation(prompt)) for prompt in request.prefixes),
        )
        try:
            outputs = self._transport.send_request(http_request)
        except ContentFiltered as error:
            first_prompt = self._encode_conversation(request.prefixes[0])
            text = body["messages"][0]["content"] if "messages" in body else self._decode_prompt(first_prompt)
            raise ContentFiltered(f"{error}; the request's first prompt begins {text[:QUOTED_CHARACTERS]!r}") from None
        is_extended = body["max_tokens"] > request.max_tokens
        return [self._truncate_output(output, request.max_tokens) for output in outputs] if is_extended else outputs

    def _encode_conversation(self, prompt: RequestPrompt) -> TokenIds | str:
        """Return the token ids of a conversation, and any other prompt unchanged."""
        return prompt.encode_tokens(self.vocabulary) if isinstance(prompt, Conversation) else prompt

    def _get_conversation(self, prompt: RequestPrompt) -> Conversation | None:
        """Return the conversation to send for `prompt`, or None if it uses the completions API."""
        if isinstance(prompt, Conversation):
            return prompt
        if not self.chat_template:
            return None
        assert not isinstance(prompt, str)
        return self.chat_template.decode_conversation(prompt)

    def _truncate_output(self, output: CompletionOutput, max_tokens: int) -> CompletionOutput:
        if len(output.token_ids) <= max_tokens:
            return output
        ids, positions = output.token_ids[:max_tokens], output.positions[:max_tokens]
        text = self.vocabulary.decode([token for token in ids if token not in self.vocabulary.special_ids])
        return replace(output, text=text, positions=positions, is_stopped=False, token_ids=ids)

    def _decode_prompt(self, prefix: TokenIds | str) -> str:
        """Decode `prefix` without the start token and the leading space, if the tokenizer adds them again."""
        if isinstance(prefix, str):
            return prefix
        has_start_ids = list(prefix[: len(self.start_ids)]) == self.start_ids
        text = self.vocabulary.decode(prefix[len(self.start_ids) :] if has_start_ids else prefix)
        return self._preserve_last_token(text.removeprefix(" ") if self.token_resolver.adds_space else text, prefix)

    def _preserve_last_token(self, text: str, prefix: TokenIds) -> str:
        """Return `text`, extended if needed so that it tokenizes to the last token of `prefix`.

        Two trailing newlines can merge into one token, after which a model always generates a third. If appending that
        third newline restores the original last token, the model continues as it would have after `prefix`.
        """
        if len(prefix) < 2 or not self.vocabulary.decode(prefix[-2:]).isspace():
            return text
        candidates = (text, text + self.vocabulary.decode(prefix[-1:]))
        return next(
            (candidate for candidate in candidates if self.vocabulary.encode(candidate)[-1:] == [prefix[-1]]), text
        )

    def _build_body(self, request: CompletionRequest) -> JsonBody:
        """The replay cache is keyed by the serialized body, so reordering its keys would invalidate stored runs."""
        body = {
            "model": self.model,
            "max_tokens": max(request.max_tokens, self.min_reply_tokens),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "seed": request.seed % SEED_RANGE,
            **self.extension_fields,
            **self._extra_fields,
            **request.fields,
        }
        optional_fields = {
            "logit_bias": request.bias,
            "ignore_eos": bool(request.ignore_eos and self.extension_fields),
            "logprobs_format": "base64" if request.logprobs == ALL_LOGPROBS else None,
        }
        body |= {name: value for name, value in optional_fields.items() if value}
        if (conversation := self._get_conversation(request.prefixes[0])) is None:
            prefixes = list(map(self._encode_conversation, request.prefixes))
            prompts = prefixes if self.accepts_token_ids else list(map(self._decode_prompt, prefixes))
            body["prompt"] = prompts[0] if len(prompts) == 1 else prompts
            return body if request.logprobs is None else body | {"logprobs": request.logprobs}
        body["messages"] = conversation.messages
        if conversation.is_continuation:
            body |= self.dialect.continuation_fields or {}
        return body if request.logprobs is None else body | {"logprobs": True, "top_logprobs": request.logprobs}


def _select_model_card(model: str | None, model_list: Any) -> JsonBody:
    """Return the entry for `model`. If it is not listed, return the first entry, which still identifies the dialect."""
    cards = {card["id"]: card for card in model_list["data"]}
    return cards.get(model) or model_list["data"][0]
