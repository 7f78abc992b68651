"""Detect a green list in the logits, using under-trained tokens."""

from dataclasses import replace
from functools import cache

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.estimation.mixture import fit_mixture
from smoothmark_attacker.estimation.token_offsets import estimate_token_offsets
from smoothmark_attacker.logit_extraction.grouped import PROMOTION_BIAS
from smoothmark_attacker.probing.common_tokens import find_fixed_list_by_regression
from smoothmark_attacker.probing.prefixes import build_random_prefixes
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.probing.substitution import (
    MAX_DISTANCE,
    NOISE_SIGMAS,
    LogitShifts,
    LogitSubstitutionTest,
    find_context_width,
)
from smoothmark_attacker.probing.undertrained_tokens import MIN_DELTA, UndertrainedTokens

MAX_SKIPPED_TOKENS = 3  # KGW's `skip` hashes only the oldest token of its context.
PASSIVE_POSITION_COUNT = 640  # This gives enough observations of about 50 tokens.
# The prefixes that test for a fixed list, where one query extracts a group, one logit, or only a step of a search.
GROUP_PREFIXES, SINGLE_PREFIXES, SEARCH_PREFIXES = 8, 4, 2
GAMMA_PREFIX_COUNT = 32  # Their 640 logits estimate γ to within 0.02.
MAX_UNDERTRAINED_STD = 0.25  # Tokens under-trained in the target vary less, between tokens and between prefixes.
MIN_VARIANCE = 0.01  # This keeps one prefix from getting all the weight.
MIN_COMPONENT_WEIGHT = 0.08  # A smaller component may be one token on which the target was trained.
# Such a token's distance from the others is at most this multiple of its standard deviation between prefixes.
MAX_TRAINED_TOKEN_RATIO = 25
ID_OFFSETS = (0, 17, 123, 201)  # These are arbitrary. Each gives another pair of ids with the same sum.
# In units of δ. A logit's standard deviation is about 0.43 between green lists, and about 0 within one.
MAX_SAME_LIST_STD, MIN_CHANGED_LIST_STD = 0.22, 0.3


def find_green_list(attack: Attack) -> ProbeResult:
    """Test for a context-dependent green list, and then for a fixed one. The result has no family yet."""
    undertrained, capabilities = UndertrainedTokens(attack), attack.allowances
    if can_substitute := capabilities.continues and len(undertrained.input_ids) > 1:
        for use_top_tokens in (False, True) if capabilities.can_extract_logits else (False,):
            if result := _find_context_list(attack, undertrained, use_top_tokens):
                return result
    if capabilities.can_extract_logits:
        result = _find_fixed_list(attack, undertrained)
    elif capabilities.continues and (mixture := estimate_token_offsets(attack, PASSIVE_POSITION_COUNT).mixture):
        result = ProbeResult(True, 0, mixture.delta, mixture.gamma)
    else:
        return ProbeResult(False if can_substitute else None)
    return _check_list_is_fixed(attack, undertrained, result)


def find_fixed_list_in_common_tokens(attack: Attack) -> ProbeResult | None:
    """Test for a fixed list under which the under-trained tokens are all green or all red."""
    result = find_fixed_list_by_regression(attack)
    if result and result.delta and result.delta > max(MIN_DELTA, attack.allowances.logit_step):  # Not a rounding error.
        return _check_list_is_fixed(attack, UndertrainedTokens(attack), result)
    return None


def _find_context_list(attack: Attack, undertrained: UndertrainedTokens, use_top_tokens: bool) -> ProbeResult | None:
    test, capabilities = LogitSubstitutionTest(attack, undertrained), attack.allowances
    is_cheap = capabilities.can_extract_groups and not use_top_tokens
    measure_shifts = cache(lambda distance: test.measure_logit_shifts(distance, use_top_tokens))
    width = find_context_width(measure_shifts, MAX_SKIPPED_TOKENS if is_cheap else 0)
    if not (positives := list(filter(None, map(measure_shifts, range(MAX_DISTANCE if width is None else width))))):
        return None
    delta = LogitShifts(np.concatenate([shifts.significant_magnitudes for shifts in positives]), 0).estimate_delta()
    return ProbeResult(
        green_list=True,
        context_width=width,
        delta=delta,
        gamma=_estimate_gamma(attack, undertrained, delta) if is_cheap else None,
        head_only=use_top_tokens if capabilities.can_extract_logits else None,
        additive=_detect_additive_hash(attack, undertrained, width, delta) if is_cheap else None,
        twins_work=True,
    )


def _estimate_gamma(attack: Attack, undertrained: UndertrainedTokens, delta: float) -> float:
    """Return the mean green fraction, taking in each context the split that minimizes the debiased logits' variance."""
    fractions = []
    for row in undertrained.extract_logits(build_random_prefixes(attack, GAMMA_PREFIX_COUNT)):
        green_counts = np.arange(1, len(row))
        debiased = np.sort(row) - delta * (np.arange(len(row)) >= len(row) - green_counts[:, None])  # [split, token]
        fractions.append(green_counts[debiased.var(1).argmin()] / len(row))
    return float(np.mean(fractions))


def _detect_additive_hash(
    attack: Attack, undertrained: UndertrainedTokens, width: int | None, delta: float
) -> bool | None:
    """Return whether contexts with the same sum of ids share a list. Such contexts can be sent only as token ids."""
    if width is None or width < 2 or attack.uses_chat or not attack.endpoint.accepts_token_ids:
        return None
    words, base_id = attack.reference.sample_word_prefixes(1)[0], attack.vocabulary.size // 4
    offsets = [offset % (base_id + 1) for offset in ID_OFFSETS]  # This keeps the ids valid in a small vocabulary.

    def is_list_shared(contexts: list[tuple[int, int]]) -> bool:
        logits = undertrained.extract_logits([attack.build_prompt_ids([*words, *context]) for context in contexts])
        return bool((logits - logits.mean(0)).std(1).mean() < MAX_SAME_LIST_STD * delta)

    equal_sums_share = is_list_shared([(base_id - offset, base_id + offset) for offset in offsets])
    # This control excludes a hash that ignores both tokens.
    return not is_list_shared([(base_id, base_id + offset) for offset in offsets]) and equal_sums_share


def _find_fixed_list(attack: Attack, undertrained: UndertrainedTokens) -> ProbeResult:
    """Test whether the under-trained tokens form the same two clusters after every prefix."""
    capabilities, tokens = attack.allowances, undertrained.token_ids
    prefix_count = (
        GROUP_PREFIXES
        if capabilities.can_extract_groups
        else SINGLE_PREFIXES
        if capabilities.top_k
        else SEARCH_PREFIXES
    )
    prefixes = build_random_prefixes(attack, prefix_count)
    differences = undertrained.extract_logits(prefixes, tokens) - attack.reference.logprobs(prefixes)[:, tokens]
    differences -= differences.mean(1, keepdims=True)  # [prefix, token]
    prefix_variances = (differences - np.median(differences, 0)).var(1)
    scores = np.average(differences, 0, 1 / (prefix_variances + MIN_VARIANCE))
    mixture, deviations = fit_mixture(scores), np.abs(scores - np.median(scores))
    # A single token counts as a cluster only if it is far more stable than a trained token at that distance would be.
    outlier_std = (differences[:, deviations.argmax()] - np.median(differences, 1)).std()
    has_stable_outlier = prefix_count > SEARCH_PREFIXES and deviations.max() > max(
        MIN_DELTA, MAX_TRAINED_TOKEN_RATIO * outlier_std
    )
    is_separated = mixture.delta > max(MIN_DELTA, NOISE_SIGMAS * mixture.std, capabilities.logit_step)
    is_bimodal = is_separated and (
        MIN_COMPONENT_WEIGHT < mixture.gamma < 1 - MIN_COMPONENT_WEIGHT or has_stable_outlier
    )
    # A few trained tokens can form two clusters by chance, but their logits vary between prefixes.
    max_std = MAX_UNDERTRAINED_STD + undertrained.logit_std + capabilities.logit_step / 12**0.5
    if max(mixture.std if is_bimodal else scores.std(), np.median(prefix_variances) ** 0.5) >= max_std:
        return ProbeResult(twins_work=False)
    if is_bimodal:
        return ProbeResult(True, 0, mixture.delta, mixture.gamma, twins_work=True)
    return ProbeResult(False, twins_work=True)


def _check_list_is_fixed(attack: Attack, undertrained: UndertrainedTokens, result: ProbeResult) -> ProbeResult:
    """Unset the context width if the list changes between a completion's first two positions.

    Every list appears fixed at the first position if that follows a chat template, or if the hash ignores the prompt.
    """
    capabilities = attack.allowances
    if not (result.delta and capabilities.bias_shows and capabilities.can_extract_logits):
        return result
    tokens = undertrained.token_ids[: min(capabilities.top_k, capabilities.max_logit_bias)]
    prefix = attack.build_prompt_ids(attack.reference.passages[0])
    request = CompletionRequest(
        [prefix], dict.fromkeys(tokens, PROMOTION_BIAS), len(tokens), max_tokens=2, ignore_eos=True
    )
    positions = attack.endpoint.request_completions(request)[0].positions
    tokens = [token for token in tokens if all(token in position.logprobs for position in positions)]
    if len(positions) < 2 or positions[0].token_id is None or not tokens:
        return result
    expected = attack.reference.logprobs([prefix, [*prefix, positions[0].token_id]])[:, tokens]
    first, second = [[position.logprobs[token] for token in tokens] for position in positions] - expected
    if (second - first).std() > MIN_CHANGED_LIST_STD * max(1, result.delta) + 2 * capabilities.logprob_std:
        return replace(result, context_width=None, context_in_reply=capabilities.continues or None)
    return result
