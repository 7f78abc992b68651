"""Estimate one context's green list over the highest token ids, and find the `torch.randperm` seed that produces it.

The highest ids are the most informative: torch's draws select them directly, and numpy's shuffle fixes them first.
"""

import math

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.estimation.greenlist_regression import GreenlistRegression
from smoothmark_attacker.key_search import mt19937
from smoothmark_attacker.key_search.errors import NoKey

INITIAL_TOKEN_COUNT = 190  # This is ten queries of the usual 19 tokens, and enough to fit a mixture.
MAX_TOKEN_COUNT = 16 * INITIAL_TOKEN_COUNT  # If so many tokens form no two clusters, there is no green list.
RETRY_TOKEN_FACTOR = 4
MIN_ERROR_PROBABILITY = 0.02  # P(green) is clipped to this distance from 0 and 1, since a few tokens fit no regression.
# A token whose logit difference is this far from the median is under-trained in one model, and would bias the fit.
MAX_LOGIT_DIFFERENCE = 7.0
SCORED_LIST_FRACTION = (
    0.8  # The fraction of the estimated list length that is scored. Later draws may be beyond its end.
)
EVIDENCE_MARGIN = 9.0  # A wrong seed is accepted with a probability below e^−9, for any number of candidates.
EVIDENCE_SAFETY_FACTOR = 2.0  # The true seed's expected log likelihood ratio should be this multiple of the threshold.


class ContextEstimate:
    def __init__(self, attack: Attack, prefixes: list[list[int]], delta: float | None) -> None:
        self._attack, self._prefixes, self._delta = attack, prefixes, delta
        self._anchor_id = int(attack.reference.token_frequencies.argmax())
        self._logits = np.empty((len(prefixes), 0))  # [prefix, token]
        self.green_probability = np.empty(0)  # In descending order of token id.

    def extend_to(self, token_count: int) -> None:
        """Extract the missing logits of the `token_count` highest ids, and refit `green_probability`."""
        reference, prefixes, vocabulary_size = self._attack.reference, self._prefixes, self._attack.vocabulary.size
        tokens = vocabulary_size - 1 - np.arange(min(token_count, vocabulary_size))
        if not len(new_tokens := tokens[len(self.green_probability) :]):
            return
        new_logits = np.zeros((len(prefixes), len(new_tokens)))
        is_requested = reference.extractable_mask[new_tokens] & (new_tokens != self._anchor_id)
        query = (prefixes, [self._anchor_id, *new_tokens[is_requested].tolist()])
        new_logits[:, is_requested] = self._attack.reader.read([query])[0][:, 1:]
        self._logits = np.hstack([self._logits, new_logits])
        differences = (self._logits - reference.logprobs(prefixes)[:, tokens]).mean(0)
        is_usable = reference.extractable_mask[tokens] & (
            np.abs(differences - np.median(differences)) < MAX_LOGIT_DIFFERENCE + (self._delta or 0)
        )
        fit = GreenlistRegression(reference, prefixes, tokens[is_usable], self._logits[:, is_usable], self._delta)
        probabilities = fit.mixture.compute_green_probability(fit.scores).clip(
            MIN_ERROR_PROBABILITY, 1 - MIN_ERROR_PROBABILITY
        )
        self.green_probability = np.full(len(tokens), probabilities.mean())
        self.green_probability[is_usable] = probabilities

    def collect_evidence(self, candidate_count: int) -> None:
        """Extract enough logits to identify the true seed among `candidate_count`, or raise NoKey."""
        self.extend_to(INITIAL_TOKEN_COUNT)
        max_token_count = min(self._attack.vocabulary.size, MAX_TOKEN_COUNT)
        target_evidence = EVIDENCE_SAFETY_FACTOR * compute_required_evidence(candidate_count)
        while len(self.green_probability) < max_token_count and self._expected_evidence < target_evidence:
            self.extend_to(2 * len(self.green_probability))
        require_evidence(self._expected_evidence, candidate_count)

    @property
    def _expected_evidence(self) -> float:
        return float(
            SCORED_LIST_FRACTION
            * self.green_probability
            @ np.log(self.green_probability / self.green_probability.mean())
        )

    def find_seed(self, seeds: np.ndarray, permutation_size: int) -> int | None:
        """Return the true seed if it is in `seeds`. A small fit can be overconfident, so a miss is retried on more."""
        self.collect_evidence(len(seeds))
        if not len(matches := self.filter_seeds(seeds, permutation_size, len(seeds))):
            self.extend_to(min(MAX_TOKEN_COUNT, RETRY_TOKEN_FACTOR * len(self.green_probability)))
            matches = self.filter_seeds(seeds, permutation_size, len(seeds))
        return int(matches[0]) if len(matches) else None

    def filter_seeds(self, seeds: np.ndarray, permutation_size: int, candidate_count: int) -> np.ndarray:
        """Return the `seeds` whose permutation matches the estimate, when `candidate_count` are tested in total."""
        probabilities = self.green_probability[self._attack.vocabulary.size - permutation_size :]
        log_ratios = np.zeros(permutation_size, np.float32)
        log_ratios[permutation_size - len(probabilities) :] = np.log(probabilities / probabilities.mean())[::-1]
        draw_count = int(SCORED_LIST_FRACTION * probabilities.mean() * permutation_size)
        survivors = mt19937.filter_seeds(seeds.astype(np.uint32, copy=False), log_ratios, draw_count)
        scores = mt19937.score_seeds(survivors, log_ratios, draw_count)
        return survivors[scores > compute_required_evidence(candidate_count)]


def compute_required_evidence(candidate_count: int) -> float:
    """Return the threshold on the log likelihood ratio. A wrong seed's ratio has mean 1 even if P(green) is wrong."""
    return math.log(candidate_count) + EVIDENCE_MARGIN


def require_evidence(expected: float, candidate_count: int) -> None:
    if expected < (required := compute_required_evidence(candidate_count)):
        raise NoKey(
            f"green-list estimates are too noisy to identify a key: expected log-likelihood ratio {expected:.1f} "
            f"< required {required:.1f} for {candidate_count:,} candidates",
            exhausted=False,
        )
