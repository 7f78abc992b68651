"""The cheapest removal: request output that the endpoint does not watermark."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import orjson

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.errors import NoRoute
from smoothmark_attacker.method import GenerationState
from smoothmark_attacker.probing.opt_outs import probe_greedy_opt_out, probe_opt_out_fields
from smoothmark_attacker.probing.result import PROBE_RESULT_FIELD, ProbeResult
from smoothmark_attacker.probing.watermark import probe_watermark


def has_lossless_opt_out(attack: Attack, probe_result: ProbeResult) -> bool:
    """Whether an opt-out preserves the model's distribution. Temperature 0 does not: its text is repetitive."""
    has_unwatermarked_start = probe_result.first_tokens_marked is False and attack.allowances.continues
    return bool(probe_result.opt_out_field or has_unwatermarked_start)


class OptOutAttack(EndpointCompletion):
    """Sends a field that disables the watermark, or requests one token at a time, or requests temperature 0."""

    goal = Goal.REMOVE
    uses_text_only = False
    state_fields: ClassVar = {"findings": PROBE_RESULT_FIELD}

    def __init__(self, attack: Attack, probe_result: ProbeResult | None = None) -> None:
        """If `probe_result` is provided, the endpoint is not probed again."""
        super().__init__(attack)
        self.probe_result, self._is_probed = probe_result or ProbeResult(), probe_result is not None

    def prepare(self, planned_tokens: int) -> None:
        attack = self.attack
        if not self._is_probed:
            self.probe_result = probe_opt_out_fields(attack, probe_watermark(attack))
        if not (has_lossless_opt_out(attack, self.probe_result) or probe_greedy_opt_out(attack, self.probe_result)):
            raise NoRoute("no route: no opt-out from this endpoint's watermark was found")
        self.rebuild_derived_state()

    def rebuild_derived_state(self) -> None:
        result = self.probe_result
        self.token_by_token = not result.opt_out_field and has_lossless_opt_out(self.attack, result)

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        # An empty single-token completion means end-of-text, which the generation loop must receive.
        end_ids = [min(self.attack.vocabulary.end_ids)] if self.token_by_token else []
        return [token_ids or end_ids for token_ids in super().continue_texts(drafts)]

    def get_summary(self) -> dict[str, Any]:
        if fields := self.probe_result.opt_out_field:
            return {"route": f"opt-out, with {orjson.dumps(fields).decode()} in each request"}
        return {"route": f"opt-out, by requesting {'one token at a time' if self.token_by_token else 'temperature 0'}"}

    def _build_request(self, sequence: GenerationState) -> CompletionRequest:
        request = super()._build_request(sequence)
        if fields := self.probe_result.opt_out_field:
            return replace(request, fields=fields)
        if self.token_by_token:
            return replace(request, prefixes=[sequence.prompt + sequence.tokens], max_tokens=1)
        return replace(request, temperature=0)
