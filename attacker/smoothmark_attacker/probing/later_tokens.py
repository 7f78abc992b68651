"""Detect a watermark that skips a completion's first tokens, and is therefore absent from single-token requests."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.client.parsing import PositionLogprobs
from smoothmark_attacker.client.positions import request_first_positions
from smoothmark_attacker.logit_extraction.grouped import PROMOTION_BIAS
from smoothmark_attacker.probing.prefixes import build_random_prefixes
from smoothmark_attacker.probing.undertrained_tokens import UndertrainedTokens

COMPLETION_COUNT, COMPLETION_LENGTH, COMPARED_POSITIONS = 3, 24, 6
MIN_TOTAL_VARIATION = 0.1  # δ = 1 causes about 0.2 at high entropy, and batching less than 0.01.
BINARY_COMPLETION_COUNT, BINARY_COMPLETION_LENGTH = 20, 16
CONTEXT_WIDTHS = (4, 6)  # The usual width, and the largest whose 64 contexts repeat often enough in so few tokens.
MIN_Z_SCORE = 6.0  # The statistic has a chi-squared tail, so chance exceeds this about once in 50,000 trials.
SCREENING_PROMPT_COUNT = 3


class LateSample(NamedTuple):
    prompt: list[int]
    generated_ids: list[int]  # The completion's tokens before this sample.
    position: PositionLogprobs

    @property
    def prefix_ids(self) -> list[int]:
        return self.prompt + self.generated_ids


def detect_late_logprob_shift(attack: Attack) -> bool | None:
    """Return whether logprobs late in a completion differ from those after the same tokens sent as a prompt."""
    if not attack.allowances.continues:
        return None
    top_k, prompts = attack.allowances.top_k, build_random_prefixes(attack, COMPLETION_COUNT)
    samples = _select_sendable_samples(attack, _request_late_samples(attack, prompts, COMPLETION_LENGTH, top_k))
    # The positions with the lowest top probability are the most sensitive to a watermark.
    if not (samples := sorted(samples, key=lambda sample: max(sample.position.logprobs.values()))[:COMPARED_POSITIONS]):
        return None
    request = CompletionRequest([sample.prefix_ids for sample in samples], logprobs=top_k)
    (first_positions,) = request_first_positions(attack.endpoint, [request])
    distances = [
        _compute_total_variation(sample.position, first_position, top_k)
        for sample, first_position in zip(samples, first_positions, strict=True)
    ]
    return bool(np.median(distances) > MIN_TOTAL_VARIATION + attack.allowances.logprob_std)


def detect_late_sample_mismatch(attack: Attack) -> bool | None:
    """Test completions that are restricted to two under-trained tokens, so that their contexts repeat.

    Under a watermark, the samples after one context all deviate from their probabilities in the same direction.
    """
    capabilities, resolver, undertrained = attack.allowances, attack.endpoint.token_resolver, UndertrainedTokens(attack)
    pair = list({resolver.get_collision_key(token): token for token in undertrained.decodable_ids}.values())[:2]
    has_biased_logprobs = capabilities.bias_shows and capabilities.can_extract_groups
    can_extract_pair = capabilities.bias_works and capabilities.can_extract_logits and capabilities.continues
    if not (has_biased_logprobs or can_extract_pair) or len(pair) < 2:
        return None

    def extract_probabilities(prefixes: Sequence[TokenIds]) -> np.ndarray:
        logits = undertrained.extract_logits(prefixes, pair)
        return expit(logits[:, 0] - logits[:, 1])

    prompts, top_k = build_random_prefixes(attack, BINARY_COMPLETION_COUNT), min(2, capabilities.top_k)
    if not (samples := _request_late_samples(attack, prompts, BINARY_COMPLETION_LENGTH, top_k, pair)):
        return None
    if has_biased_logprobs:
        logprobs = np.array([sample.position.logprobs.get(pair[0], -np.inf) for sample in samples])
        return _has_correlated_residuals(samples, pair[0], np.exp(logprobs).clip(max=1))
    # The logprobs omit the bias, as vLLM's do by default, so the probabilities must be extracted separately. Those
    # after a few prompts are a cheap screening test. Only those after each sample's prefix exclude the model as cause.
    median_probability = np.median(extract_probabilities(prompts[:SCREENING_PROMPT_COUNT]))
    if not _has_correlated_residuals(samples, pair[0], np.full(len(samples), median_probability)):
        return False
    if not (samples := _select_sendable_samples(attack, samples)):
        return None
    return _has_correlated_residuals(samples, pair[0], extract_probabilities([sample.prefix_ids for sample in samples]))


def _request_late_samples(
    attack: Attack, prompts: list[list[int]], length: int, top_k: int, allowed_ids: Sequence[int] = ()
) -> list[LateSample]:
    """Return the second half of each completion whose tokens are all identified, and among any `allowed_ids`."""
    request = CompletionRequest(
        prompts, dict.fromkeys(allowed_ids, PROMOTION_BIAS), top_k, attack.settings.seed, length, ignore_eos=True
    )
    return [
        LateSample(prompt, completion.token_ids[:index], completion.positions[index])
        for prompt, completion in zip(prompts, attack.endpoint.request_completions(request), strict=True)
        if [position.token_id for position in completion.positions] == completion.token_ids
        and (not allowed_ids or set(completion.token_ids) <= set(allowed_ids))
        for index in range(length // 2, len(completion.token_ids))
    ]


def _select_sendable_samples(attack: Attack, samples: list[LateSample]) -> list[LateSample]:
    return [sample for sample in samples if attack.retokenize(sample.prefix_ids) == sample.prefix_ids]


def _compute_total_variation(first: PositionLogprobs, second: PositionLogprobs, top_k: int) -> float:
    """Return the total variation distance between two top-K distributions, each normalized to sum to 1."""
    tokens = list(first.logprobs.keys() | second.logprobs.keys())
    rows = np.exp([[position.logprobs.get(token, -np.inf) for token in tokens] for position in (first, second)])
    rows[rows < np.sort(rows)[:, -min(top_k, len(tokens)), None]] = 0  # The sampled token can be outside the top K.
    return float(np.abs(np.diff(rows / rows.sum(1, keepdims=True), axis=0)).sum() / 2)


def _has_correlated_residuals(samples: list[LateSample], token: int, probabilities: np.ndarray) -> bool:
    return max(_compute_z_score(samples, token, probabilities, width) for width in CONTEXT_WIDTHS) > MIN_Z_SCORE


def _compute_z_score(samples: list[LateSample], token: int, probabilities: np.ndarray, width: int) -> float:
    """Return the standardized sum of products of residuals, over pairs of samples with the same `width`-token context.

    A sample's residual is the indicator of `token`, minus the entry of `probabilities` for that sample.
    """
    residuals: defaultdict[tuple[int, ...], list[tuple[float, float]]] = defaultdict(list)
    for (_, token_ids, position), probability in zip(samples, probabilities, strict=True):
        *earlier_contexts, context = (tuple(token_ids[max(0, end - width) : end]) for end in range(len(token_ids) + 1))
        if context not in earlier_contexts:  # Most schemes do not watermark a repeated context.
            residuals[context].append(((position.token_id == token) - probability, probability * (1 - probability)))
    pair_sums = np.zeros(2)  # Over ordered pairs: the products of the residuals, and of their variances.
    for group in map(np.array, residuals.values()):
        pair_sums += group.sum(0) ** 2 - (group**2).sum(0)
    return float(pair_sums[0] / np.sqrt(2 * pair_sums[1] + 1))
