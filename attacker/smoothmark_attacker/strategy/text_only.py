"""Selection of a removal strategy for an endpoint that returns only text."""

from collections.abc import Sequence
from typing import Any, ClassVar

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.probing.result import PROBE_RESULT_FIELD, ProbeResult, WatermarkFamily
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.removal.text_only.context_perturbation import ContextPerturbationAttack, PerturbationPlan
from smoothmark_attacker.removal.text_only.green_rejection import GreenRejectionAttack
from smoothmark_attacker.removal.text_only.short_replies import ShortRepliesAttack
from smoothmark_attacker.removal.text_only.token_substitution import (
    GreenTokenSubstitutionAttack,
    TokenSubstitutionAttack,
)
from smoothmark_attacker.strategy.adaptive import SAMPLER_FAMILIES, AdaptiveMethod

# Samples per token. Perturbing the last token distorts the distribution more, so the vote needs more samples.
EARLIER_TOKEN_SAMPLE_COUNT, LAST_TOKEN_SAMPLE_COUNT = 2, 7
SELF_HASH_SAMPLE_COUNT, UNPERTURBED_SAMPLE_COUNT = 5, 2


class TextOnlyAttack(AdaptiveMethod):
    """Removes the watermark without logprobs or logit_bias, mostly by sampling after perturbed prefixes."""

    uses_text_only = True
    state_fields: ClassVar = {"text_findings": PROBE_RESULT_FIELD}

    def __init__(self, attack: Attack, probe_result: ProbeResult | None = None) -> None:
        """If `probe_result` is provided, the endpoint is not probed again."""
        super().__init__(attack)
        self._provided_result = probe_result

    def run_probe(self, planned_tokens: int) -> ProbeResult:
        return self._provided_result or probe_watermark(self.attack, text_only=True)

    def select_strategy(self, probe_result: ProbeResult) -> Method:
        self._strategy_name, method = self._select_named_strategy(probe_result, self._resolve_width(probe_result))
        return method

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        return [
            token_ids[: self.get_token_limit(sequence) - len(sequence.tokens)]
            for sequence, token_ids in zip(drafts, super().continue_texts(drafts), strict=True)
        ]

    def get_summary(self) -> dict[str, Any]:
        route = {"route": f"text only; {self._strategy_name}"}
        return route | super().get_summary() | self.probe_result.summarize_detection()

    def _resolve_width(self, probe_result: ProbeResult) -> int | None:
        """Return the measured, else the provided, else the default context width. None means no watermark was found."""
        if probe_result.context_width is not None:
            self.note_width_mismatch(probe_result.context_width)
            return probe_result.context_width
        if self.settings.context_width is not None:
            return self.settings.context_width
        if probe_result.families_not_found:
            self.notes.append(probe_result.format_removal_note())
            return None
        return self.assume_context_width(probe_result.family)

    def _select_named_strategy(self, probe_result: ProbeResult, width: int | None) -> tuple[str, Method]:
        attack = self.attack
        if not attack.allowances.continues:
            if width == 0:
                return "green-token substitution in complete replies", GreenTokenSubstitutionAttack(attack)
            if width is None:
                return "unmodified replies", EndpointCompletion(attack)
            return "token substitution in complete replies", TokenSubstitutionAttack(attack, width)
        if width is None or probe_result.first_tokens_marked is False:
            return "single-token replies", ShortRepliesAttack(attack, 1)
        if width == 0:
            return "rejection sampling of green tokens", GreenRejectionAttack(attack)
        if probe_result.context_in_reply:
            return "replies shorter than the context", ShortRepliesAttack(attack, width)
        plan = _build_perturbation_plan(probe_result.family, width, attack.endpoint.min_reply_tokens)
        return "context perturbation", ContextPerturbationAttack(attack, plan)


def _build_perturbation_plan(family: str | None, width: int, queries_per_sample: int) -> PerturbationPlan:
    if family in (*SAMPLER_FAMILIES, WatermarkFamily.REWEIGHTING):
        return PerturbationPlan(width)
    # A wide context whose family the probe had no budget to identify is treated as Self-Hash, the safer error.
    uses_min_hash = family == WatermarkFamily.SELF_HASH or (family is None and width > 2)
    if queries_per_sample > 1:  # A vote is not worth that many queries.
        return PerturbationPlan(width, is_distortionary=True, replaces_context=uses_min_hash)
    if uses_min_hash:
        return PerturbationPlan(
            width, SELF_HASH_SAMPLE_COUNT, UNPERTURBED_SAMPLE_COUNT, is_distortionary=True, replaces_context=True
        )
    sample_count = EARLIER_TOKEN_SAMPLE_COUNT if width > 1 else LAST_TOKEN_SAMPLE_COUNT
    return PerturbationPlan(width, sample_count, is_distortionary=True)
