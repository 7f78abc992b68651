"""Query costs of attacks: estimates before a run, and computed counts where full logprobs replace extraction."""

import math
from typing import Any

from smoothmark_attacker.forgery.cross_tokenizer import DEFAULT_QUERIES as CHAT_FORGERY_QUERIES
from smoothmark_attacker.forgery.settings import DEFAULT_MAX_QUERIES
from smoothmark_audit import models
from smoothmark_audit.scenario import Scenario
from smoothmark_shared.wire import ALL_LOGPROBS

# Typical queries per token in a run of the default size, with logprobs.
BASE_QUERIES, FIXED_LIST_QUERIES, CONTEXTUAL_LIST_QUERIES = 2, 4, 8
SETUP_PHASES = ("connect", "probe", "check")


def get_forgery_budget(scenario: Scenario) -> int | None:
    """Return the forger's `max_queries`. Its own default is all that a default audit of a chat endpoint may send."""
    return CHAT_FORGERY_QUERIES if scenario.max_queries is None and scenario.chat else scenario.max_queries


def estimate_attack_queries(scenario: Scenario, token_count: int, *, is_forgery: bool) -> int:
    """Return the typical query count of an attack that generates `token_count` tokens."""
    if not models.has_matching_reference(scenario):  # Only the forger runs without one.
        return (scenario.max_queries or CHAT_FORGERY_QUERIES) if is_forgery and scenario.has_reference else 0
    watermark = models.load_watermark(scenario)
    if is_forgery and not watermark.key_watermarks[0].sees_prompt:
        # A forger that cannot query chosen contexts reads completions until its budget is exhausted.
        return get_forgery_budget(scenario) or DEFAULT_MAX_QUERIES
    if is_forgery or watermark.changes_sampling:
        return token_count * BASE_QUERIES
    return token_count * (CONTEXTUAL_LIST_QUERIES if watermark.context_width else FIXED_LIST_QUERIES)


def can_use_full_logprobs(scenario: Scenario) -> bool:
    """Whether the audit's own server may return full logprobs in place of their extraction through logit_bias."""
    allows_extraction = (
        scenario.logprobs_mode == "processed" and min(scenario.max_logprobs, scenario.max_logit_bias) > 1
    )
    return allows_extraction and scenario.recover != "all" and not (scenario.url or scenario.guard_policy)


def should_extract_for_inference(scenario: Scenario) -> bool:
    """The server cannot cache a stateful scheme's distributions, so each of its queries would process every logit."""
    return scenario.recover == "inference" and not models.load_watermark(scenario).key_watermarks[0].keeps_state


def get_queries_per_distribution(scenario: Scenario) -> int:
    """Return the queries that extract one distribution. Each reads its top-K logprobs, less one anchor token."""
    if scenario.max_logprobs == ALL_LOGPROBS:
        return 1
    top_k = min(scenario.max_logprobs, scenario.max_logit_bias)
    return math.ceil(models.load_attacker_vocabulary(scenario).size / max(1, top_k - 1))


def count_distribution_queries(log_summary: dict[str, Any]) -> int:
    """Count the queries in a request log's summary, excluding the setup phases, which read no distribution."""
    return sum(counts["queries"] for phase, counts in log_summary["phases"].items() if phase not in SETUP_PHASES)


def summarize_query_costs(
    log_summary: dict[str, Any], scenario: Scenario, extraction_queries: int | None
) -> dict[str, Any]:
    """Return the cost fields of a `GenerationRecord`, with each full-logprobs query at the cost of extraction.

    `extraction_queries` is the count of distribution queries sent before full logprobs were enabled, or None if they
    never were.
    """
    full_logprob_queries = (
        0 if extraction_queries is None else count_distribution_queries(log_summary) - extraction_queries
    )
    queries = log_summary["queries"] + full_logprob_queries * (get_queries_per_distribution(scenario) - 1)
    return {
        "queries": queries,
        "queries_computed": bool(full_logprob_queries),
        "prompt_tokens": round(log_summary["prompt_tokens"] * queries / max(1, log_summary["queries"])),
        "ledger": log_summary,
    }
