"""Selection of the cheapest removal strategy that the endpoint's capabilities and the probe result allow."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from smoothmark_attacker.greenlist.base import GreenlistEstimator
from smoothmark_attacker.greenlist.contextual import ContextualEstimator
from smoothmark_attacker.greenlist.passive import PassiveEstimator
from smoothmark_attacker.greenlist.self_hash import SelfHashEstimator
from smoothmark_attacker.greenlist.vocabulary_scan import VocabularyScanEstimator
from smoothmark_attacker.logit_extraction import EndpointCapabilities, LogitAccess
from smoothmark_attacker.method import Method
from smoothmark_attacker.probing.opt_outs import probe_opt_out_fields
from smoothmark_attacker.probing.result import PROBE_RESULT_FIELD, ProbeResult
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.removal.client_side_sampling import (
    MAX_TOP_K_DEPTH,
    ClientSideSamplingAttack,
    TopKResamplingAttack,
)
from smoothmark_attacker.removal.debiasing import DebiasingAttack
from smoothmark_attacker.removal.opt_out import OptOutAttack, has_lossless_opt_out
from smoothmark_attacker.removal.static_logit_bias import StaticLogitBiasAttack
from smoothmark_attacker.state import NamedArrays, StateRecord
from smoothmark_attacker.strategy.adaptive import AdaptiveMethod
from smoothmark_attacker.strategy.text_only import TextOnlyAttack


class EstimateConditions(StateRecord):
    """The part of a saved estimate that determines whether it suits this endpoint and these settings."""

    probe_json: bytes = Field(alias="findings")
    conditions: str = Field(alias="setting")


class CalibratedAttack(AdaptiveMethod):
    """Measures the watermark, and removes it with the cheapest strategy that the endpoint allows."""

    saves_inference = True
    state_fields: ClassVar = {"findings": PROBE_RESULT_FIELD}

    def run_probe(self, planned_tokens: int) -> ProbeResult:
        result, provided_width = probe_watermark(self.attack), self.settings.context_width
        if planned_tokens and result.watermark_found:  # `infer` must estimate the watermark, not bypass it.
            result = probe_opt_out_fields(self.attack, result)
        if not result.watermark_found and result.twins_work is False:
            self.notes.append("No green list was found, but with these models a weak or Self-Hash one could be missed.")
        if result.delta_varies:
            self.notes.append("δ varies between positions and one value is subtracted, so some watermark may remain.")
        if result.green_list:
            self.note_width_mismatch(result.context_width)
            # A context wider than the true one only costs slightly more, whereas a narrower one cannot work.
            if provided_width and result.context_width and provided_width > result.context_width:
                result = replace(result, context_width=provided_width, additive=False)
        if not result.watermark_found and _can_sample_from_logprobs(self.attack.allowances):
            self.notes.append(result.format_removal_note())
        return result

    def select_strategy(self, probe_result: ProbeResult) -> Method:
        attack, capabilities = self.attack, self.attack.allowances
        if has_lossless_opt_out(attack, probe_result):
            return OptOutAttack(attack, probe_result)
        if not _can_sample_from_logprobs(capabilities):
            has_fixed_list = probe_result.context_width == 0 and probe_result.delta
            if has_fixed_list and capabilities.bias_works and capabilities.can_extract_logits:
                return StaticLogitBiasAttack(attack, probe_result)
        elif probe_result.draws_differ and not probe_result.green_list:
            if probe_result.watermark_found and capabilities.can_extract_logits:
                return ClientSideSamplingAttack(attack)
            if not probe_result.family:
                # Top-K sampling lowers diversity, but removes a hidden green list better than text-only attacks do.
                return TopKResamplingAttack(attack, MAX_TOP_K_DEPTH if capabilities.can_paginate else 0)
        elif estimator_type := _select_estimator_type(capabilities, probe_result):
            return DebiasingAttack(attack, estimator_type(attack, probe_result))
        # The text-only attack probes again, unless this result is conclusive or was itself obtained from text.
        is_conclusive = probe_result.families_not_found or (
            probe_result.family and probe_result.context_width is not None
        )
        return TextOnlyAttack(attack, probe_result if is_conclusive or not capabilities.top_k else None)

    def load_estimate(self, estimate: NamedArrays) -> bool:
        if not EstimateConditions.is_stored_in(estimate):
            return False
        saved = EstimateConditions.from_arrays(estimate)
        if is_valid := saved.conditions == self._format_conditions(ProbeResult.from_json(saved.probe_json)):
            self.restore(estimate)
        return is_valid

    def state(self) -> NamedArrays:
        return super().state() | {"setting": np.asarray(self._format_conditions(self.probe_result))}

    def get_summary(self) -> dict[str, Any]:
        result = self.probe_result
        measured = {"family": result.family, "context_width": result.context_width, "delta": result.delta}
        return measured | result.summarize_detection() | self.delegate.get_summary()

    def _format_conditions(self, probe_result: ProbeResult) -> str:
        """Return everything but the key that the delegate's state depends on. The string is a stored format."""
        capabilities, settings = self.attack.allowances, self.settings
        access = f"{capabilities.can_extract_logits} {self.attack.uses_chat} {_can_sample_from_logprobs(capabilities)}"
        top_k_access = f"{capabilities.top_k} {capabilities.can_paginate} {settings.seed}"
        return f"{access} {settings.reference} {top_k_access if probe_result.context_width else ''}"


def _can_sample_from_logprobs(capabilities: EndpointCapabilities) -> bool:
    return bool(capabilities.top_k and capabilities.continues)


def _select_estimator_type(
    capabilities: EndpointCapabilities, probe_result: ProbeResult
) -> type[GreenlistEstimator] | None:
    """Return None if the watermark cannot be estimated from the logprobs that the endpoint returns."""
    if not probe_result.green_list:
        return None if probe_result.watermark_found else GreenlistEstimator
    if probe_result.context_width is None:  # The context is wider than the probe can measure.
        return None
    # transformers applies Self-Hash after logit_bias, so extracting a token's logit reveals whether it is green.
    # The probe measures γ only in that case.
    if probe_result.head_only and not (capabilities.access is LogitAccess.BIASED_TOP_K and probe_result.gamma):
        return SelfHashEstimator if capabilities.can_paginate else None
    if probe_result.context_width == 0 or probe_result.context_in_reply:  # All first tokens share one green list.
        return VocabularyScanEstimator if capabilities.can_extract_logits else PassiveEstimator
    return ContextualEstimator if capabilities.can_extract_logits and capabilities.top_k >= 2 else None
