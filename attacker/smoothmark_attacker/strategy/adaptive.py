"""The base of the methods that probe the endpoint, select a strategy and delegate to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.probing.result import ProbeResult, WatermarkFamily

SAMPLER_FAMILIES = (WatermarkFamily.GUMBEL, WatermarkFamily.TOURNAMENT)
# Assumed if the context width cannot be measured. Every published sampler uses 4, and the last token is in the
# context of every green list.
DEFAULT_SAMPLER_WIDTH, DEFAULT_LIST_WIDTH = 4, 1


class AdaptiveMethod(Method):
    """A subclass implements `run_probe` and `select_strategy`, and lists `PROBE_RESULT_FIELD` in `state_fields`.

    The selection depends only on the probe result, the settings and the capabilities, so `restore` repeats it.
    """

    depends_on = frozenset({"context_width"})
    state_children = ("delegate",)
    delegate: Method

    def run_probe(self, planned_tokens: int) -> ProbeResult:
        raise NotImplementedError

    def select_strategy(self, probe_result: ProbeResult) -> Method:
        raise NotImplementedError

    @property
    def probe_result(self) -> ProbeResult:
        return self._probe_result

    @probe_result.setter
    def probe_result(self, probe_result: ProbeResult) -> None:
        self._probe_result, self.delegate = probe_result, self.select_strategy(probe_result)
        self.delegate.notes = self.notes

    def prepare(self, planned_tokens: int) -> None:
        self.probe_result = self.run_probe(planned_tokens)
        # Without planned tokens the estimate is saved for later runs, so it must cover the vocabulary.
        self.delegate.prepare(planned_tokens or self.attack.vocabulary.size)
        self.rebuild_derived_state()

    def rebuild_derived_state(self) -> None:
        self.token_by_token, self.queries_per_token = self.delegate.token_by_token, self.delegate.queries_per_token

    def is_estimate_current(self) -> bool:
        return self.delegate.is_estimate_current()

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        return self.delegate.continue_texts(drafts)

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        return self.delegate.compute_effective_logits(prefixes)

    def get_green_scores(self) -> np.ndarray | None:
        return self.delegate.get_green_scores()

    def get_summary(self) -> dict[str, Any]:
        measured = {"family": self.probe_result.family, "context_width": self.probe_result.context_width}
        return measured | self.delegate.get_summary()

    def assume_context_width(self, family: str | None) -> int:
        """Return the default context width of `family`, and tell the user that it was assumed."""
        width = DEFAULT_SAMPLER_WIDTH if family in SAMPLER_FAMILIES else DEFAULT_LIST_WIDTH
        self.notes.append(f"The context width could not be measured, so {width} is assumed; --context-width sets it.")
        return width

    def note_width_mismatch(self, measured_width: int | None) -> None:
        """Tell the user if --context-width is set and differs from `measured_width`."""
        if (provided_width := self.settings.context_width) not in (None, measured_width):
            self.notes.append(f"The context width measures {measured_width}, though {provided_width} was given.")
