"""Serializing sequences as OpenAI's response bodies and stream chunks."""

import codecs
import time
import uuid
from collections.abc import Sequence
from functools import cache
from typing import Any

from smoothmark_server.engine.sequence import SequenceState, TokenOutput
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.wire import TOKEN_ID_PREFIX, pack_logprobs

ResponseJson = dict[str, Any]


@cache
def _build_token_id_strings(vocab_size: int) -> list[str]:
    return [f"{TOKEN_ID_PREFIX}{token_id}" for token_id in range(vocab_size)]


class ResponseBuilder:
    """Tracks how much of each sequence has been sent. A non-streamed response is a single delta of every sequence."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, sequences: Sequence[SequenceState], n: int, vocabulary: Vocabulary, tokens_as_ids: bool) -> None:
        self.sequences, self._n, self._vocabulary = sequences, n, vocabulary
        self._token_strings = _build_token_id_strings(vocabulary.size) if tokens_as_ids else vocabulary.token_strings
        self._header = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": vocabulary.name}
        # These three are keyed by sequence index.
        self._sent_lengths: dict[int, tuple[int, int]] = {}  # The character count and the token count.
        self._text_offsets: dict[int, tuple[int, codecs.IncrementalDecoder]] = {}
        self._finished_indices: set[int] = set()

    def build_usage(self) -> dict[str, int]:
        prompt_tokens = sum(len(state.prompt_token_ids) for state in self.sequences[:: self._n] if state.has_started)
        completion_tokens = sum(len(sequence.outputs) for sequence in self.sequences)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "echo_tokens": sum(max(0, len(sequence.prompt_outputs) - 1) for sequence in self.sequences),
        }

    def build_response(self) -> ResponseJson:
        choices = list(map(self._build_choice, self.sequences))
        return {**self._header, "object": self.response_object, "choices": choices, "usage": self.build_usage()}

    def build_chunks(self) -> list[ResponseJson]:
        """Return a chunk for each sequence that has changed since the previous call."""
        return [
            {**self._header, "object": self.chunk_object, "choices": [self._build_choice(sequence)]}
            for sequence in self.sequences
            if sequence.index not in self._finished_indices
            and (sequence.finish_reason or len(sequence.outputs) > self._sent_lengths.get(sequence.index, (0, 0))[1])
        ]

    def build_usage_chunk(self) -> ResponseJson:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": self.build_usage()}

    def _build_choice(self, sequence: SequenceState) -> ResponseJson:
        """Return the part of `sequence` that has not been sent, and record it as sent."""
        finish_reason = sequence.finish_reason  # Read first: once it is set, the other attributes are final.
        is_first = sequence.index not in self._sent_lengths
        character_count, token_count = self._sent_lengths.get(sequence.index, (0, 0))
        text, outputs = sequence.text[character_count:], sequence.outputs[token_count:]
        self._sent_lengths[sequence.index] = (character_count + len(text), token_count + len(outputs))
        if finish_reason:
            self._finished_indices.add(sequence.index)
        content = self._build_content(sequence, is_first, text, outputs)
        return {"index": sequence.index, **content, "finish_reason": finish_reason}

    def _build_content(
        self, sequence: SequenceState, is_first: bool, text: str, outputs: list[TokenOutput]
    ) -> ResponseJson:
        raise NotImplementedError


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix, response_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _build_content(
        self, sequence: SequenceState, is_first: bool, text: str, outputs: list[TokenOutput]
    ) -> ResponseJson:
        params = sequence.params
        if is_first and params.echo:
            text, outputs = self._vocabulary.decode(sequence.prompt_token_ids) + text, sequence.prompt_outputs + outputs
        if params.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs: ResponseJson = {
            "tokens": [self._token_strings[output.token_id] for output in outputs],
            "token_logprobs": [output.logprob for output in outputs],
            "top_logprobs": list(map(self._build_top_logprobs, outputs)),
            "text_offset": [0] if params.max_tokens == len(outputs) == 1 else self._compute_offsets(sequence, outputs),
        }
        if params.full_logprobs:
            logprobs["packed"] = [
                None if output.full_logprobs is None else pack_logprobs(output.full_logprobs) for output in outputs
            ]
        return {"text": text, "logprobs": logprobs}

    def _build_top_logprobs(self, output: TokenOutput) -> dict[str, float] | None:
        if output.logprob is None:
            return None
        top_logprobs = dict(zip(map(self._token_strings.__getitem__, output.top_ids), output.top_logprobs, strict=True))
        top_logprobs.setdefault(self._token_strings[output.token_id], output.logprob)
        return top_logprobs

    def _compute_offsets(self, sequence: SequenceState, outputs: list[TokenOutput]) -> list[int]:
        """Return each token's character offset in the choice's text, continuing from the previous chunk."""
        state = self._text_offsets.get(sequence.index)
        offset, decoder = state or (0, codecs.getincrementaldecoder("utf-8")("replace"))
        echoed_count = 0 if state else len(sequence.prompt_outputs)
        offsets = []
        for index, output in enumerate(outputs):
            offsets.append(offset)
            if index < echoed_count or output.token_id not in self._vocabulary.special_ids:
                offset += len(decoder.decode(self._vocabulary.token_bytes[output.token_id]))
        self._text_offsets[sequence.index] = (offset, decoder)
        return offsets


class ChatResponseBuilder(ResponseBuilder):
    id_prefix, response_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _build_content(
        self, sequence: SequenceState, is_first: bool, text: str, outputs: list[TokenOutput]
    ) -> ResponseJson:
        message = {"role": "assistant", "content": text, "refusal": None} if is_first else {"content": text}
        logprobs = None
        if sequence.params.logprobs is not None:
            logprobs = {"content": list(map(self._build_position_logprobs, outputs)), "refusal": None}
        return {"delta" if sequence.params.stream else "message": message, "logprobs": logprobs}

    def _build_position_logprobs(self, output: TokenOutput) -> ResponseJson:
        entry = self._build_token_logprob(output.token_id, output.logprob)
        entry["top_logprobs"] = list(map(self._build_token_logprob, output.top_ids, output.top_logprobs))
        if output.full_logprobs is not None:
            entry["packed"] = pack_logprobs(output.full_logprobs)
        return entry

    def _build_token_logprob(self, token_id: int, logprob: float | None) -> ResponseJson:
        token_bytes = list(self._vocabulary.token_bytes[token_id])
        return {"token": self._token_strings[token_id], "logprob": logprob, "bytes": token_bytes}
