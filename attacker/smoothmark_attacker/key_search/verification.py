"""Verify a candidate key against the endpoint, and measure γ and δ under it.

Under the true key, the logit difference (target minus reference) is δ higher for the tokens that the permutation ranks
first. Under a wrong key, ranks and logit differences are independent.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.key_search.constructions import Construction
from smoothmark_attacker.probing.prefixes import request_top_logprobs

EXTRACTION_PREFIX_COUNT, TOKENS_PER_PREFIX = 24, 20
TOP_K_PREFIX_COUNT = 64  # More are needed, since top-K tokens repeat, and are selected partly for being green.
MIN_CLASS_FRACTION = 0.03  # A split leaves at least this fraction green, and this fraction red.
BOUNDARY_TOKEN_COUNT = 153  # The number of tokens in each refinement of the green list's boundary.
GAMMA_TOLERANCES = (0.04, 0.003)  # The maximum error of γ before each refinement.
# Operators choose round values of γ. A multiple of each step is preferred unless it loses this much log likelihood.
GAMMA_ROUNDING_STEPS = {0.25: 6.0, 0.05: 4.0, 0.01: 3.0}


@dataclass(frozen=True)
class GreenRedSplit:
    """The rank threshold that best divides a sample into green and red tokens."""

    gamma: float
    delta: float
    z_score: float  # Of the correlation between logit difference and green-list membership.


@dataclass(frozen=True)
class VerificationSample:
    prefixes: list[list[int]]
    tokens: list[np.ndarray]  # For each prefix.
    logit_differences: list[np.ndarray]  # For each of those tokens, centered within the prefix.

    @classmethod
    def collect_sample(cls, attack: Attack, index: int, use_top_tokens: bool) -> Self:
        """Each `index` gives other prefixes and tokens. No token occurs twice, so the observations are independent."""
        reference = attack.reference
        if not use_top_tokens:
            word_rows = reference.sample_word_prefixes((index + 1) * EXTRACTION_PREFIX_COUNT)[-EXTRACTION_PREFIX_COUNT:]
            count = EXTRACTION_PREFIX_COUNT * TOKENS_PER_PREFIX
            selected = np.roll(np.argsort(-reference.token_frequencies), -index * count)[:count]
            return cls.extract_sample(
                attack, _build_prefixes(attack, word_rows), np.array_split(selected, EXTRACTION_PREFIX_COUNT)
            )
        prefixes = _build_prefixes(attack, reference.get_natural_prefixes(2 * TOP_K_PREFIX_COUNT)[index % 2 :: 2])
        tokens, differences, is_used = [], [], np.zeros(attack.vocabulary.size, bool)
        for top, logprobs in zip(request_top_logprobs(attack, prefixes), reference.logprobs(prefixes), strict=True):
            is_new = ~is_used[top.tokens]
            is_used[top.tokens] = True
            tokens.append(top.tokens[is_new])
            differences.append(_center_values(top.logprobs - logprobs[top.tokens])[is_new])
        return cls(prefixes, tokens, differences)

    @classmethod
    def extract_sample(cls, attack: Attack, prefixes: list[list[int]], tokens: list[np.ndarray]) -> Self:
        queries = [([prefix], token_ids.tolist()) for prefix, token_ids in zip(prefixes, tokens, strict=True)]
        rows = zip(attack.reader.read(queries), attack.reference.logprobs(prefixes), tokens, strict=True)
        return cls(prefixes, tokens, [_center_values(logits[0] - logprobs[ids]) for logits, logprobs, ids in rows])

    def __add__(self, other: Self) -> "VerificationSample":
        return VerificationSample(
            self.prefixes + other.prefixes, self.tokens + other.tokens, self.logit_differences + other.logit_differences
        )

    def fit_split(self, candidate: Construction) -> GreenRedSplit:
        """Sort the tokens by their rank under `candidate`, and find the change point of the logit differences."""
        ranks = np.concatenate(list(map(candidate.compute_ranks, self.prefixes, self.tokens)))
        order = np.argsort(ranks)
        ranks, differences = ranks[order], np.concatenate(self.logit_differences)[order]
        count, differences = len(ranks), differences - differences.mean()
        green_counts = np.arange(1, count)  # One for each possible split.
        sums, effective_counts = differences.cumsum()[:-1], green_counts * (count - green_counts) / count
        z_scores = sums / (np.sqrt(effective_counts) * differences.std() + 1e-12)
        z_scores[np.minimum(green_counts, count - green_counts) < MIN_CLASS_FRACTION * count] = 0
        best = int(z_scores.argmax())
        gamma = (ranks[best] + ranks[best + 1] + 1) / 2 / candidate.permutation_size
        # The log likelihood of a split is −count / 2 times the log of its residual variance.
        log_likelihoods = -count / 2 * np.log1p(1e-9 - z_scores.clip(0) ** 2 / count)
        for step, tolerance in GAMMA_ROUNDING_STEPS.items():
            rounded = round(step * round(gamma / step), 2)
            index = np.searchsorted(ranks, int(rounded * candidate.permutation_size)) - 1
            if 0 <= index < len(log_likelihoods) and log_likelihoods[index] > log_likelihoods[best] - tolerance:
                gamma = rounded
                break
        return GreenRedSplit(float(gamma), float(sums[best] / effective_counts[best]), float(z_scores[best]))


def refine_gamma(attack: Attack, construction: Construction, gamma: float) -> float:
    """Refit `gamma` on the tokens that one permutation ranks in successively narrower windows around it."""
    prefixes, size = _build_prefixes(attack, attack.reference.sample_word_prefixes(1)), construction.permutation_size
    order = np.argsort(construction.compute_ranks(prefixes[0], np.arange(size)))
    for tolerance in GAMMA_TOLERANCES:
        radius = max(tolerance * size, BOUNDARY_TOKEN_COUNT / 2)
        ranks = (gamma * size + np.linspace(-radius, radius, BOUNDARY_TOKEN_COUNT)).clip(0, size - 1)
        sample = VerificationSample.extract_sample(attack, prefixes, [order[np.unique(ranks.astype(int))]])
        gamma = sample.fit_split(construction).gamma
    return gamma


def _center_values(values: np.ndarray) -> np.ndarray:
    """Subtract the leave-one-out mean. A mean that included a green token would cancel part of its δ."""
    return (values - values.mean()) * len(values) / max(1, len(values) - 1)


def _build_prefixes(attack: Attack, token_rows: list[list[int]]) -> list[list[int]]:
    return [attack.retokenize(attack.build_prompt_ids(tokens)) for tokens in token_rows]
