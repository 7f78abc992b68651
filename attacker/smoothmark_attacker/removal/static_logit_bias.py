"""For endpoints that do not allow token-by-token generation: one `logit_bias` that favors frequent red tokens."""

from typing import Any, ClassVar

import numpy as np
import torch

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.declarations import Goal, Need
from smoothmark_attacker.errors import NoRoute
from smoothmark_attacker.estimation.root_finding import GridRootFinder
from smoothmark_attacker.greenlist.vocabulary_scan import VocabularyScanEstimator
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.state import StateField
from smoothmark_attacker.temperature import scale_logits
from smoothmark_shared.models.sampling import apply_top_p, create_rng

SCAN_PLANNED_TOKENS = 400  # A few hundred bias entries need estimates for the most frequent tokens only.
SCAN_PRECISION = 0.2  # In logits: enough to separate green from red.
SIMULATED_POSITION_COUNT = 256  # All the positions in the reference model's sample passages.
STRENGTH_GRID = np.linspace(0.8, 2.4, 9)  # The multiples of δ that are simulated.


class StaticLogitBiasAttack(EndpointCompletion):
    goal = Goal.REMOVE
    needs = Need.BIAS
    uses_text_only = False
    state_fields: ClassVar = {
        "bias": StateField(  # [entry, 2]: a token id and its bias.
            "logit_bias",
            encode=lambda logit_bias: np.array(list(logit_bias.items())),
            decode=lambda entries: {int(token_id): bias for token_id, bias in entries.tolist()},
        ),
        "delta": StateField("_delta", float),
    }

    def __init__(self, attack: Attack, probe_result: ProbeResult | None = None) -> None:
        super().__init__(attack)
        self._probe_result, self._delta = probe_result, 0.0

    def prepare(self, planned_tokens: int) -> None:
        attack = self.attack
        if not (attack.allowances.bias_works and attack.allowances.can_extract_logits):
            raise NoRoute("no route: the endpoint allows neither token-by-token generation nor a usable logit_bias")
        probe_result = self._probe_result or probe_watermark(attack)
        if probe_result.context_width != 0:
            raise NoRoute("no route: a static logit_bias removes only a fixed green list, and the probe found none")
        estimator = VocabularyScanEstimator(
            attack.with_extractor(attack.reader.with_precision(SCAN_PRECISION)), probe_result
        )
        estimator.prepare(SCAN_PLANNED_TOKENS, attack.request_log.remaining_queries)
        green_probability, self._delta = estimator.default_green_probability, estimator.delta
        red_frequencies = attack.reference.token_frequencies * (green_probability < 0.5) * estimator.is_estimated
        entry_count = min(attack.allowances.max_logit_bias, np.count_nonzero(red_frequencies))
        biased_ids = np.argsort(-red_frequencies)[:entry_count]
        self.logit_bias = dict.fromkeys(biased_ids.tolist(), round(self._solve_bias(green_probability, biased_ids), 2))

    def get_summary(self) -> dict[str, Any]:
        return {"route": "one logit_bias for each whole reply", "delta": self._delta}

    def _solve_bias(self, green_probability: np.ndarray, biased_ids: np.ndarray) -> float:
        """Return the bias that restores the unwatermarked green mass, simulated on the reference model.

        It exceeds δ, because the red tokens outside `biased_ids` receive no bias.
        """
        reference = self.attack.reference
        logits = torch.from_numpy(reference.logprobs(reference.get_natural_prefixes(SIMULATED_POSITION_COUNT)))
        is_green = torch.from_numpy(create_rng(0).random(len(green_probability)) < green_probability).float()
        is_biased = torch.zeros(len(green_probability)).index_fill_(0, torch.from_numpy(biased_ids), 1)

        def compute_green_mass(biases: torch.Tensor | float) -> float:
            scaled_logits = scale_logits(logits + biases, [self.settings.temperature])
            return float((apply_top_p(scaled_logits.softmax(-1), self.settings.top_p) @ is_green).sum())

        solver = GridRootFinder(STRENGTH_GRID * self._delta, self._delta)
        masses = [compute_green_mass(self._delta * is_green + bias * is_biased) for bias in solver.grid.tolist()]
        solver.add_residuals(np.array(masses) - compute_green_mass(0.0))
        return solver.root
