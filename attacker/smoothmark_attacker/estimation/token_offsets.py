"""Estimate each token's logit offset from the reference by censored regression on top-K logprobs (no logit_bias)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.estimation.mixture import LogisticMixture, compute_mixture_gain, fit_mixture

COMPLETION_LENGTH = 20  # Many short completions cover more distinct tokens than a few long ones.
CANDIDATE_COUNT = 48  # The watermarked top 20 at a position come mostly from the reference's top 48.
CENSORED_WEIGHT = 0.25  # A token outside the top K is less informative than one whose logprob is returned.
# After this many observations, the disagreement between the two models dominates the error of a token's offset.
MIN_OBSERVATION_COUNT = 12
MIN_MIXTURE_TOKENS = 30  # The number of well-observed tokens that fitting a mixture requires.
# A mixture is significant if it gains this much log likelihood per token and each component has this weight.
MIN_MIXTURE_GAIN, MIN_COMPONENT_WEIGHT = 0.04, 0.12
OFFSET_PRIOR_STD = 2.0  # This is about the size of a typical δ.
INITIAL_SLOPE, INITIAL_LOG_SCALE = 0.9, -0.6  # These were measured on pairs of GPT-2 and of SmolLM2 models.
STEP_COUNT, LEARNING_RATE = 150, 0.15  # With these, Adam can move an offset by a large δ.


@dataclass(frozen=True)
class TokenOffsetFit:
    offsets: np.ndarray  # [vocabulary]: the target's logit minus the value predicted from the reference's
    observation_counts: np.ndarray  # [vocabulary]: a censored observation counts as CENSORED_WEIGHT
    mixture: LogisticMixture | None  # None unless the offsets form two significant clusters


def compute_logistic_log_density(z: torch.Tensor) -> torch.Tensor:
    return -z - 2 * F.softplus(-z)


def estimate_token_offsets(attack: Attack, position_count: int) -> TokenOffsetFit:
    """Request completions with top-K logprobs at about `position_count` positions, and fit each token's offset."""
    reference, top_k, vocabulary_size = attack.reference, attack.allowances.top_k, attack.vocabulary.size
    prefixes = list(map(attack.build_prompt_ids, reference.get_natural_prefixes(position_count // COMPLETION_LENGTH)))
    request = CompletionRequest(prefixes, logprobs=top_k, max_tokens=COMPLETION_LENGTH, seed=attack.settings.seed)
    rows = []
    for prefix, completion in zip(prefixes, attack.endpoint.request_completions(request), strict=True):
        sampled_ids = [position.token_id for position in completion.positions]
        usable_count = sampled_ids.index(None) + 1 if None in sampled_ids else len(sampled_ids)
        known_ids = [token for token in sampled_ids[: usable_count - 1] if token is not None]
        # The reference selects the candidates, so that the selection is independent of the green list.
        reference_logits = reference.runner.compute_last_logits(prefix + known_ids, max(1, usable_count))
        top = reference_logits.log_softmax(-1).topk(CANDIDATE_COUNT)
        for position, tokens, logprobs in zip(
            completion.positions, top.indices.tolist(), top.values.tolist(), strict=False
        ):
            cutoff = sorted(position.logprobs.values(), reverse=True)[:top_k][-1]
            rows.append(
                (tokens, logprobs, [max(cutoff, position.logprobs.get(token, cutoff)) - cutoff for token in tokens])
            )
    token_ids, reference_logprobs, margins = (torch.tensor(column) for column in zip(*rows, strict=True))
    offsets = _fit_censored_regression(token_ids, reference_logprobs, margins, vocabulary_size)
    counts = np.bincount(token_ids.ravel(), np.where(margins > 0, 1, CENSORED_WEIGHT).ravel(), vocabulary_size)
    return TokenOffsetFit(offsets, counts, _fit_significant_mixture(offsets[counts >= MIN_OBSERVATION_COUNT]))


def _fit_significant_mixture(offsets: np.ndarray) -> LogisticMixture | None:
    if len(offsets) < MIN_MIXTURE_TOKENS:
        return None
    mixture = fit_mixture(offsets)
    is_balanced = MIN_COMPONENT_WEIGHT < mixture.gamma < 1 - MIN_COMPONENT_WEIGHT
    return mixture if is_balanced and compute_mixture_gain(offsets, mixture) > MIN_MIXTURE_GAIN else None


def _fit_censored_regression(
    token_ids: torch.Tensor, reference_logprobs: torch.Tensor, margins: torch.Tensor, vocabulary_size: int
) -> np.ndarray:
    """Fit margin = slope × reference logprob + the position's intercept + the token's offset, censored at 0.

    The tensors are [position, candidate], and a margin is a logprob minus the K-th. Returns [vocabulary] offsets.
    """
    offsets = torch.zeros(vocabulary_size, requires_grad=True)
    intercepts = torch.zeros(len(token_ids), 1, requires_grad=True)
    slope, log_scale = (torch.tensor(initial, requires_grad=True) for initial in (INITIAL_SLOPE, INITIAL_LOG_SCALE))
    centered = reference_logprobs - reference_logprobs.mean(1, keepdim=True)
    optimizer = torch.optim.Adam([offsets, intercepts, slope, log_scale])
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEP_COUNT)
        z = (margins - slope * centered - intercepts - offsets[token_ids]) / log_scale.exp()
        log_likelihood = torch.where(margins > 0, compute_logistic_log_density(z) - log_scale, F.logsigmoid(z)).sum()
        optimizer.zero_grad()
        (offsets.square().sum() / (2 * OFFSET_PRIOR_STD**2) - log_likelihood).backward()
        optimizer.step()
    return offsets.detach().numpy()
