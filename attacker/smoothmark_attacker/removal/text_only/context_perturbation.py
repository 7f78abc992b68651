"""Removal of a watermark that is seeded by the context.

The watermark depends on the last few token ids, whereas the model depends on their meaning. A token sampled after a
differently tokenized prefix therefore suits the true prefix, but is watermarked for a context that the detector never
sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.estimation.token_sampling import (
    MIN_REFERENCE_PROBABILITY,
    TokenPiece,
    sample_by_vote,
    sample_seed,
    sample_token_pieces,
)
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.removal.text_only.prefix_perturbations import INVISIBLE_CHARACTERS, PrefixPerturber

MAX_TOP_PROBABILITY = 0.97  # Above this reference probability a position carries almost no watermark.
MAX_PERTURBATION_KL = 3.0  # In nats, at a high-entropy position. A prefix that needs more is left unperturbed.
KL_MARGIN, KL_RATIO = 0.1, 2  # A perturbation is used if its KL is at most KL_RATIO * the best one's + KL_MARGIN.
MAX_PERTURBATION_COUNT = 3
ARTIFACT_MARGIN = 1.5  # A token is down-weighted if a perturbation raises its reference logprob by more nats.
MIN_LOG_WEIGHT = -1.5  # A token at or below this log weight is discarded as an artifact.
# A green list still biases each sample, although toward unrelated tokens, which flattens the distribution. Raising
# top-p to this power, together with the vote among the samples, compensates for about δ = 2.
TOP_P_EXPONENT = 2.0
# The vote favors common tokens, so each is weighted by its reference probability to the power of minus this exponent.
# Self-Hash biases only the top candidates, and so needs a larger correction.
RARITY_EXPONENT, SELF_HASH_RARITY_EXPONENT = 0.1, 0.25
UNPERTURBED_MATCH_WEIGHT = 0.15  # The weight of a token that was also sampled after the unperturbed prefix.


@dataclass(frozen=True)
class PerturbationPlan:
    context_width: int
    sample_count: int = 1  # Per token, after perturbed prefixes.
    unperturbed_sample_count: int = 0  # These reveal the tokens that the true context favors, which Self-Hash needs.
    is_distortionary: bool = False  # Whether the watermark changes the distribution even on average over keys.
    replaces_context: bool = False  # Whether every context token must change, since a min-hash otherwise survives.


@dataclass(frozen=True)
class PerturbedPosition:
    prefix: list[int]
    reference_probabilities: np.ndarray  # [vocabulary], after the unperturbed prefix.
    perturbed_prefixes: list[list[int]]  # Best first. Empty if the position is not worth perturbing.
    log_weights: np.ndarray  # [vocabulary]. Negative for tokens that a perturbation makes much more likely.


class ContextPerturbationAttack(Method):
    needs = Need.CONTINUATION
    token_by_token = True

    def __init__(self, attack: Attack, plan: PerturbationPlan) -> None:
        super().__init__(attack)
        billed_tokens, width = attack.endpoint.min_reply_tokens, plan.context_width
        # A perturbed last token stays in the context for `width` tokens, so that many billed tokens can be used.
        self._reply_length = min(billed_tokens, width) if plan.sample_count == 1 and not plan.replaces_context else 1
        self._plan, self._top_p = plan, self.settings.top_p ** (TOP_P_EXPONENT if plan.is_distortionary else 1)
        self._perturber = PrefixPerturber(
            attack, width, replaces_context=plan.replaces_context, changes_last_token=self._reply_length > 1
        )
        sample_count = plan.sample_count + plan.unperturbed_sample_count
        self.queries_per_token = sample_count * billed_tokens / self._reply_length

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        positions = self._perturb_prefixes([sequence.prompt + sequence.tokens for sequence in drafts])
        generators = list(map(self.create_rng, drafts))
        selected_pieces: list[TokenPiece] = [[] for _ in drafts]
        rows = [row for row, position in enumerate(positions) if position.perturbed_prefixes]
        requests = [self._build_request(drafts[row], positions[row], generators[row]) for row in rows]
        for row, samples in zip(rows, sample_token_pieces(self.attack, requests), strict=True):
            selected_pieces[row] = self._select_piece(positions[row], samples, generators[row])
        # The few remaining tokens are sampled after the unperturbed prefix, and so keep their watermark.
        rows = [row for row, piece in enumerate(selected_pieces) if not piece]
        requests = [
            CompletionRequest(
                [positions[row].prefix],
                seed=sample_seed(generators[row]),
                temperature=drafts[row].temperature,
                top_p=self.settings.top_p,
            )
            for row in rows
        ]
        for row, (piece,) in zip(rows, sample_token_pieces(self.attack, requests), strict=True):
            selected_pieces[row] = piece or []
        return selected_pieces

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        """A single sample follows the target's distribution after the perturbed prefix. A vote has no closed form."""
        if self._plan.sample_count > 1 or self._reply_length > 1:
            return None
        return self.attack.reader.get_full_logprobs(
            [(position.perturbed_prefixes or [position.prefix])[0] for position in self._perturb_prefixes(prefixes)]
        )

    def _perturb_prefixes(self, prefixes: Sequence[TokenIds]) -> list[PerturbedPosition]:
        groups = [
            [self.attack.retokenize(prefix), *self._perturber.list_perturbations(list(prefix))] for prefix in prefixes
        ]
        logprobs = self.attack.reference.logprobs([prefix for group in groups for prefix in group])
        return list(map(self._rank_perturbations, groups, np.split(logprobs, np.cumsum(list(map(len, groups)))[:-1])))

    def _rank_perturbations(self, prefixes: list[list[int]], logprobs: np.ndarray) -> PerturbedPosition:
        """Keep the perturbations that change the reference's distribution least.

        `prefixes` holds the unperturbed prefix and then its perturbations, and `logprobs` is [prefix, vocabulary].
        """
        prefix, probabilities = prefixes[0], np.exp(logprobs[0])
        divergences = (logprobs[0] - logprobs[1:]) @ probabilities
        capacity = 1 - np.linalg.norm(probabilities)  # Approximates how much watermark the position can carry.
        is_affordable = self._plan.replaces_context or divergences.min(initial=np.inf) <= MAX_PERTURBATION_KL * capacity
        if not len(divergences) or probabilities.max() > MAX_TOP_PROBABILITY or not is_affordable:
            return PerturbedPosition(prefix, probabilities, [], np.zeros_like(probabilities))
        order = np.argsort(divergences)
        if self._plan.sample_count == 1:
            # A sampler watermark gives a repeated context the same token, so each repeat takes the next perturbation.
            order = np.roll(order, -_count_suffix_repeats(prefix, max(1, self._plan.context_width - 1)))[:1]
        rows = order[divergences[order] <= KL_RATIO * divergences[order[0]] + KL_MARGIN][:MAX_PERTURBATION_COUNT] + 1
        log_weights = np.minimum(0, ARTIFACT_MARGIN + logprobs[0] - logprobs[rows].max(0))
        return PerturbedPosition(prefix, probabilities, [prefixes[row] for row in rows], log_weights)

    def _build_request(
        self, sequence: GenerationState, position: PerturbedPosition, generator: np.random.Generator
    ) -> CompletionRequest:
        prefixes = [
            *islice(cycle(position.perturbed_prefixes), self._plan.sample_count),
            *[position.prefix] * self._plan.unperturbed_sample_count,
        ]
        max_tokens = min(self._reply_length, self.get_token_limit(sequence) - len(sequence.tokens))
        return CompletionRequest(
            prefixes,
            seed=sample_seed(generator),
            max_tokens=max_tokens,
            temperature=sequence.temperature,
            top_p=self._top_p,
        )

    def _select_piece(
        self, position: PerturbedPosition, samples: list[TokenPiece | None], generator: np.random.Generator
    ) -> TokenPiece:
        """Vote among the samples after perturbed prefixes. The result is empty if every one is an artifact."""
        pieces = [piece for piece in samples[: self._plan.sample_count] if piece and self._is_valid(position, piece)]
        if not pieces:
            return []
        token_ids = [piece[0] for piece in pieces]
        unperturbed_ids = {piece[0] for piece in samples[self._plan.sample_count :] if piece}
        weights = np.exp(position.log_weights[token_ids]) * [
            UNPERTURBED_MATCH_WEIGHT if token_id in unperturbed_ids else 1 for token_id in token_ids
        ]
        exponent = SELF_HASH_RARITY_EXPONENT if self._plan.replaces_context else RARITY_EXPONENT
        rarity_weights = position.reference_probabilities[token_ids].clip(MIN_REFERENCE_PROBABILITY) ** -exponent
        return sample_by_vote(pieces, weights * rarity_weights, generator)

    def _is_valid(self, position: PerturbedPosition, piece: TokenPiece) -> bool:
        """Reject artifacts, including invisible characters, which a model repeats once its prefix contains one."""
        text = self.attack.vocabulary.decode(piece)
        has_invisible = any(character in text for character in INVISIBLE_CHARACTERS)
        return position.log_weights[piece[0]] > MIN_LOG_WEIGHT and not has_invisible


def _count_suffix_repeats(token_ids: list[int], length: int) -> int:
    """Count the earlier occurrences of the last `length` tokens."""
    return sum(token_ids[start : start + length] == token_ids[-length:] for start in range(len(token_ids) - length))
