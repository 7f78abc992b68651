"""The state of one sequence, which becomes one choice of a response, and its sampling parameters."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from smoothmark_server.watermarks import Watermark
from smoothmark_shared.models.prefix_cache import TokenSequence
from smoothmark_shared.models.sampling import TruncationParams, create_rng
from smoothmark_shared.models.vocabulary import Vocabulary

UNSEEDED_RNG = np.random.default_rng()


@dataclass(frozen=True)
class SamplingParams:
    """The parameters that all sequences of one request share."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or less disables top-k truncation.
    min_p: float = 0.0  # Relative to the highest probability.
    bias_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    bias_values: np.ndarray = field(default_factory=lambda: np.empty(0))
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # Applies to prompt and output tokens, as in transformers.
    min_tokens: int = 0  # EOS is masked and stop strings are ignored until the output has this length.
    is_watermarked: bool = True
    unwatermarked_tokens: int = 0  # The number of leading output tokens that get no watermark.
    logprobs: int | None = None
    full_logprobs: bool = False  # Return the logprobs of the full vocabulary, ordered by token id.
    echo: bool = False
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    stream: bool = False

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def truncation_params(self) -> TruncationParams:
        return TruncationParams(max(0, self.top_k), self.top_p, self.min_p)


@dataclass(slots=True)
class TokenOutput:
    """A token and the logprobs that are returned to the client for its position."""

    token_id: int
    logprob: float | None = None
    top_ids: list[int] = field(default_factory=list)
    top_logprobs: list[float] = field(default_factory=list)
    full_logprobs: np.ndarray | None = None


class SequenceState:
    """The model thread writes this state, and the event loop reads it."""

    def __init__(self, index: int, prompt_token_ids: list[int], params: SamplingParams, seed: int | None) -> None:
        self.index, self.prompt_token_ids, self.params, self._seed = index, prompt_token_ids, params, seed
        self.token_ids = TokenSequence(prompt_token_ids)
        self.prompt_outputs = [TokenOutput(prompt_token_ids[0])] if params.needs_prompt_logprobs else []
        self.outputs: list[TokenOutput] = []
        self.text = ""  # Can be streamed, because no stop string can start inside it.
        self.finish_reason: str | None = None
        self.has_failed = self.is_aborted = self.has_started = False
        self.is_prefilled = False  # Whether the KV cache should hold `token_ids[:-1]`.
        self.has_pending_output = False  # Whether a sampled token is still on the device, and not in `token_ids`.
        self.watermark: Watermark | None = None  # Set by the engine, unless the request is unwatermarked.
        self.on_update: Callable[[], None] = lambda: None
        self._pending_text = ""  # A decoded suffix that may be the start of a stop string.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @cached_property
    def rng(self) -> np.random.Generator:
        return UNSEEDED_RNG if self._seed is None else create_rng(self._seed, self.index)

    @property
    def next_watermark(self) -> Watermark | None:
        """The watermark that applies to the next token."""
        return self.watermark if len(self.outputs) >= self.params.unwatermarked_tokens else None

    @property
    def suppresses_eos(self) -> bool:
        return len(self.outputs) < self.params.min_tokens and not self.params.ignore_eos

    @property
    def has_pending_prompt_logprobs(self) -> bool:
        return self.params.needs_prompt_logprobs and len(self.prompt_outputs) < len(self.prompt_token_ids)

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.has_failed or self.is_aborted

    @property
    def needs_forward_pass(self) -> bool:
        """False once the sequence is finished, or its pending token is the last that `max_tokens` allows."""
        return not (self.is_finished or (self.has_pending_output and len(self.outputs) + 1 == self.params.max_tokens))

    def append_output(self, output: TokenOutput, vocabulary: Vocabulary) -> None:
        """Append a sampled token, detokenize it incrementally and check the stop conditions."""
        token_id, params = output.token_id, self.params
        is_eos = token_id in vocabulary.end_ids and not params.ignore_eos
        finish_reason = "stop" if is_eos else "length" if len(self.outputs) + 1 == params.max_tokens else None
        token_bytes = b"" if token_id in vocabulary.special_ids else vocabulary.token_bytes[token_id]
        text = self._pending_text + self._decoder.decode(token_bytes, final=finish_reason is not None)
        end, stops = len(text), () if len(self.outputs) < params.min_tokens else params.stop
        if stop_offsets := [offset for stop in stops if (offset := text.find(stop)) >= 0]:
            end, finish_reason = min(stop_offsets), "stop"
        elif stops and finish_reason is None:
            end = next((offset for offset in range(end) if any(stop.startswith(text[offset:]) for stop in stops)), end)
        self.token_ids.append(token_id)
        self.outputs.append(output)
        self.text += text[:end]
        self._pending_text = text[end:]
        self.finish_reason = finish_reason  # Assigned last, because the event loop then treats the state as final.
