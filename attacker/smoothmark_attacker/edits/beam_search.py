"""A beam search for a paraphrase that shares no n-gram with its source.

A watermark whose context is h tokens scores a token only if the h tokens before it are intact. So one substitution in
every h + 1 tokens removes it. The search subtracts a penalty from each token that completes an (h + 1)-gram of the
source, and also the edit distance from the source, without which a small model drops and invents details. The beams
then find the positions at which a substitution costs the least likelihood. The paraphraser's tokens approximate those
of the watermarked model.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smoothmark_attacker.edits.sentences import extract_stems, find_literals
from smoothmark_shared.confusables import UNSPACED_SCRIPTS
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.vocabulary import Vocabulary

TOP_K = 12  # The number of next tokens that are considered for each hypothesis.
# Penalties and margins are in nats. A narrow context has a lower n-gram penalty, because more tokens incur it.
BASE_NGRAM_PENALTY, NGRAM_PENALTY_PER_CONTEXT_TOKEN = 4.0, 0.75
# Hypotheses are ranked as if they had paid this fraction of the penalty that their current match is approaching.
LOOKAHEAD_WEIGHT = 0.45
# The costs in the edit distance. Inserting or deleting a content word changes the meaning more than substituting one.
EDIT_COST, CONTENT_INSERTION_COST, CONTENT_DELETION_COST = 1.5, 2.5, 3.5
REJECTED_TOKEN_PENALTY = 1.5  # For a token that a rejected paraphrase introduced.
PUNCTUATION_WEIGHT = 0.4  # The fraction of the n-gram penalty that a punctuation token incurs.
PRUNING_MARGIN = 2.5
MAX_LENGTH_RATIO, EXTRA_TOKENS = 1.4, 4
WORD_CONTINUATION = re.compile(rf"(?![{UNSPACED_SCRIPTS}])[\w'’]")


@dataclass(frozen=True, slots=True)
class Hypothesis:
    token_ids: tuple[int, ...]
    score: float  # The log-probability minus the token penalties.
    priority: float  # `score` minus the edit distance and the lookahead.
    distances: np.ndarray  # The edit distance of `token_ids` from each prefix of the source.
    # Maps a source index to the length of the common suffix of `token_ids` and the source up to that index.
    match_lengths: dict[int, int]


class BeamSearch:
    """The search state of one sentence."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int],
        source: str,
        rejected: Sequence[str],
        context_width: int,
        beam_width: int,
        intact_prefix_length: int,
    ) -> None:
        """Start with the empty hypothesis.

        Args:
            rejected: Earlier paraphrases of `source`, whose new tokens this search avoids.
            intact_prefix_length: The number of tokens directly before `source` that are assumed to be unchanged.
        """
        self._vocabulary, self._context_width, self._beam_width = vocabulary, context_width, beam_width
        self.prompt_ids = tuple(prompt_ids)
        source_ids = vocabulary.encode(source, as_prompt=False)
        self._source_length = len(source_ids)
        # Tokens match without regard to case, so that a change of case does not count as a substitution.
        self._source_indices: dict[bytes, list[int]] = defaultdict(list)
        for index, token_id in enumerate(source_ids):
            self._source_indices[vocabulary.token_bytes[token_id].lower()].append(index)
        self._rejected_ids = {token for text in rejected for token in vocabulary.encode(text, as_prompt=False)}
        self._penalty = BASE_NGRAM_PENALTY + NGRAM_PENALTY_PER_CONTEXT_TOKEN * min(context_width, 4)
        pieces = vocabulary.decode_pieces(source_ids)
        self._weights = self._compute_weights(source, pieces)
        self._source_ids = np.array(source_ids)
        deletion_costs = (CONTENT_DELETION_COST if is_content_word(piece) else EDIT_COST for piece in pieces)
        self._cumulative_deletion_costs = np.cumsum([0, *deletion_costs])
        self.hypotheses = [Hypothesis((), 0, 0, self._cumulative_deletion_costs, {-1: intact_prefix_length})]
        self._finished: list[Hypothesis] = []

    def _compute_weights(self, source: str, pieces: Sequence[str]) -> list[float]:
        """Return each source token's fraction of the n-gram penalty. A predictable token carries little watermark."""
        literal_offsets = {offset for literal in find_literals(source) for offset in range(*literal.span())}
        ends = [*self._vocabulary.get_token_offsets(source)[1:], len(source)]
        weights = []
        for index, (piece, end) in enumerate(zip(pieces, ends, strict=True)):
            is_continuation = index > 0 and WORD_CONTINUATION.match(piece)
            if is_continuation or end - 1 in literal_offsets:
                weights.append(0.0)
            elif any(map(str.isalnum, piece)):
                weights.append(1.0)
            else:
                weights.append(0.0 if end == len(source) else PUNCTUATION_WEIGHT)
        return weights

    def advance_beams(self, top_tokens: Sequence[tuple[list[float], list[int]]]) -> None:
        """Extend the hypotheses by one token. `top_tokens` has each hypothesis's top logprobs and their token ids."""
        extended = [
            extension
            for hypothesis, (logprobs, token_ids) in zip(self.hypotheses, top_tokens, strict=True)
            for extension in self._extend_hypothesis(hypothesis, logprobs, token_ids)
        ]
        extended.sort(key=lambda hypothesis: -hypothesis.priority)
        best_priority = max((hypothesis.priority for hypothesis in (*extended[:1], *self._finished)), default=0)
        self.hypotheses = [
            hypothesis
            for hypothesis in extended[: self._beam_width]
            if hypothesis.priority > best_priority - PRUNING_MARGIN * self._beam_width / 2
        ]

    def _extend_hypothesis(
        self, hypothesis: Hypothesis, logprobs: list[float], token_ids: list[int]
    ) -> Iterator[Hypothesis]:
        length = len(hypothesis.token_ids)
        all_distances = self._extend_distances(hypothesis.distances, token_ids)
        for logprob, token_id, distances in zip(logprobs, token_ids, all_distances, strict=True):
            score = hypothesis.score + logprob
            if token_id in self._vocabulary.special_ids:
                if logprob > logprobs[0] - PRUNING_MARGIN:
                    self._finished.append(replace(hypothesis, priority=score - hypothesis.distances[-1]))
                continue
            is_too_long = length >= MAX_LENGTH_RATIO * self._source_length + EXTRA_TOKENS
            if is_too_long or b"\n" in (token := self._vocabulary.token_bytes[token_id].lower()):
                continue
            match_lengths = {
                index: hypothesis.match_lengths.get(index - 1, 0) + 1 for index in self._source_indices.get(token, ())
            }
            lookahead = 0.0
            if match_lengths:
                index = max(match_lengths, key=match_lengths.__getitem__)
                if match_lengths[index] > self._context_width:
                    score -= self._penalty * self._weights[index]
                # No penalty is pending if the sentence ends before the match can complete an n-gram.
                if match_lengths[index] + self._source_length - index - 2 > self._context_width:
                    progress = min(match_lengths[index], self._context_width) / max(self._context_width, 1)
                    lookahead = LOOKAHEAD_WEIGHT * self._penalty * progress**2
            elif token_id in self._rejected_ids:
                score -= REJECTED_TOKEN_PENALTY
            priority = score - lookahead - distances.min()
            yield Hypothesis((*hypothesis.token_ids, token_id), score, priority, distances, match_lengths)

    def _extend_distances(self, distances: np.ndarray, token_ids: list[int]) -> np.ndarray:
        """Return the next row of the Levenshtein table for each of `token_ids`: [token, source prefix]."""
        is_content = np.array([is_content_word(self._vocabulary.decode([token_id])) for token_id in token_ids])
        extended = distances + np.where(is_content, CONTENT_INSERTION_COST, EDIT_COST)[:, None]
        substituted = distances[:-1] + EDIT_COST * np.not_equal.outer(token_ids, self._source_ids)
        extended[:, 1:] = np.minimum(extended[:, 1:], substituted)
        deletion_costs = self._cumulative_deletion_costs
        return np.minimum.accumulate(extended - deletion_costs, axis=1) + deletion_costs

    def get_paraphrases(self) -> list[str]:
        """Return the finished paraphrases, the best first."""
        finished = sorted(self._finished, key=lambda hypothesis: -hypothesis.priority)
        return [self._vocabulary.decode(hypothesis.token_ids) for hypothesis in finished[: self._beam_width]]


def is_content_word(token_text: str) -> bool:
    return token_text.startswith(" ") and bool(extract_stems(token_text))


def run_searches(runner: ModelRunner, searches: Sequence[BeamSearch]) -> None:
    """Run `searches` to completion. Each step computes the hypotheses of all of them in one batch."""
    while searches := [search for search in searches if search.hypotheses]:
        prefixes = [search.prompt_ids + hypothesis.token_ids for search in searches for hypothesis in search.hypotheses]
        logprobs, token_ids = runner.compute_next_logits(prefixes).log_softmax(-1).topk(TOP_K)
        top_tokens = zip(logprobs.tolist(), token_ids.tolist(), strict=True)
        for search in searches:
            search.advance_beams([next(top_tokens) for _ in search.hypotheses])
