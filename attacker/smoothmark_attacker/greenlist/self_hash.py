"""Estimates the green list of Self-Hash, which adds δ only to green tokens among the 41 most likely.

A biased token ends up at least δ above the 41st. A token observed less than δ above it, after any prefix with the same
context, is therefore red. Variants of the prefix are queried one at a time, until the remaining uncertainty is small.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.greenlist.base import DecodingStep
from smoothmark_attacker.greenlist.logit_margin_model import CENSORED_MARGIN, LogitMarginModel
from smoothmark_attacker.greenlist.online import OnlineEstimator, to_batch
from smoothmark_attacker.logit_extraction import TopLogprobs, TopLogprobsRequest
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_shared.models.sampling import create_rng

BIASED_CANDIDATE_COUNT = 41  # transformers uses 40, which the same top K covers.
MIN_SUFFIX_LENGTH = 3  # Every variant keeps this many final tokens, so that the same next tokens stay likely.
LISTED_TOKEN_COUNT = 8  # Each listed token adds two prompt tokens that no prefix cache holds.
MAX_EXPECTED_KL = 0.03  # Per position, due to uncertain estimates. Reaching it takes about 2.5 variants.


@dataclass(frozen=True)
class PrefixVariant:
    """A way to build another prefix with the same green list."""

    source: Literal["listing", "common", "shuffled", "words", "original"]  # Of the tokens before the suffix.
    swaps_tokens: bool = False  # The hash ignores order, and swapping two suffix tokens lowers the top logits.
    dropped_count: int = 0  # Tokens of the original prefix to omit just before the suffix.


# The most informative variant comes first. Listing the top tokens, or reusing the original, keeps them among the 41.
VARIANTS = (
    PrefixVariant("listing", swaps_tokens=True),
    PrefixVariant("common"),
    PrefixVariant("words"),
    PrefixVariant("shuffled", swaps_tokens=True),
    PrefixVariant("original", swaps_tokens=True),
    PrefixVariant("original", dropped_count=12),
)


class SelfHashEstimator(OnlineEstimator):
    name = "a green list among the likeliest tokens, read from the gap that it leaves"
    model: LogitMarginModel

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        super().__init__(attack, probe_result)
        group_size = attack.allowances.top_k - 1
        request_count = max(1, (BIASED_CANDIDATE_COUNT - 2) // group_size)  # These return only candidates for δ.
        self.top_k, self.top_candidates_only = 1 + request_count * group_size, False
        common, shuffled, _, listing = attack.reference.sample_long_prefixes(4)
        long_prefixes = {"common": common, "shuffled": shuffled, "listing": listing}
        # The word prefixes are also the fallback for an original prefix that is too short.
        self._random_prefixes = [
            attack.build_prompt_ids(long_prefixes.get(variant.source, word_prefix))
            for variant, word_prefix in zip(VARIANTS, attack.reference.sample_word_prefixes(len(VARIANTS)), strict=True)
        ]
        self.queries_per_token = 1 + request_count * (1 + len(VARIANTS) / 2)
        self.model = LogitMarginModel(len(VARIANTS) + 1, self.delta, attack.allowances.logprob_std)

    def estimate_top_tokens(self, steps: Sequence[DecodingStep]) -> list[np.ndarray]:
        if watermarked_steps := list(filter(self.has_context, steps)):
            self._query_variants(watermarked_steps)
        self.update_model(watermarked_steps)
        self.gamma = float(self.model.green_odds.detach().sigmoid())
        return [
            self._compute_posterior(step) if step.features else np.zeros(len(step.top_logprobs.tokens))
            for step in steps
        ]

    def set_debias_strength(self, strength: float) -> None:
        """Subtracting more than δ lowers the top K as a whole, so lower the tail too, to keep the entropy unchanged."""
        self.default_green_probability[:] = (1 - 1 / strength) * self.gamma

    def _query_variants(self, steps: Sequence[DecodingStep]) -> None:
        """Set each step's features to the target's and the reference's [token, prefix] margins."""
        prefix_groups = list(map(self._build_variant_prefixes, steps))
        for step, variant_logprobs in zip(steps, self.compute_reference_logprobs(prefix_groups), strict=True):
            token_ids, reference = step.top_logprobs.tokens, np.vstack([variant_logprobs, step.reference_logprobs])
            margins = np.full((len(token_ids), len(VARIANTS) + 1), np.nan, np.float32)
            margins[:, -1] = _compute_margins(token_ids, step.top_logprobs)
            kth_logprobs = np.partition(reference, -self.top_k)[:, -self.top_k, None]
            step.features = (margins, (reference[:, token_ids] - kth_logprobs).T)
        # Below δ = 2 the limit shrinks, since the same fraction of a weaker bias must be removed to evade detection.
        rows, max_kl = list(range(len(steps))), MAX_EXPECTED_KL * min(1.0, self.delta / 2)
        for column in range(len(VARIANTS)):
            if not (rows := [row for row in rows if self._compute_expected_kl(steps[row]) > max_kl]):
                break
            requests = [TopLogprobsRequest(prefix_groups[row][column]) for row in rows]
            with self.attack.request_log.enter_phase("colour"):
                for row, top_logprobs in zip(rows, self.attack.reader.look(requests, self.top_k), strict=True):
                    steps[row].features[0][:, column] = _compute_margins(steps[row].top_logprobs.tokens, top_logprobs)

    def _build_variant_prefixes(self, step: DecodingStep) -> list[list[int]]:
        suffix_length, generator = max(self.context_width, MIN_SUFFIX_LENGTH), create_rng(len(step.prefix))
        top_ids = step.top_logprobs.tokens[:LISTED_TOKEN_COUNT].tolist()
        listed_ids = [token_id for token_id in top_ids if token_id not in self.attack.vocabulary.special_ids]
        prefixes = []
        for variant, prefix in zip(VARIANTS, self._random_prefixes, strict=True):
            suffix = list(step.prefix[-suffix_length:])
            if variant.swaps_tokens and len(suffix) == suffix_length:
                # The swapped tokens must both be inside the context, or both precede it.
                index = suffix_length - 2 if self.context_width == 2 else 0
                suffix[index], suffix[index + 1] = suffix[index + 1], suffix[index]
            if variant.source == "listing":
                prefix = (
                    prefix + generator.permutation(listed_ids).tolist() + generator.permutation(listed_ids).tolist()
                )
            elif variant.source == "original":
                prefix = self.attack.drop_last_tokens(step.prefix, suffix_length + variant.dropped_count) or prefix
            prefixes.append(prefix + suffix)
        return prefixes

    def _compute_posterior(self, step: DecodingStep) -> np.ndarray:
        with torch.no_grad():
            return self.model.compute_green_probability(*to_batch(step.features))[0].numpy()

    def _compute_expected_kl(self, step: DecodingStep) -> float:
        """Return the expected KL divergence from the unwatermarked distribution, to second order in δ."""
        green_probability = self._compute_posterior(step)
        weights = np.exp(step.top_logprobs.logprobs - self.delta * green_probability)
        probabilities = weights / (weights.sum() + step.top_logprobs.tail_mass)
        variances = green_probability * (1 - green_probability)
        return float(self.delta**2 / 2 * (probabilities * (1 - probabilities)) @ variances)


def _compute_margins(token_ids: np.ndarray, top_logprobs: TopLogprobs) -> np.ndarray:
    margins = np.full(len(token_ids), CENSORED_MARGIN)
    _, indices, ranks = np.intersect1d(token_ids, top_logprobs.tokens, return_indices=True)
    margins[indices] = top_logprobs.logprobs[ranks] - top_logprobs.logprobs.min()
    return margins
