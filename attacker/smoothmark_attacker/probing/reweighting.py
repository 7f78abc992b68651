"""Detect a watermark that zeroes probabilities, as DiPmark does: top tokens disappear under a substitution."""

from functools import cache
from itertools import permutations

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.probing.prefixes import request_top_logprobs
from smoothmark_attacker.probing.result import ProbeResult, WatermarkFamily
from smoothmark_attacker.probing.substitution import LogitSubstitutionTest, PrefixVariants, find_context_width
from smoothmark_attacker.probing.undertrained_tokens import UndertrainedTokens
from smoothmark_shared.wire import MAX_BIAS

PASSAGES_PER_DISTANCE = 2
MIN_LOGIT_MARGIN = 1.0  # Above the K-th logprob. Neither rounding nor a substitution alone moves a token so far.
MIN_MISSING_FRACTION = 0.12  # The expected fraction is DiPmark's α, which defaults to 0.45.
FORCED_TOKEN_COUNT = 8  # logit_bias can force every missing token under a strong green list, but few under DiPmark.


def find_reweighting(attack: Attack) -> ProbeResult | None:
    undertrained = UndertrainedTokens(attack)
    if not (attack.allowances.top_k and attack.allowances.continues and len(undertrained.input_ids) > 1):
        return None
    test = LogitSubstitutionTest(attack, undertrained)
    find_missing = cache(lambda distance: _find_missing_tokens(attack, test.build_prefixes(distance)))
    if (width := find_context_width(find_missing)) == 0:
        return None
    if attack.allowances.bias_works:
        missing = find_missing(0)
        forced = missing[:: -(-len(missing) // FORCED_TOKEN_COUNT) or 1]
        responses = attack.endpoint.request_all(
            [CompletionRequest([prefix], {token: MAX_BIAS}, logprobs=1) for prefix, token in forced]
        )
        success_count = sum(
            completion.token_ids == [token] for (_, token), (completion,) in zip(forced, responses, strict=True)
        )
        if success_count >= len(forced) / 2:
            return None
    elif width == 1:  # Input tokens on which the target was trained would have the same effect.
        return None
    return ProbeResult(False, width, watermark_found=True, family=WatermarkFamily.REWEIGHTING, twins_work=True)


def _find_missing_tokens(attack: Attack, passages: list[PrefixVariants]) -> list[tuple[list[int], int]]:
    """Return each (variant, token) where a token well inside another variant's top K is missing, if there are many."""
    trial_count, missing = 0, []
    for variants in passages[:PASSAGES_PER_DISTANCE]:
        for (_, first), (prefix, second) in permutations(
            zip(variants, request_top_logprobs(attack, variants), strict=True), 2
        ):
            cutoff = max(first.logprobs[-1], second.logprobs[-1]) + MIN_LOGIT_MARGIN + attack.allowances.logprob_std
            tokens = first.tokens[first.logprobs > cutoff].tolist()
            trial_count += len(tokens)
            missing += [(prefix, token) for token in tokens if token not in second.tokens]
    return missing if len(missing) > MIN_MISSING_FRACTION * trial_count else []
