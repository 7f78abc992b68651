"""The `forge` method: probes the watermark, and selects the green-list estimator that the endpoint allows."""

from dataclasses import replace
from typing import ClassVar

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.capabilities import EndpointCapabilities
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.errors import NoRoute
from smoothmark_attacker.forgery.cross_tokenizer import CrossTokenizerForgery
from smoothmark_attacker.forgery.method import GreenBiasedGeneration
from smoothmark_attacker.forgery.settings import DEFAULT_MAX_QUERIES
from smoothmark_attacker.greenlist.base import GreenlistEstimator
from smoothmark_attacker.greenlist.completion_counts import NgramCountEstimator, TokenCountEstimator
from smoothmark_attacker.greenlist.context_queries import (
    ChosenLogitEstimator,
    KeyedSampleEstimator,
    SampleCountEstimator,
    TopLogprobEstimator,
)
from smoothmark_attacker.key_search.estimator import KeyEstimator
from smoothmark_attacker.key_search.keys import RecoveredKey
from smoothmark_attacker.method import Method
from smoothmark_attacker.probing.result import PROBE_RESULT_FIELD, ProbeResult
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.state import NamedArrays
from smoothmark_attacker.strategy.adaptive import SAMPLER_FAMILIES, AdaptiveMethod


class ForgeryAttack(AdaptiveMethod):
    """Estimates the green lists from the endpoint, and generates green text with the reference model."""

    goal = Goal.FORGE
    token_by_token = True
    queries_per_token = 0.0
    state_fields: ClassVar = {"forged_findings": PROBE_RESULT_FIELD}
    _loaded_key: RecoveredKey | None = None

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self.saves_inference = self.settings.inference is not None  # A recovered key is the only estimate it loads.
        self._max_queries = DEFAULT_MAX_QUERIES if self.settings.max_queries is None else self.settings.max_queries

    def run_probe(self, planned_tokens: int) -> ProbeResult:
        width = self.settings.context_width
        if not self.attack.has_matching_reference:
            return ProbeResult(context_width=width)
        result = probe_watermark(self.attack) if self.attack.allowances.top_k else ProbeResult()
        if width is None and not result.green_list:
            result = probe_watermark(self.attack, text_only=True, query_budget=self._max_queries)
        if width is None and result.families_not_found:
            raise NoRoute(f"no route: nothing to forge. {result.format_conclusion()} --context-width skips this check")
        if width is None and result.context_width is None:
            width = self.assume_context_width(result.family)
        return result if width is None else replace(result, context_width=width)

    def select_strategy(self, probe_result: ProbeResult) -> Method:
        if not self.attack.has_matching_reference:
            return CrossTokenizerForgery(self.attack)
        estimator = (
            KeyEstimator(self.attack, self._loaded_key)
            if self._loaded_key
            else select_forgery_estimator(self.attack.allowances, probe_result)(self.attack, probe_result)
        )
        return GreenBiasedGeneration(self.attack, estimator, self._max_queries)

    def load_estimate(self, estimate: NamedArrays) -> bool:
        if has_key := RecoveredKey.is_stored_in(estimate):
            self.restore(estimate)
        return has_key

    def restore(self, state: NamedArrays) -> None:
        """A recovered key takes the place of the probe result, which the state of `key-search` does not contain."""
        if RecoveredKey.is_stored_in(state):
            self._loaded_key = RecoveredKey.from_arrays(state)
            self.probe_result = ProbeResult(context_width=self._loaded_key.context_width)
        else:
            super().restore(state)


def select_forgery_estimator(capabilities: EndpointCapabilities, probe_result: ProbeResult) -> type[GreenlistEstimator]:
    logprobs_show_bias = probe_result.delta and capabilities.top_k  # δ is measured only from watermarked logprobs.
    can_extract_bias = logprobs_show_bias and capabilities.can_extract_groups
    if not probe_result.context_width and not can_extract_bias:
        return TokenCountEstimator
    ignores_prompt = probe_result.context_in_reply or probe_result.first_tokens_marked is False
    if probe_result.context_width and (ignores_prompt or not capabilities.continues):
        return NgramCountEstimator  # A request cannot set the context.
    if can_extract_bias and not probe_result.head_only:
        return ChosenLogitEstimator
    if logprobs_show_bias:
        return TopLogprobEstimator
    return KeyedSampleEstimator if probe_result.family in SAMPLER_FAMILIES else SampleCountEstimator
