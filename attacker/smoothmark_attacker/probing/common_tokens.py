"""Detect a green list without under-trained tokens. Common tokens' logits are noisier, but there are many of them."""

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.estimation.greenlist_regression import GreenlistRegression
from smoothmark_attacker.estimation.mixture import compute_mixture_gain, fit_mixture
from smoothmark_attacker.probing.prefixes import build_random_prefixes
from smoothmark_attacker.probing.result import ProbeResult

COMMON_TOKEN_COUNT = 381  # This is an anchor and 20 groups of 19.
PREFIX_COUNT = 8  # Over this many prefixes, context-dependent lists average out.
MAX_CONTEXT_WIDTH, CONTEXT_COUNT, TOKENS_PER_CONTEXT = 4, 3, 96
# The log likelihood per token that a second mixture component must gain. It is larger where there are fewer tokens.
MIN_FIXED_LIST_GAIN, MIN_CONTEXT_LIST_GAIN = 0.02, 0.04
MIN_COMPONENT_WEIGHT = 0.1  # A smaller component is the tail of the disagreement between the models.


def find_fixed_list_by_regression(attack: Attack) -> ProbeResult | None:
    tokens = np.argsort(-attack.reference.token_frequencies)[:COMMON_TOKEN_COUNT]
    prefixes = build_random_prefixes(attack, PREFIX_COUNT)
    (logits,) = attack.reader.read([(prefixes, tokens.tolist())])
    regression = GreenlistRegression(attack.reference, prefixes, tokens, logits)
    if compute_mixture_gain(regression.scores, mixture := regression.mixture) > MIN_FIXED_LIST_GAIN:
        return ProbeResult(True, 0, mixture.delta, mixture.gamma, twins_work=False)
    return None


def probe_common_tokens(attack: Attack) -> ProbeResult | None:
    """Find the smallest context width at which the logit differences, averaged over prefixes, form two clusters."""
    if fixed_list := find_fixed_list_by_regression(attack):
        return fixed_list
    reference = attack.reference
    word_rows = reference.sample_word_prefixes(PREFIX_COUNT + CONTEXT_COUNT)
    # The most frequent tokens are left out, since their logits depend most on the context.
    tokens = np.argsort(-reference.token_frequencies)[:COMMON_TOKEN_COUNT][-TOKENS_PER_CONTEXT:].tolist()
    for width in range(1, MAX_CONTEXT_WIDTH + 1) if attack.allowances.continues else ():
        groups = [
            [attack.build_prompt_ids(words + context[:width]) for words in word_rows[:PREFIX_COUNT]]
            for context in word_rows[PREFIX_COUNT:]
        ]
        target = _center_mean_logits(attack.reader.read([(group, tokens) for group in groups]))
        predictor = _center_mean_logits([reference.logprobs(group)[:, tokens] for group in groups])
        scores = target - predictor * (predictor @ target) / (predictor @ predictor)
        mixture = fit_mixture(scores)
        is_balanced = MIN_COMPONENT_WEIGHT < mixture.gamma < 1 - MIN_COMPONENT_WEIGHT
        if is_balanced and compute_mixture_gain(scores, mixture) > MIN_CONTEXT_LIST_GAIN:
            return ProbeResult(True, width, mixture.delta, mixture.gamma, twins_work=False)
    return None


def _center_mean_logits(groups: list[np.ndarray]) -> np.ndarray:
    """Average each [prefix, token] group over its prefixes, center it, and concatenate the results."""
    return np.concatenate([row - row.mean() for row in (logits.mean(0) for logits in groups)])
