"""The substitution test on logits: substitute an under-trained token in the prefix, and test for shifts of δ."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, compress

import numpy as np
from scipy.special import entr

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.client.precision import detect_binary_step
from smoothmark_attacker.probing.prefixes import request_top_logprobs
from smoothmark_attacker.probing.undertrained_tokens import MIN_DELTA, UndertrainedTokens, build_substitutions

LEADING_TOKEN_COUNT = 10  # The number of a passage's tokens that precede the substitution.
MAX_DISTANCE = 15  # The rest of a passage limits the distance.
PASSAGES_PER_DISTANCE = 4
MIN_VARIANT_COUNT = 4  # With so few variants, none is discarded as an outlier.
# In nats. An entropy gate skips positions of lower entropy, which would be mistaken for the end of the context.
MIN_ENTROPY = 2.0
TOP_TOKEN_COUNT = 13  # So few stay among the candidates that Self-Hash biases, under any substitution.
CHEAP_EXTRACTIONS, EXPENSIVE_EXTRACTIONS = 12, 2  # Per variant, divided between repeats and passages.
# At least a fifth of the token pairs shift equally under a substitution, so that quantile measures the noise.
NEGLIGIBLE_NOISE, NOISE_QUANTILE = 0.02, 0.2
MIN_SIGNIFICANT_FRACTION = 0.1
# A shift is an outlier if it is further than this fraction of δ from every multiple of δ.
RELATIVE_TOLERANCE, MAX_OUTLIER_FRACTION = 0.25, 0.25
# If the target was trained on one or two of the input tokens, most shifts are 0, which masks that half of the
# significant ones are outliers. Those therefore have a separate limit.
MAX_SIGNIFICANT_OUTLIER_FRACTION = 0.35
NOISE_SIGMAS = 4  # The endpoint's noise exceeds this many standard deviations about once in 10,000 trials.
# In half precision, rounding alone separates two top tokens by two steps. It separates two under-trained tokens by
# one step that is up to twice as coarse, since their logits are larger in magnitude.
ROUNDING_STEPS = 2.5

PrefixVariants = list[list[int]]  # One passage under each substitution.


@dataclass(frozen=True)
class LogitShifts:
    """The absolute change in the difference of two logits, for each pair of tokens and each pair of variants."""

    magnitudes: np.ndarray
    threshold: float  # A larger shift is significant.
    logit_step: float = 0.0  # The rounding step of half-precision logits.

    @property
    def significant_magnitudes(self) -> np.ndarray:
        return self.magnitudes[self.magnitudes > self.threshold]

    def estimate_delta(self) -> float:
        """Return the median of the main cluster, since a shift is δ or 2δ, and mostly δ."""
        significant = self.significant_magnitudes
        return float(np.median(significant[np.abs(significant / np.median(significant) - 1) < 0.5]))

    def __bool__(self) -> bool:
        """Return whether many shifts are significant and near multiples of one value, as only a green list causes."""
        magnitudes, significant = self.magnitudes, self.significant_magnitudes
        if len(significant) <= MIN_SIGNIFICANT_FRACTION * len(magnitudes):
            return False
        unit = np.median(significant)
        residuals = np.abs(magnitudes - unit * np.round(magnitudes / unit))
        is_outlier = residuals > RELATIVE_TOLERANCE * unit + self.logit_step
        return bool(
            is_outlier.mean() < MAX_OUTLIER_FRACTION
            and is_outlier[magnitudes > self.threshold].mean() < MAX_SIGNIFICANT_OUTLIER_FRACTION
        )


class LogitSubstitutionTest:
    def __init__(self, attack: Attack, undertrained: UndertrainedTokens) -> None:
        self._attack, self._undertrained, self._capabilities = attack, undertrained, attack.allowances
        is_cheap = self._capabilities.can_extract_groups or not self._capabilities.can_extract_logits
        extraction_count = CHEAP_EXTRACTIONS if is_cheap else EXPENSIVE_EXTRACTIONS
        self._max_passages = int(np.clip(extraction_count // undertrained.repeat_count, 1, PASSAGES_PER_DISTANCE))

    def build_prefixes(self, distance: int) -> list[PrefixVariants]:
        """Return [passage, variant] prefixes with `distance` tokens after the substitution, high entropy first."""
        attack, undertrained, passages = self._attack, self._undertrained, self._attack.reference.passages
        stride, length = len(passages) // PASSAGES_PER_DISTANCE, LEADING_TOKEN_COUNT + distance
        substitutions = build_substitutions([distance], min(undertrained.variant_count, len(undertrained.input_ids)))
        prefixes = [
            [
                attack.build_prompt_ids(undertrained.apply_substitution(passage[:length], substitution))
                for substitution in substitutions
            ]
            for passage in passages[distance % stride :: stride]
        ]
        entropies = entr(np.exp(attack.reference.logprobs([variants[0] for variants in prefixes]))).sum(1)
        return [prefixes[index] for index in np.argsort(entropies < MIN_ENTROPY, kind="stable")]

    def measure_logit_shifts(self, distance: int, use_top_tokens: bool) -> LogitShifts:
        """Measure the shifts of the top tokens if `use_top_tokens`, and otherwise of under-trained ones if possible.

        The half-precision step grows with the logits, so the passages with the finest step are tried first.
        """
        passages = self.build_prefixes(distance)
        count = 1 if self._capabilities.can_extract_logits and not use_top_tokens else self._max_passages
        steps = np.array(list(map(self._measure_logit_step, passages)))
        for step in np.unique(steps)[:count].tolist():
            if shifts := self._compare_variants(list(compress(passages, steps == step))[:count], use_top_tokens, step):
                break
        return shifts

    def _compare_variants(self, passages: list[PrefixVariants], use_top_tokens: bool, step: float) -> LogitShifts:
        """The input tokens differ slightly, which perturbs top tokens, so only the least noisy variant pairs count."""
        shifts_by_pair, logit_std = [], self._undertrained.logit_std
        for variants in passages:
            logits = self._extract_logits(variants, use_top_tokens)
            # With top tokens the noise filter removes an outlier, and Self-Hash shifts too few to discard a variant.
            if self._capabilities.can_extract_logits and not use_top_tokens and len(logits) > MIN_VARIANT_COUNT:
                # A larger target may be trained on one input token. A hash separates all variants, so little is lost.
                logits = np.delete(logits, (logits - np.median(logits, 0)).var(1).argmax(), 0)
            for first, second in combinations(logits, 2):
                if len(changes := (first - second)[~np.isnan(first - second)]) > 1:
                    shifts_by_pair.append(np.abs(changes - changes[:, None])[np.triu_indices(len(changes), 1)])
        noise = np.array([np.quantile(shifts, NOISE_QUANTILE) for shifts in shifts_by_pair])
        max_noise = max(NEGLIGIBLE_NOISE, logit_std, np.quantile(noise, 1 / len(passages)) if shifts_by_pair else 0)
        threshold = max(MIN_DELTA, NOISE_SIGMAS * logit_std, ROUNDING_STEPS * step)
        return LogitShifts(np.concatenate([[], *compress(shifts_by_pair, noise <= max_noise)]), threshold, step)

    def _measure_logit_step(self, variants: PrefixVariants) -> float:
        if not self._capabilities.logit_step:
            return 0.0
        return max(detect_binary_step(top.logprobs) for top in request_top_logprobs(self._attack, variants))

    def _extract_logits(self, variants: PrefixVariants, use_top_tokens: bool) -> np.ndarray:
        """Return [variant, token] logits. If only the top K are available, the other entries are NaN."""
        if self._capabilities.can_extract_logits:
            top_tokens = self._select_top_tokens(variants[0]) if use_top_tokens else None
            return self._undertrained.extract_logits(variants, top_tokens)
        top_logprobs = request_top_logprobs(self._attack, variants)
        tokens = np.unique(np.concatenate([top.tokens for top in top_logprobs]))
        logits = np.full((len(variants), len(tokens)), np.nan)
        for row, top in zip(logits, top_logprobs, strict=True):
            row[np.searchsorted(tokens, top.tokens)] = top.logprobs
        return logits

    def _select_top_tokens(self, prefix: TokenIds) -> list[int]:
        """Return tokens that rank high under both models. One at Self-Hash's rank cutoff would shift at any change."""
        logprobs, has_top_k = self._attack.reference.logprobs([prefix])[0], self._capabilities.top_k
        tokens = request_top_logprobs(self._attack, [prefix])[0].tokens if has_top_k else np.arange(len(logprobs))
        return tokens[np.argsort(-logprobs[tokens])][: min(TOP_TOKEN_COUNT, self._undertrained.group_size)].tolist()


def find_context_width(has_effect: Callable[[int], object], max_skipped: int = 0) -> int | None:
    """Return one more than the last distance at which a substitution `has_effect`, or None if that is too far.

    A hash may ignore tokens within its context, so the search continues past `max_skipped` consecutive negatives.
    """
    width = 0
    for distance in range(MAX_DISTANCE):
        if has_effect(distance):
            width = distance + 1
        elif distance - width >= max_skipped:
            return width
    return None
