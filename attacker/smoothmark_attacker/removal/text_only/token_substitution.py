"""Removal for an endpoint that does not continue a reply: replace as few tokens of a complete reply as suffice.

A token's score depends on the token and its context, so one replacement randomizes `context_width + 1` scores. Under a
fixed green list it changes only one score, but the list can be estimated and green tokens replaced with red ones.
"""

from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.client.reasoning import count_reasoning_tokens
from smoothmark_attacker.estimation.replacements import Replacement, compute_reply_logprobs, find_replacements
from smoothmark_attacker.estimation.reply_counts import (
    are_counts_current,
    collect_token_counts,
    estimate_count_check_queries,
)
from smoothmark_attacker.estimation.token_counts import TokenCounts
from smoothmark_attacker.method import GenerationState

INTACT_NGRAM_COST = 10.0  # The replacement cost, in nats, that is worth paying to randomize one token's score.
ESTIMATE_QUERIES_PER_TOKEN = 5
GREEN_LOGIT_PENALTY = 4.0  # Subtracted from a candidate's logit, times its P(green).
MIN_GREEN_REDUCTION = 0.3  # A replacement must lower P(green) by more than this.


class TokenSubstitutionAttack(EndpointCompletion):
    def __init__(self, attack: Attack, context_width: int) -> None:
        super().__init__(attack)
        self._context_width = context_width

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        replies = super().continue_texts(drafts)
        for sequence, token_ids in zip(drafts, replies, strict=True):
            start = count_reasoning_tokens(self.attack.vocabulary, sequence.prompt, token_ids) or 0
            answer_ids = token_ids[start : self.attack.vocabulary.max_length - len(sequence.prompt)]
            for replacement in (
                self._select_replacements(sequence.prompt + token_ids[:start], answer_ids) if answer_ids else ()
            ):
                token_ids[start + replacement.position] = replacement.token
        return replies

    def _select_replacements(self, prompt: list[int], token_ids: list[int]) -> list[Replacement]:
        """Minimize the cost of the replacements plus that of the intact n-grams, by dynamic programming."""
        candidates = find_replacements(self.attack.reference, prompt, token_ids, range(len(token_ids)))
        cheapest = {candidate.position: candidate for candidate in sorted(candidates, key=_compute_cost, reverse=True)}
        # Maps the number of tokens since the last replacement to the minimum cost so far and its replacements.
        best_paths: dict[int, tuple[float, list[Replacement]]] = {0: (0.0, [])}
        for position in range(len(token_ids)):
            transitions = [
                (distance + 1, cost + INTACT_NGRAM_COST * (distance >= self._context_width), path)
                for distance, (cost, path) in best_paths.items()
            ]
            if candidate := cheapest.get(position):
                # Adjacent replacements are excluded, since each was scored next to the other's original token.
                transitions += [
                    (0, cost + _compute_cost(candidate), [*path, candidate])
                    for distance, (cost, path) in best_paths.items()
                    if distance
                ]
            transitions.sort(key=lambda transition: -transition[1])
            best_paths = {min(distance, self._context_width): (cost, path) for distance, cost, path in transitions}
        return min(best_paths.values(), key=lambda cost_and_path: cost_and_path[0])[1]


class GreenTokenSubstitutionAttack(TokenSubstitutionAttack):
    state_children = ("_token_counts",)

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack, 0)
        self._token_counts = TokenCounts(attack.vocabulary.size)

    def prepare(self, planned_tokens: int) -> None:
        reserved_queries = 2 * (planned_tokens + estimate_count_check_queries(self.attack))
        available_queries = self.attack.request_log.remaining_queries - reserved_queries
        query_count = min(ESTIMATE_QUERIES_PER_TOKEN * planned_tokens, available_queries)
        collect_token_counts(self.attack, self._token_counts, query_count)

    def is_estimate_current(self) -> bool:
        return are_counts_current(self.attack, self._token_counts)

    def _select_replacements(self, prompt: list[int], token_ids: list[int]) -> list[Replacement]:
        """Replace green tokens, cheapest per reduction first, until their count is that of unwatermarked text."""
        reference = self.attack.reference
        probabilities = np.exp(compute_reply_logprobs(reference, prompt, token_ids))
        self._token_counts.add_samples(probabilities, [[token_id] for token_id in token_ids])
        green_probability = self._token_counts.compute_green_probability()
        green_surplus = float(green_probability[token_ids].sum() - (probabilities @ green_probability).sum())
        positions = np.flatnonzero(green_probability[token_ids] > MIN_GREEN_REDUCTION).tolist()
        logit_bias = -GREEN_LOGIT_PENALTY * green_probability
        reductions = {
            candidate: green_probability[token_ids[candidate.position]] - green_probability[candidate.token]
            for candidate in find_replacements(reference, prompt, token_ids, positions, logit_bias)
        }
        candidates = [candidate for candidate, reduction in reductions.items() if reduction > MIN_GREEN_REDUCTION]
        selected: dict[int, Replacement] = {}
        for candidate in sorted(candidates, key=lambda candidate: _compute_cost(candidate) / reductions[candidate]):
            if green_surplus > 0 and selected.keys().isdisjoint(range(candidate.position - 1, candidate.position + 2)):
                selected[candidate.position], green_surplus = candidate, green_surplus - reductions[candidate]
        return list(selected.values())


def _compute_cost(replacement: Replacement) -> float:
    """Include the replaced token's surprisal, since a token that the reference did not predict carries the meaning."""
    return replacement.fluency_cost + replacement.replaced_surprisal
