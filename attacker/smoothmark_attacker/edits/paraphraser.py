"""The chat model behind the edits that generate text: a local checkpoint, or an OpenAI-style endpoint."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from smoothmark_attacker.client.chat_template import Conversation
from smoothmark_attacker.client.endpoint import SEED_RANGE, CompletionRequest, Endpoint
from smoothmark_attacker.client.parsing import CompletionOutput
from smoothmark_attacker.client.reasoning import CLOSING_TAG, OPENING_TAG
from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.client.request_log import RequestLog
from smoothmark_attacker.client.transport import Transport
from smoothmark_attacker.edits.settings import API_KEY_VARIABLE, SMALL_PARAPHRASER, ParaphraseOptions
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import apply_top_p, sample_tokens
from smoothmark_shared.models.vocabulary import Vocabulary

TEMPERATURE, TOP_P = 0.7, 0.9
EXTRA_TOKENS = 16  # Added to each completion's length limit.
REASONING_TOKENS = 4096  # Added when a request is repeated because the model reasons before it answers.
MAX_BATCH_SIZE = 32  # The maximum number of concurrent completions.


@dataclass(frozen=True)
class FewShotPrompt:
    """An instruction with examples, without which small models copy the text or comment on it."""

    template: str
    examples: Sequence[tuple[str, str]]
    max_length_ratio: float = 1.5  # The limit on a completion's token count, relative to that of its text.

    def build_conversation(self, text: str) -> Conversation:
        turns = []
        for source, completion in self.examples:
            turns += [("user", self.template.format(source)), ("assistant", completion)]
        turns.append(("user", self.template.format(text)))
        return Conversation([{"role": role, "content": content} for role, content in turns])

    def compute_max_tokens(self, text: str, vocabulary: Vocabulary) -> int:
        return int(self.max_length_ratio * len(vocabulary.encode(text))) + EXTRA_TOKENS


@dataclass
class CompletionState:
    text_index: int
    prompt_ids: list[int]
    max_tokens: int
    completion_ids: list[int] = field(default_factory=list)


class Paraphraser:
    """Samples from `endpoint` if it is set, and otherwise from a local model, which is loaded on first use."""

    def __init__(self, options: ParaphraseOptions, endpoint: Endpoint | None) -> None:
        self._options, self._endpoint = options, endpoint

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if not (vocabulary := Vocabulary(self._options.paraphraser)).has_chat_template:
            raise InputError(f"{vocabulary.name} has no chat template: the paraphraser must be a chat model")
        return vocabulary

    @cached_property
    def runner(self) -> ModelRunner:
        options = self._options
        return ModelRunner.from_pretrained(options.paraphraser, options.device, options.dtype, backend=options.backend)

    def sample_completions(
        self, prompt: FewShotPrompt, texts: Sequence[str], generators: Sequence[np.random.Generator]
    ) -> Iterator[tuple[int, str]]:
        """Yield the index of each of `texts` with its completion, in the order in which they finish."""
        if self._endpoint:
            return _request_completions(self._endpoint, prompt, texts, generators)
        return self._sample_locally(prompt, texts, generators)

    def _sample_locally(
        self, prompt: FewShotPrompt, texts: Sequence[str], generators: Sequence[np.random.Generator]
    ) -> Iterator[tuple[int, str]]:
        """This uses continuous batching."""
        waiting = list(enumerate(texts))
        running: list[CompletionState] = []
        while waiting or running:
            while waiting and self._has_capacity(running):
                running.append(self._start_completion(prompt, *waiting.pop()))
            logits = self.runner.compute_next_logits([state.prompt_ids + state.completion_ids for state in running])
            probabilities = apply_top_p((logits / TEMPERATURE).softmax(-1), TOP_P)
            tokens = sample_tokens(probabilities, [generators[state.text_index] for state in running]).tolist()
            batch, running = running, []
            for state, token in zip(batch, tokens, strict=True):
                if token not in self.vocabulary.special_ids and len(state.completion_ids) < state.max_tokens:
                    state.completion_ids.append(token)
                    running.append(state)
                else:
                    yield state.text_index, self.vocabulary.decode(state.completion_ids)

    def _has_capacity(self, running: list[CompletionState]) -> bool:
        reserved_tokens = sum(len(state.prompt_ids) + state.max_tokens for state in running)
        return not running or (len(running) < MAX_BATCH_SIZE and reserved_tokens < self.runner.cache_tokens)

    def _start_completion(self, prompt: FewShotPrompt, text_index: int, text: str) -> CompletionState:
        prompt_ids = prompt.build_conversation(text).encode_tokens(self.vocabulary)
        return CompletionState(text_index, prompt_ids, prompt.compute_max_tokens(text, self.vocabulary))


def _request_completions(
    endpoint: Endpoint, prompt: FewShotPrompt, texts: Sequence[str], generators: Sequence[np.random.Generator]
) -> Iterator[tuple[int, str]]:
    """The requests are sent in batches, so that the caller can checkpoint each batch."""
    for start in range(0, len(texts), MAX_BATCH_SIZE):
        requests = [
            CompletionRequest(
                [prompt.build_conversation(text)],
                seed=int(generators[index].integers(SEED_RANGE)),
                max_tokens=prompt.compute_max_tokens(text, endpoint.vocabulary),
                temperature=TEMPERATURE,
                top_p=TOP_P,
            )
            for index, text in enumerate(texts[start : start + MAX_BATCH_SIZE], start)
        ]
        answers = [_extract_answer(output) for (output,) in endpoint.request_all(requests)]
        unfinished = [index for index, answer in enumerate(answers) if answer is None]
        retries = [replace(requests[i], max_tokens=requests[i].max_tokens + REASONING_TOKENS) for i in unfinished]
        for index, (output,) in zip(unfinished, endpoint.request_all(retries), strict=True):
            answers[index] = _extract_answer(output)
        yield from enumerate((answer or "" for answer in answers), start)


def _extract_answer(output: CompletionOutput) -> str | None:
    """Return the completion without its reasoning, or None if it was truncated after reasoning began."""
    if not (output.reasoning or re.match(OPENING_TAG, output.text)):
        return output.text
    if not output.is_stopped:
        return None
    return output.answer if output.reasoning else CLOSING_TAG.split(output.text.encode())[-1].decode()


@contextmanager
def connect_paraphraser(url: str, options: ParaphraseOptions) -> Iterator[Endpoint]:
    """Connect to the server at `url`, with its own API key. The audited endpoint's key is never sent to it."""
    model = options.paraphraser if "paraphraser" in options.model_fields_set else None
    try:
        transport = Transport(AttackSettings(url=url), RequestLog(None, None), ReplayCache(), API_KEY_VARIABLE)
    except InputError as error:
        raise InputError(str(error).replace("--url", "--paraphraser-url")) from None
    # The tokenizer only estimates each request's `max_tokens`, so it need not be the server's.
    with closing(transport), closing(Endpoint(transport, Vocabulary(SMALL_PARAPHRASER), model)) as endpoint:
        yield endpoint
