"""Detect green lists that are applied conditionally: only at high entropy, or only to the top candidates."""

from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.special import entr

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.client.positions import request_first_positions
from smoothmark_attacker.estimation.tail_distribution import estimate_tail_distribution
from smoothmark_attacker.probing.prefixes import request_top_logprobs, select_high_entropy_prefixes
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.probing.substitution import NOISE_SIGMAS, ROUNDING_STEPS
from smoothmark_attacker.probing.undertrained_tokens import MIN_DELTA, UndertrainedTokens

LOW_ENTROPY_TEXTS = ("1 2 3 4 5 6 7 8", "A B C D E F G H", "1, 2, 3, 4, 5, 6, 7")  # Any model continues these.
# An entropy threshold is usually low, so most of the selected prefixes are the candidates of lowest entropy.
CANDIDATE_COUNT, LOW_ENTROPY_COUNT, HIGHER_ENTROPY_COUNT = 128, 24, 16
MIN_WATERMARKED_RANGE = 0.7  # In units of δ. Under-trained logits with a larger range include green and red tokens.
TAIL_SAMPLE_COUNT = 48  # About 30 of these are outside the top 40, and a quarter or more of those are green.
INCREASE_TOLERANCE = 1 / 3  # Relative to δ.
DELTA_TOLERANCE = 0.25  # Relative to δ. The estimate of a constant δ is within 0.15.
MIN_SEPARATION = 5.0  # In within-cluster standard deviations. Splitting one normal cluster gives about 2.7.
MIN_OTHER_SHIFTS = 4  # The number of positions, out of about 40, whose shift must be neither 0 nor δ.
MIN_CASE_COUNT = 2  # A single case could be chance.


def measure_entropy_dependence(attack: Attack, result: ProbeResult) -> ProbeResult:
    """Set `entropy_gate` and `delta_varies`. Under a gate, each position's shift is either 0 or `result.delta`."""
    undertrained, reference, delta = UndertrainedTokens(attack), attack.reference, result.delta
    assert delta
    tolerance = NOISE_SIGMAS * undertrained.logit_std + ROUNDING_STEPS * attack.allowances.logit_step

    def count_other_shifts(logits: np.ndarray) -> int:
        shifts = np.array(list(map(_estimate_shift, logits)))
        is_shifted = shifts > max(MIN_DELTA, tolerance)
        return int((is_shifted & (np.abs(shifts - delta) > max(DELTA_TOLERANCE * delta, tolerance))).sum())

    prefixes = [attack.build_prompt_ids(attack.vocabulary.encode(text, as_prompt=False)) for text in LOW_ENTROPY_TEXTS]
    logits, min_range = undertrained.extract_logits(prefixes), MIN_WATERMARKED_RANGE * delta
    if max((np.ptp(logits, axis=1) < min_range).sum(), count_other_shifts(logits)) < MIN_CASE_COUNT:
        return result
    candidates = [attack.build_prompt_ids(prefix) for prefix in reference.get_natural_prefixes(CANDIDATE_COUNT)]
    order = entr(np.exp(reference.logprobs(candidates))).sum(1).argsort()
    selected = [
        candidates[index]
        for index in [*order[:LOW_ENTROPY_COUNT], *order[LOW_ENTROPY_COUNT :: CANDIDATE_COUNT // HIGHER_ENTROPY_COUNT]]
    ]
    prefixes, logits = prefixes + selected, np.concatenate([logits, undertrained.extract_logits(selected)])
    if count_other_shifts(logits) >= MIN_OTHER_SHIFTS:
        return replace(result, delta_varies=True)
    if len(skipped := list(compress(prefixes, np.ptp(logits, axis=1) < min_range))) < MIN_CASE_COUNT:
        return result
    max_entropy = max(
        float(entr(np.exp(top.logprobs)).sum() + entr(estimate_tail_distribution(top, weights)).sum())
        for top, weights in zip(request_top_logprobs(attack, skipped), np.exp(reference.logprobs(skipped)), strict=True)
    )
    return replace(result, entropy_gate=max_entropy, delta_varies=False)


def _estimate_shift(logits: np.ndarray) -> float:
    """Return the distance between the two clusters of `logits`, or 0 if they are not two well-separated clusters."""
    ascending = np.sort(logits)
    lower, upper = np.split(ascending, [int(np.diff(ascending).argmax()) + 1])
    shift = float(upper.mean() - lower.mean())
    std = np.concatenate([lower - lower.mean(), upper - upper.mean()]).std()
    return shift if min(len(lower), len(upper)) >= MIN_CASE_COUNT and shift > MIN_SEPARATION * std else 0.0


def detect_top_candidates_only(attack: Attack, delta: float) -> bool:
    """Return whether tail tokens gain `delta` only after logit_bias promotes them, as under transformers' Self-Hash."""
    (prefix,) = select_high_entropy_prefixes(attack, 1)
    request = CompletionRequest([prefix] * TAIL_SAMPLE_COUNT, logprobs=1, seed=attack.settings.seed)
    (positions,) = request_first_positions(attack.endpoint, [request])
    unbiased = {token: logprob for position in positions for token, logprob in position.logprobs.items()}
    tokens = sorted(unbiased, key=unbiased.__getitem__, reverse=True)
    promoted_logits = UndertrainedTokens(attack).extract_logits([prefix], tokens)[0]
    increases = promoted_logits - [unbiased[token] - unbiased[tokens[0]] for token in tokens]
    match_count = (np.abs(increases / delta - 1) < INCREASE_TOLERANCE).sum()
    return bool(match_count >= MIN_CASE_COUNT and delta > 8 * attack.allowances.noise)
