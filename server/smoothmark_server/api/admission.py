"""Converting a request body to engine sequences, or rejecting it with an error that names the parameter."""

from itertools import takewhile

import numpy as np

from smoothmark_server.api.unsupported import refuse_unsupported, to_template_message
from smoothmark_server.engine.engine import Engine
from smoothmark_server.engine.sequence import SamplingParams, SequenceState
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.rules import enforce_rules
from smoothmark_server.protocol.schema.messages import ConversationBody
from smoothmark_server.protocol.schema.requests import ChatBody, CompletionBody
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.sampling import create_rng
from smoothmark_shared.wire import ALL_LOGPROBS

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default.
# Each limit corresponds to a response of about 50 MB.
MAX_JSON_LOGPROBS = 1 << 20
MAX_PACKED_LOGPROBS = 1 << 23


class RequestAdmission:
    def __init__(self, engine: Engine) -> None:
        self._settings, self._vocabulary = engine.settings, engine.vocabulary
        self._seed_rng = None if engine.settings.seed is None else create_rng(engine.settings.seed)
        self.max_length = engine.runner.max_length
        self._max_characters = self.max_length * max(map(len, engine.vocabulary.token_bytes))

    def admit_completion(self, body: CompletionBody) -> list[SequenceState]:
        prompts = body.prompt_list
        self._check_request(body, len(prompts))
        prompts = self._encode_texts(prompts) if isinstance(prompts[0], str) else list(map(self._prepare_ids, prompts))
        if not all(prompts):
            raise ApiError("must not be empty", "prompt")
        default_tokens = max(DEFAULT_COMPLETION_TOKENS, self._settings.min_reply_tokens, body.min_tokens or 0)
        max_tokens = default_tokens if body.max_tokens is None else body.max_tokens
        return self._create_sequences(body, prompts, "prompt", max_tokens)

    def admit_chat(self, body: ChatBody) -> list[SequenceState]:
        self._check_request(body, 1)
        if body.max_tokens == 0 or len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("must be at least 1, and equal max_completion_tokens if both are set", "max_tokens")
        prompt = self.encode_conversation(body)
        default_tokens = max(1, self._settings.min_reply_tokens, self.max_length - len(prompt))
        max_tokens = body.max_completion_tokens or body.max_tokens or default_tokens
        return self._create_sequences(body, [prompt], "messages", max_tokens)

    def encode_conversation(self, body: ConversationBody) -> list[int]:
        """Apply the chat template, and return the prompt's token ids."""
        messages = [to_template_message(index, message) for index, message in enumerate(body.messages)]
        continue_final = bool(body.continue_final_message)
        if continue_final and (len(messages) < 2 or messages[-1]["role"] != "assistant"):
            raise ApiError("requires several messages, the last with the role assistant", "continue_final_message")
        if body.add_generation_prompt is continue_final:
            raise ApiError("must be the opposite of continue_final_message", "add_generation_prompt")
        self._check_length(sum(len(message["content"]) for message in messages), self._max_characters, "messages")
        try:
            return self._vocabulary.encode_chat(messages, continue_final=continue_final)
        except InputError as error:
            raise ApiError(str(error), "messages") from error

    def check_model(self, model: str | None) -> None:
        if model not in (None, self._settings.model):
            message = f"this server has only {self._settings.model!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def check_token_ids(self, token_ids: list[int], param: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._vocabulary.size:
            raise ApiError(f"token ids must be from 0 to {self._vocabulary.size - 1}", param)

    def _check_request(self, body: CompletionBody | ChatBody, prompt_count: int) -> None:
        self.check_model(body.model)
        enforce_rules(self._settings, body, self._vocabulary.size)
        refuse_unsupported(body)
        if (body.n or 1) > self._settings.max_n:
            raise ApiError(f"must be at most {self._settings.max_n}", "n")
        if prompt_count * (body.n or 1) > self._settings.max_batch:
            raise ApiError(f"the number of prompts times n must be at most {self._settings.max_batch}", "prompt")

    def _check_length(self, length: int, limit: int, param: str) -> None:
        if length > limit:
            message = f"exceeds the context length of {self.max_length} tokens"
            raise ApiError(message, param, code="context_length_exceeded")

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        self._check_length(max(map(len, texts)), self._max_characters, "prompt")
        # As in OpenAI's API, an empty prompt means the start of a document.
        return [ids or sorted(self._vocabulary.end_ids)[:1] for ids in self._vocabulary.encode_all(texts)]

    def _prepare_ids(self, token_ids: list[int]) -> list[int]:
        """Validate a prompt of token ids, and apply the `canonical_prompts` setting."""
        self._check_length(len(token_ids), self.max_length, "prompt")
        self.check_token_ids(token_ids, "prompt")
        if self._settings.canonical_prompts == "off":
            return token_ids
        special_prefix = list(takewhile(self._vocabulary.special_ids.__contains__, token_ids))
        text = self._vocabulary.decode(token_ids[len(special_prefix) :])
        # SentencePiece prepends a space to the first word, and would prepend a second one when retokenizing.
        encodings = self._vocabulary.encode_all([text, text.removeprefix(" ")], as_prompt=False)
        lossless_encodings = (ids for ids in encodings if self._vocabulary.decode(ids) == text)
        canonical_ids = special_prefix + next(lossless_encodings, encodings[0])
        if canonical_ids != token_ids and (self._settings.canonical_prompts == "refuse" or not canonical_ids):
            raise ApiError("the token ids are not the canonical tokenization of their text", "prompt")
        return canonical_ids

    def _create_sequences(
        self, body: CompletionBody | ChatBody, prompts: list[list[int]], param: str, max_tokens: int
    ) -> list[SequenceState]:
        """Return `n` sequences for each prompt. `param` is the field that an error about the prompts names."""
        prompt_length, n = max(map(len, prompts)), body.n or 1
        if prompt_length + max_tokens > self.max_length:
            message = f"length {prompt_length} + max_tokens {max_tokens} exceeds the context length {self.max_length}"
            raise ApiError(message, param, code="context_length_exceeded")
        if self._vocabulary.tokenizer_size > self._vocabulary.size:  # A text can contain a token without an embedding.
            self.check_token_ids(list(map(max, prompts)), param)
        params = self._build_sampling_params(body, max_tokens)
        if params.full_logprobs and params.logprobs != self._vocabulary.size:
            raise ApiError("base64 encodes the full vocabulary, so logprobs must be -1", "logprobs_format")
        position_count = n * sum(max_tokens + (len(prompt) if params.echo else 0) for prompt in prompts)
        limit = MAX_PACKED_LOGPROBS if params.full_logprobs else MAX_JSON_LOGPROBS
        if position_count * (params.logprobs or 0) > limit:
            raise ApiError(f"a response holds at most {limit} logprobs; request fewer tokens or prompts", "logprobs")
        seed = int(self._seed_rng.integers(2**62)) if body.seed is None and self._seed_rng else body.seed
        return [SequenceState(index, prompts[index // n], params, seed) for index in range(len(prompts) * n)]

    def _build_sampling_params(self, body: CompletionBody | ChatBody, max_tokens: int) -> SamplingParams:
        if (body.min_tokens or 0) > max_tokens:
            raise ApiError("must not exceed max_tokens", "min_tokens")
        logit_bias = body.logit_bias or {}
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=max(body.min_tokens or 0, self._settings.min_reply_tokens),
            temperature=1.0 if body.temperature is None else body.temperature,
            top_p=1.0 if body.top_p is None else body.top_p,
            top_k=max(body.top_k or 0, 0),
            min_p=body.min_p or 0.0,
            bias_ids=self._parse_bias_ids(logit_bias),
            bias_values=np.array(list(logit_bias.values()), np.float64),
            presence_penalty=body.presence_penalty or 0.0,
            frequency_penalty=body.frequency_penalty or 0.0,
            repetition_penalty=body.repetition_penalty or 1.0,
            is_watermarked=not (body.opt_out_field or (self._settings.unmarked_greedy and body.temperature == 0)),
            unwatermarked_tokens=self._settings.unmarked_tokens,
            logprobs=self._vocabulary.size if body.logprob_count == ALL_LOGPROBS else body.logprob_count,
            full_logprobs=body.logprobs_format == "base64",
            echo=isinstance(body, CompletionBody) and bool(body.echo),
            stop=tuple(body.stop_strings),
            ignore_eos=bool(body.ignore_eos),
            stream=bool(body.stream),
        )

    def _parse_bias_ids(self, logit_bias: dict[str, float]) -> np.ndarray:
        try:
            token_ids = list(map(int, logit_bias))
        except ValueError:
            raise ApiError("keys must be token ids", "logit_bias") from None
        self.check_token_ids(token_ids, "logit_bias")
        if len(set(token_ids)) < len(token_ids):
            raise ApiError("contains a duplicate token id", "logit_bias")
        return np.array(token_ids, np.int64)
