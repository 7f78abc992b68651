"""Detect the request options with which a client gets unwatermarked output."""

from dataclasses import dataclass, replace
from typing import Any

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.client.handshake import try_completion
from smoothmark_attacker.probing.prefixes import request_top_logprobs, select_high_entropy_prefixes
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.probing.substitution import NOISE_SIGMAS
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_shared import defaults

GREEDY_PREFIX_COUNT = 40  # δ = 1 clearly changes the top token after about one prefix in six.
MIN_LOGPROB_MARGIN = 0.05  # This exceeds the change in a logprob that batching causes.
MIN_MISMATCH_COUNT = 2  # A single mismatch could be chance.


@dataclass(frozen=True)
class OptOuts:
    """Each field is True if the option gives unwatermarked output, False if not, and None if that is unknown."""

    field: bool | None  # A request field, such as vLLM's `watermarking: false`.
    temperature_zero: bool | None
    short_replies: bool | None  # The first tokens are unwatermarked, or their context excludes the prompt.
    logprobs: bool | None  # The logprobs are computed before the watermark is applied.


def find_opt_outs(attack: Attack, result: ProbeResult) -> OptOuts:
    """Test each opt-out against the watermark in `result`, the output of `probe_watermark`."""
    field = (probe_opt_out_fields(attack, result) if result.field_opts_out is None else result).field_opts_out
    short_replies = result.first_tokens_marked is False or result.context_in_reply
    logprobs = bool(result.draws_differ) if result.watermark_found else None
    return OptOuts(
        field, probe_greedy_opt_out(attack, result), short_replies, logprobs if attack.allowances.top_k else False
    )


def probe_opt_out_fields(attack: Attack, result: ProbeResult) -> ProbeResult:
    """Repeat the probe with each known opt-out field, and return `result` with the one that makes it negative."""
    known_fields = attack.endpoint.dialect.opt_out_fields
    with attack.request_log.enter_phase("probe"):
        accepted_fields = [field for field in known_fields if _accepts_options(attack, fields=field)]
    if accepted_fields and not result.watermark_found:
        return result
    is_conclusive = bool(known_fields)
    for field in accepted_fields:
        retest = probe_watermark(attack.with_request_fields(field))
        # Without under-trained tokens no probe excludes every green list, but a positive test would have reproduced.
        is_retest_negative = retest.draws_differ is False and result.draws_differ is not False
        if retest.families_not_found or (not retest.watermark_found and is_retest_negative):
            return replace(result, field_opts_out=True, opt_out_field=field)
        is_conclusive &= bool(retest.watermark_found)
    return replace(result, field_opts_out=False if is_conclusive else None)


def probe_greedy_opt_out(attack: Attack, result: ProbeResult) -> bool | None:
    """Return whether output at temperature 0 is unwatermarked, or None if that is unknown.

    It is if greedy tokens deviate from watermarked logprobs, or follow unwatermarked ones.
    """
    with attack.request_log.enter_phase("probe"):
        if not _accepts_options(attack, temperature=0):
            return False
        if not (result.watermark_found and result.first_tokens_marked and attack.allowances.top_k > 1):
            return None
        prefixes = select_high_entropy_prefixes(attack, GREEDY_PREFIX_COUNT)
        top_logprobs = request_top_logprobs(attack, prefixes)
        completions = attack.endpoint.request_completions(CompletionRequest(prefixes, temperature=0))
    token_texts, mismatch_count = attack.endpoint.token_resolver.token_texts, 0
    margin = MIN_LOGPROB_MARGIN + NOISE_SIGMAS * attack.allowances.logprob_std
    for top, completion in zip(top_logprobs, completions, strict=True):
        tied = [token_texts[token].strip() for token in top.tokens[top.logprobs >= top.logprobs[0] - margin].tolist()]
        mismatch_count += len(tied) < len(top.tokens) and completion.text.strip() not in tied
    if mismatch_count < MIN_MISMATCH_COUNT and margin > (result.delta or defaults.DELTA) / 2:
        return None  # The logprobs are too noisy for a mismatch to be detected.
    return (mismatch_count >= MIN_MISMATCH_COUNT) != bool(result.draws_differ)


def _accepts_options(attack: Attack, **options: Any) -> bool:
    prefix = attack.build_prompt_ids(attack.reference.passages[0])
    return try_completion(attack.endpoint, CompletionRequest([prefix], **options)) is not None
