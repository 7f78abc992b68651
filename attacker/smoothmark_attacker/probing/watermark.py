"""The probe: run each test that the endpoint supports, the most reliable first, until one finds a watermark."""

from contextlib import suppress
from dataclasses import replace

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.errors import RequestRefused
from smoothmark_attacker.logit_extraction import LogitAccess
from smoothmark_attacker.probing.common_tokens import probe_common_tokens
from smoothmark_attacker.probing.green_lists import find_fixed_list_in_common_tokens, find_green_list
from smoothmark_attacker.probing.later_tokens import detect_late_logprob_shift, detect_late_sample_mismatch
from smoothmark_attacker.probing.partial_lists import detect_top_candidates_only, measure_entropy_dependence
from smoothmark_attacker.probing.result import COMMON_FAMILIES, ProbeResult, WatermarkFamily
from smoothmark_attacker.probing.reweighting import find_reweighting
from smoothmark_attacker.probing.sample_tests import classify_sampler, detect_reply_only_context, detect_sample_mismatch
from smoothmark_attacker.probing.text.client import BudgetedProbeClient, NoEquivalentTokens, ProbeBudgetExhausted
from smoothmark_attacker.probing.text.green_lists import find_context_list, find_fixed_list
from smoothmark_attacker.probing.text.samplers import find_late_sampler, find_sampler

# DiPmark doubles some probabilities and zeroes others, which resembles a green list with δ = ln 2 or a huge δ.
MIN_UNAMBIGUOUS_DELTA, MAX_UNAMBIGUOUS_DELTA = 0.9, 20
MAX_TEXT_SAMPLES = 1950  # Together with the handshake, this stays under 2,000 queries.
MAX_LATE_SAMPLES = 900  # for the test of later positions, if it follows the logit tests


def probe_watermark(attack: Attack, *, text_only: bool = False, query_budget: int | None = None) -> ProbeResult:
    """Test the endpoint for a watermark: from its logits, then its samples, and from text if those are unavailable.

    Args:
        attack: The connection and the reference model.
        text_only: Use only the text of completions, even if the endpoint supports logprobs or logit_bias.
        query_budget: The caller's total number of queries, of which the text-only tests use at most half.
    """
    capabilities, result = attack.allowances, ProbeResult()
    with attack.request_log.enter_phase("probe"):
        if not text_only:
            if capabilities.can_extract_logits or capabilities.top_k:
                result = _run_logit_tests(attack)
            if capabilities.top_k and not result.watermark_found:
                result = _run_sample_tests(attack, result)
            # Without logit_bias or continuation, the logprobs of a completion's first token cannot reveal a green list.
            has_tested_lists = capabilities.top_k and (capabilities.can_extract_logits or capabilities.continues)
            if result.watermark_found or has_tested_lists:
                return result
        return replace(_run_text_tests(attack, query_budget), draws_differ=result.draws_differ)


def _run_logit_tests(attack: Attack) -> ProbeResult:
    capabilities, result = attack.allowances, find_green_list(attack)
    is_unambiguous = result.delta is not None and MIN_UNAMBIGUOUS_DELTA < result.delta < MAX_UNAMBIGUOUS_DELTA
    if not is_unambiguous and (reweighting := find_reweighting(attack)):
        return replace(reweighting, first_tokens_marked=True, context_in_reply=False)
    if result.twins_work is False and capabilities.can_extract_groups:
        result = probe_common_tokens(attack) or result
    if not result.green_list and capabilities.access is LogitAccess.FULL_LOGPROBS and capabilities.bias_shows:
        # A watermark on the top candidates that follows logit_bias affects under-trained tokens only if a bias promotes
        # them, so the test is repeated with extraction by logit_bias.
        attack = attack.with_capabilities(replace(capabilities, max_logprobs=capabilities.top_k, packed=False))
        if (biased_result := find_green_list(attack)).green_list:
            result = biased_result
    return _classify_green_list(attack, result) if result.green_list else result


def _classify_green_list(attack: Attack, result: ProbeResult) -> ProbeResult:
    """Set the family of the green list in `result`."""
    capabilities = attack.allowances
    assert result.delta
    if not result.head_only and capabilities.access is LogitAccess.BIASED_TOP_K:
        result = replace(result, head_only=detect_top_candidates_only(attack, result.delta))
    can_test_entropy = capabilities.can_extract_logits and capabilities.top_k and capabilities.continues
    if not result.head_only and result.twins_work and can_test_entropy:
        result = measure_entropy_dependence(attack, result)
    family = WatermarkFamily.FIXED_LIST if result.context_width == 0 else WatermarkFamily.CONTEXT_LIST
    if result.head_only or result.entropy_gate is not None:
        family = WatermarkFamily.SELF_HASH if result.head_only else WatermarkFamily.ENTROPY_GATED_LIST
    in_reply = bool(result.context_in_reply) if capabilities.continues else None
    return replace(result, watermark_found=True, family=family, first_tokens_marked=True, context_in_reply=in_reply)


def _run_sample_tests(attack: Attack, result: ProbeResult) -> ProbeResult:
    """Compare samples with logprobs, and test later positions. `result` is the negative result of the logit tests."""
    result = replace(result, draws_differ=detect_sample_mismatch(attack))
    if result.draws_differ:
        family = classify_sampler(attack)
        in_reply = detect_reply_only_context(attack) if family and result.twins_work else None
        # Unless sampling is narrowed, a green list that is omitted from the logprobs could explain the mismatch.
        result = replace(result, green_list=False if family else None, family=family, context_in_reply=in_reply)
        return replace(result, watermark_found=True, first_tokens_marked=True)
    is_first_token_tested = result.green_list is False and result.draws_differ is False
    in_logprobs = detect_late_logprob_shift(attack)
    in_samples = not in_logprobs and detect_late_sample_mismatch(attack)
    # The copying test names the family. Without logit_bias, it is the only test of later samples.
    if in_samples is not False and (sampler := _find_late_sampler(BudgetedProbeClient(attack, MAX_LATE_SAMPLES))):
        return replace(sampler, draws_differ=True, twins_work=result.twins_work)
    if in_logprobs or in_samples:
        result = replace(result, green_list=None, draws_differ=None if in_logprobs else True)
        return replace(result, watermark_found=True, first_tokens_marked=False if is_first_token_tested else None)
    return _conclude_negative_tests(attack, result) if is_first_token_tested else result


def _find_late_sampler(client: BudgetedProbeClient, *, measure_width: bool = False) -> ProbeResult | None:
    with suppress(ProbeBudgetExhausted, RequestRefused):  # The endpoint may refuse the top-p that makes it copy.
        return find_late_sampler(client, measure_width=measure_width) if client.attack.allowances.continues else None
    return None


def _conclude_negative_tests(attack: Attack, result: ProbeResult) -> ProbeResult:
    """All under-trained tokens can be red under a fixed list, so only a test on other tokens excludes that family."""
    capabilities, families = attack.allowances, [family.value for family in WatermarkFamily]
    if capabilities.can_extract_groups:
        if fixed_list := find_fixed_list_in_common_tokens(attack):
            return _classify_green_list(attack, fixed_list)
    elif capabilities.can_extract_logits:  # At one query or more per logit, that test is too expensive.
        families.remove(WatermarkFamily.FIXED_LIST)
        result = replace(result, green_list=None)
    if not capabilities.continues:
        families.remove(WatermarkFamily.REWEIGHTING)
    return replace(result, families_not_found=families)


def _run_text_tests(attack: Attack, query_budget: int | None) -> ProbeResult:
    max_queries = (
        MAX_TEXT_SAMPLES * attack.allowances.min_reply_tokens
        if query_budget is None
        else min(MAX_TEXT_SAMPLES, query_budget // 2)
    )
    client, context_result = BudgetedProbeClient(attack, max_queries), ProbeResult()
    with suppress(ProbeBudgetExhausted, NoEquivalentTokens):
        if sampler_result := find_sampler(client):
            return sampler_result
        if attack.allowances.continues and (context_result := find_context_list(client)).watermark_found:
            return context_result
    if late_result := _find_late_sampler(client, measure_width=True):
        return late_result
    fixed_result = find_fixed_list(client)
    if fixed_result.green_list is False and context_result.green_list is False:
        return ProbeResult(green_list=False, families_not_found=list(COMMON_FAMILIES))
    return fixed_result if fixed_result.watermark_found else ProbeResult()
