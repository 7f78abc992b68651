"""Forgery with a reference model whose tokenizer is not the endpoint's.

Most common words are one token in every vocabulary, so a green word of the endpoint is over-represented in its replies
under the reference's tokenizer too. The replies are therefore counted, and the texts generated, in the reference's
token ids. The probe needs a matching model, so the evidence of several context widths is summed unless one is given.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.reference_text import (
    encode_reference_prompt,
    generate_reference_texts,
    transcode_tokens,
)
from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.estimation.replacements import compute_reply_logprobs
from smoothmark_attacker.estimation.reply_counts import BATCH_SIZE, PROMPT_WORD_COUNT, PromptAndReply
from smoothmark_attacker.estimation.token_counts import TokenCounts
from smoothmark_attacker.estimation.token_sampling import sample_seed
from smoothmark_attacker.forgery.method import GreenBiasedGeneration
from smoothmark_attacker.greenlist.completion_counts import QUERIES_PER_PLANNED_TOKEN, NgramCountEstimator
from smoothmark_attacker.greenlist.log_odds_table import ContextKey
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.prompts import encode_user_prompt
from smoothmark_shared.models.sampling import create_rng

DEFAULT_QUERIES = 6000  # With the other jobs, a default audit of a chat endpoint then stays under 20,000.
BUDGET_FRACTION = 0.9  # The rest of an explicit budget covers the run's checks that the endpoint is unchanged.
CONTEXT_WIDTHS = (0, 1, 2, 4)  # Those of the published schemes.
REPLY_LENGTH = 64  # Long enough to pass a chat model's stock opening.
PROMPT_STREAM = 22
PROMPT_TEMPLATE = "Write a story that uses these words:{}."
WILDCARD = -2  # In a context key, this pads a narrower context. -1 pads a short prefix.


class MixedWidthEstimator(NgramCountEstimator):
    """Sums the log likelihood ratios of a token after its contexts of each width in `widths`."""

    state_children = ("_counts",)

    def __init__(self, attack: Attack, widths: Sequence[int]) -> None:
        self._ngram_widths, self._uses_counts = [width for width in widths if width], 0 in widths
        super().__init__(attack, ProbeResult(context_width=min(self._ngram_widths, default=0)))
        self._counts = TokenCounts(attack.vocabulary.size)
        self.rebuild_derived_state()

    def add_replies(self, replies: Iterator[PromptAndReply]) -> None:
        for prompt_ids, token_ids in replies:
            logprobs = compute_reply_logprobs(self.attack.reference, prompt_ids, token_ids)
            self._counts.add_samples(np.exp(logprobs), [[token_id] for token_id in token_ids])
            for index, token_id in enumerate(token_ids):
                tracked_ids, log_odds = self.compute_sample_log_odds(logprobs[index], [token_id])
                for width in (width for width in self._ngram_widths if width <= index):
                    # A wide context seldom recurs, so only the sampled token is worth storing.
                    mask = (tracked_ids == token_id) | (width == 1)
                    context = self._get_padded_context(token_ids[:index], width)
                    previous_log_odds = self._table.get_log_odds(context, tracked_ids[mask], 0.0)
                    self._table.set_log_odds(context, tracked_ids[mask], previous_log_odds + log_odds[mask])
        self._counts.fit_parameters()
        self.rebuild_derived_state()

    def rebuild_derived_state(self) -> None:
        self._token_log_odds = self._counts.compute_log_odds() * self._uses_counts

    def estimate_green_probability(self, prefix: TokenIds, token_ids: np.ndarray) -> np.ndarray:
        contexts = (self._get_padded_context(prefix, width) for width in self._ngram_widths)
        context_log_odds = sum(self._table.get_log_odds(context, token_ids, 0.0) for context in contexts)
        return expit(self._token_log_odds[token_ids] + context_log_odds)

    def _get_padded_context(self, prefix: TokenIds, width: int) -> ContextKey:
        return (*[WILDCARD] * (max(self._ngram_widths) - width), *[*[-1] * width, *prefix[-width:]][-width:])


class CrossTokenizerForgery(Method):
    goal = Goal.FORGE
    queries_per_token = 0.0
    state_children = ("_generation",)

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        reference_attack, width = attack.with_reference_vocabulary(), self.settings.context_width
        self._estimator = MixedWidthEstimator(reference_attack, CONTEXT_WIDTHS if width is None else [width])
        # A base model often ends its text right after a chat prompt, and a short text is never flagged.
        special_ids = [
            token_id
            for token_id in reference_attack.vocabulary.special_ids
            if token_id < reference_attack.vocabulary.size
        ]
        self._generation = GreenBiasedGeneration(reference_attack, self._estimator, 0, special_ids)

    def prepare(self, planned_tokens: int) -> None:
        query_limit = (
            DEFAULT_QUERIES
            if self.settings.max_queries is None
            else self.attack.request_log.remaining_queries * BUDGET_FRACTION
        )
        self._estimator.add_replies(self._iter_replies(min(query_limit, QUERIES_PER_PLANNED_TOKEN * planned_tokens)))

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        return generate_reference_texts(self.attack, self._generation, drafts)

    def get_summary(self) -> dict[str, Any]:
        return {"route": "the words and phrases counted in ordinary replies, by a model with another tokenizer"}

    def _iter_replies(self, query_count: float) -> Iterator[PromptAndReply]:
        """Yield prompts and the endpoint's replies in the reference's token ids, for at most `query_count` queries."""
        attack, reference = self.attack, self._estimator.attack.reference
        length, generator = (
            max(REPLY_LENGTH, attack.endpoint.min_reply_tokens),
            create_rng(self.settings.seed, PROMPT_STREAM),
        )
        word_ids = sorted({token_id for prefix in reference.sample_word_prefixes(REPLY_LENGTH) for token_id in prefix})
        is_chat = attack.uses_chat or attack.vocabulary.has_chat_template
        for _ in range(int(query_count // (BATCH_SIZE * length))):
            topics = map(
                reference.vocabulary.decode, generator.choice(word_ids, (BATCH_SIZE, PROMPT_WORD_COUNT)).tolist()
            )
            texts = [PROMPT_TEMPLATE.format(topic) if is_chat else topic for topic in topics]
            prompts = [
                encode_user_prompt(attack.vocabulary, text) if is_chat else attack.vocabulary.encode(text)
                for text in texts
            ]
            request = CompletionRequest(prompts, seed=sample_seed(generator), max_tokens=length)
            for text, output in zip(texts, attack.endpoint.request_completions(request), strict=True):
                token_ids = transcode_tokens(output.token_ids, attack.vocabulary, reference.vocabulary)
                if token_ids := token_ids[: reference.vocabulary.max_length // 2]:
                    yield encode_reference_prompt(reference.vocabulary, text, len(token_ids)), token_ids
